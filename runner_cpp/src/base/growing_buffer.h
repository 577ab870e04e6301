#ifndef TVMDEPLOY_BASE_GROWING_BUFFER_H_
#define TVMDEPLOY_BASE_GROWING_BUFFER_H_

#include "base/memory.h"

namespace tvmdeploy {

// Memory that grows in amortised linear time, aligned to kAlignment and padded to a multiple of it.
// The system's pages are moved and not copied, and cost nothing until they are touched.
//
// Under AddressSanitizer the system's memory has no spare room and ends at a guard page, which also
// stops kernels, whose code is not instrumented.
class GrowingBuffer {
 public:
  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // Keeps the first `live` bytes, and sets aside at most `spare` more for later growth. `allocator`
  // is null for the system, and the same in every call. Throws Error, and is then unchanged.
  void Grow(size_t size, size_t live, size_t spare, const Allocator* allocator);
  // Sets memory aside for an empty buffer.
  void Reserve(size_t capacity, const Allocator* allocator) {
    Widen(capacity, 0, capacity, allocator);
  }

 private:
  void Widen(size_t size, size_t live, size_t capacity, const Allocator* allocator);

  Mapping mapping_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

#if defined(__SANITIZE_ADDRESS__)
inline constexpr bool kHasGuardPages = true;
#elif defined(__has_feature)
inline constexpr bool kHasGuardPages = __has_feature(address_sanitizer);
#else
inline constexpr bool kHasGuardPages = false;
#endif

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_GROWING_BUFFER_H_
