#include "base/growing_buffer.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace tvmdeploy {
namespace {

constexpr size_t kLargestPage = 64 << 10;

Mapping Map(size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) FailToReserve(size);
  return Mapping(address, Unmapper{size});
}

// False if the system refuses, as an emulator may.
bool Remap(Mapping& mapping, size_t size) {
  const long address =
      syscall(SYS_mremap, mapping.get(), mapping.get_deleter().size, size, long{MREMAP_MAYMOVE});
  if (address == -1) return false;
  static_cast<void>(mapping.release());
  mapping = Mapping(reinterpret_cast<void*>(address), Unmapper{size});
  return true;
}

}  // namespace

void GrowingBuffer::Grow(size_t size, size_t live, size_t spare, const Allocator* allocator) {
  if (size > capacity_) {
    size_t capacity = RoundUp(std::clamp(2 * capacity_, size, size + spare), kAlignment);
    size_t lead = 0;
    Mapping next;
    if (allocator != nullptr) {
      next = Allocate(*allocator, capacity);
    } else if (kHasGuardPages) {
      capacity = RoundUp(size, kAlignment);
      const size_t pages = RoundUp(size, kLargestPage);
      next = Map(pages + 2 * kLargestPage);
      auto* start = static_cast<uint8_t*>(next.get());
      mprotect(start, kLargestPage, PROT_NONE);
      mprotect(start + kLargestPage + pages, kLargestPage, PROT_NONE);
      lead = kLargestPage + pages - capacity;
    } else {
      // Linux aligns a mapping whose length is a multiple of a huge page.
      capacity = RoundUp(capacity, capacity >= kHugePage / 2 ? kHugePage : kLargestPage);
      if (!mapping_ || !Remap(mapping_, capacity)) next = Map(capacity);
      if (capacity >= kHugePage) madvise((next ? next : mapping_).get(), capacity, MADV_HUGEPAGE);
    }
    if (next) {
      if (live != 0) std::memcpy(static_cast<uint8_t*>(next.get()) + lead, data_, live);
      mapping_ = std::move(next);
    }
    data_ = static_cast<uint8_t*>(mapping_.get()) + lead;
    capacity_ = capacity;
  }
  size_ = std::max(size_, size);
}

}  // namespace tvmdeploy
