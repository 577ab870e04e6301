#ifndef TVMDEPLOY_BASE_MEMORY_H_
#define TVMDEPLOY_BASE_MEMORY_H_

#include <memory>

#include "tvmdeploy/bytes.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

inline constexpr size_t kHugePage = 2 << 20;

constexpr size_t RoundUp(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

inline bool IsAligned(const void* address, size_t alignment = kAlignment) {
  return reinterpret_cast<uintptr_t>(address) % alignment == 0;
}

// An application's source of memory.
struct Allocator {
  void* user_data;
  void* (*allocate)(void* user_data, size_t size, size_t alignment);
  void (*deallocate)(void* user_data, void* memory, size_t size);
};

// While it lives, this thread's new Buffers come from `allocator`, which must outlive them. Null
// stands for the system.
class ScopedAllocator {
 public:
  explicit ScopedAllocator(const Allocator* allocator);
  ScopedAllocator(const ScopedAllocator&) = delete;
  ~ScopedAllocator();

  static const Allocator* current();

 private:
  const Allocator* previous_;
};

struct Unmapper {
  void operator()(void* address) const;
  size_t size;
  const Allocator* allocator = nullptr;
};
using Mapping = std::unique_ptr<void, Unmapper>;

// The memory is not cleared. Throws Error.
Mapping Allocate(const Allocator& allocator, size_t size);
[[noreturn]] void FailToReserve(size_t size);

// Zeroed, page-aligned memory that costs nothing until it is touched. A large buffer asks for huge
// pages, which saves page faults in the first run and TLB misses in every run. From
// an application's allocator it is only zeroed and aligned to kAlignment.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size);

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  ByteSpan bytes() const { return {data_, size_}; }

 private:
  Mapping mapping_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// A tensor's value, of a dtype that is known from elsewhere.
struct Array {
  Shape shape;
  Buffer data;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_MEMORY_H_
