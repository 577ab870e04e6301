#include "runtime/workspace.h"

#include <cstdlib>

namespace tvmdeploy {

void* Workspace::AllocateOnHeap(uint64_t bytes) {
  void* address = nullptr;
  if (bytes > kMaxTensorBytes) return nullptr;
  return posix_memalign(&address, kAlignment, static_cast<size_t>(bytes)) == 0 ? address : nullptr;
}

void Workspace::Free(void* address) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory_.data());
  if (offset >= memory_.size()) return std::free(address);
  for (size_t frame = depth_; frame-- > 0;) {
    if (frames_[frame].offset == offset) {
      frames_[frame].is_free = true;
      break;
    }
  }
  while (depth_ > 0 && frames_[depth_ - 1].is_free) used_ = frames_[--depth_].offset;
}

}  // namespace tvmdeploy
