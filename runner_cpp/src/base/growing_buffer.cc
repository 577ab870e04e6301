#include "base/growing_buffer.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace tvmdeploy {
namespace {

constexpr size_t kLargestPage = 64 << 10;
constexpr size_t kWorthHugePages = kHugePage / 2;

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

void GrowingBuffer::Widen(size_t size, size_t live, size_t capacity, const Allocator* allocator) {
  size_t lead = 0;
  Mapping next;
  if (allocator != nullptr) {
    capacity = RoundUp(capacity, kAlignment);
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
    capacity = RoundUp(capacity, capacity >= kWorthHugePages ? kHugePage : kLargestPage);
    if (!mapping_ || !Remap(mapping_, capacity)) next = Map(capacity);
  }
  if (next) {
    if (live != 0) std::memcpy(static_cast<uint8_t*>(next.get()) + lead, data_, live);
    mapping_ = std::move(next);
  }
  data_ = static_cast<uint8_t*>(mapping_.get()) + lead;
  capacity_ = capacity;
}

void GrowingBuffer::Grow(size_t size, size_t live, size_t spare, const Allocator* allocator) {
  if (size > capacity_) Widen(size, live, std::clamp(2 * capacity_, size, size + spare), allocator);
  // By the size in use, or a small tensor in a large reservation would take a whole huge page.
  if (allocator == nullptr && size_ < kWorthHugePages && size >= kWorthHugePages) {
    madvise(mapping_.get(), mapping_.get_deleter().size, MADV_HUGEPAGE);
  }
  size_ = std::max(size_, size);
}

}  // namespace tvmdeploy
