#include <utility>

#include "base/memory.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

thread_local const Allocator* current_allocator = nullptr;

}  // namespace

Mapping Allocate(const Allocator& allocator, size_t size) {
  Mapping memory(allocator.allocate(allocator.user_data, size, kAlignment), {size, &allocator});
  if (!memory) {
    Fail(ErrorKind::kDevice, "The application's allocator refused ", size,
         " bytes. Free some, or compile the model for smaller inputs.");
  }
  if (!IsAligned(memory.get())) {
    Fail(ErrorKind::kUsage,
         "The application's allocator returned misaligned memory. Start it on a ", kAlignment,
         "-byte boundary.");
  }
  return memory;
}

void FailToReserve(size_t size) {
  Fail(ErrorKind::kDevice, "Cannot reserve ", size,
       " bytes of memory. Free some, or compile the model for smaller inputs.");
}

const Allocator* ScopedAllocator::current() { return current_allocator; }

ScopedAllocator::ScopedAllocator(const Allocator* allocator)
    : previous_(std::exchange(current_allocator, allocator)) {}

ScopedAllocator::~ScopedAllocator() { current_allocator = previous_; }

}  // namespace tvmdeploy
