#include "base/memory.h"

#include <sys/mman.h>

#include <cstring>

namespace tvmdeploy {

void Unmapper::operator()(void* address) const {
  if (allocator != nullptr) return allocator->deallocate(allocator->user_data, address, size);
  munmap(address, size);
}

Buffer::Buffer(size_t size) : size_(size) {
  if (const Allocator* allocator = ScopedAllocator::current()) {
    mapping_ = Allocate(*allocator, size == 0 ? 1 : size);
    data_ = static_cast<uint8_t*>(std::memset(mapping_.get(), 0, size));
    return;
  }
  // Clearing one huge page takes about as long as faulting in a quarter of it in small pages.
  const bool huge = size >= kHugePage / 4;
  // The spare bytes leave room to align, and give an empty buffer an address.
  const size_t mapped = huge ? RoundUp(size, kHugePage) + kHugePage : size + 1;
  void* address = mapped < size ? MAP_FAILED
                                : mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) FailToReserve(size);
  mapping_ = Mapping(address, Unmapper{mapped});
  data_ = static_cast<uint8_t*>(address);
  if (huge) {
    const auto start = reinterpret_cast<uintptr_t>(address);
    data_ += RoundUp(start, kHugePage) - start;
    madvise(data_, RoundUp(size, kHugePage), MADV_HUGEPAGE);  // Only advice, so it may fail.
  }
}

}  // namespace tvmdeploy
