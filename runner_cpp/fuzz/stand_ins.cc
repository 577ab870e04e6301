// libFuzzer's entry point, and replacements for base/crc32.cc and base/memory.cc.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/crc32.h"
#include "base/memory.h"
#include "harness.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tvmdeploy::fuzz::Attempt([&] { tvmdeploy::fuzz::Fuzz({data, size}); });
  return 0;
}

namespace tvmdeploy {

void fuzz::RequireReadable(ByteSpan bytes) {
  Require(__asan_region_is_poisoned(const_cast<uint8_t*>(bytes.data), bytes.size) == nullptr,
          "a span lies within its memory");
}

// Every checksum is zero, here and in the seeds, so that changed content still passes.
uint32_t Crc32(ByteSpan bytes, uint32_t) {
  fuzz::RequireReadable(bytes);
  return 0;
}

std::string Crc32Text(uint32_t) { return "00000000"; }

// ASan does not guard a real Buffer, which is a mapping. These have poison around them, and fixed
// addresses that a seed of RPC can name. write_seeds.py knows the first two numbers.
namespace {

constexpr uintptr_t kFirstSlot = 0x200000000000;
constexpr size_t kSlotBytes = 1 << 20;
constexpr size_t kSlotCount = 32;
constexpr size_t kGuardBytes = kSlotBytes / 2;
bool is_taken[kSlotCount];

bool ReserveSlots() {
  void* start = reinterpret_cast<void*>(kFirstSlot - kGuardBytes);
  constexpr size_t kBytes = kGuardBytes + kSlotCount * kSlotBytes;
  if (mmap(start, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != start) {
    return false;
  }
  ASAN_POISON_MEMORY_REGION(start, kBytes);
  return true;
}

}  // namespace

Buffer::Buffer(size_t size) : size_(size) {
  static const bool is_reserved = ReserveSlots();
  fuzz::Require(is_reserved, "the harness can reserve its memory");
  const size_t slot = std::find(is_taken, is_taken + kSlotCount, false) - is_taken;
  if (slot == kSlotCount || size > kSlotBytes - kGuardBytes) {
    Fail(ErrorKind::kDevice, "Cannot reserve ", size, " bytes of memory.");
  }
  is_taken[slot] = true;
  data_ = reinterpret_cast<uint8_t*>(kFirstSlot + slot * kSlotBytes);
  ASAN_UNPOISON_MEMORY_REGION(data_, size);
  std::memset(data_, 0, size);
  mapping_ = Mapping(data_, Unmapper{size});
}

void Unmapper::operator()(void* address) const {
  if (allocator != nullptr) return allocator->deallocate(allocator->user_data, address, size);
  const size_t slot = (reinterpret_cast<uintptr_t>(address) - kFirstSlot) / kSlotBytes;
  if (slot < kSlotCount) {
    ASAN_POISON_MEMORY_REGION(address, RoundUp(size, 8));
    is_taken[slot] = false;
  } else {
    munmap(address, size);
  }
}

}  // namespace tvmdeploy
