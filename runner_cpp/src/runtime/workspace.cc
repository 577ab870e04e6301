#include "runtime/workspace.h"

#include <cstdlib>

namespace tvmdeploy {

void* Workspace::AllocateOnHeap(uint64_t bytes) {
  void* address = nullptr;
  if (bytes <= kMaxTensorBytes &&
      posix_memalign(&address, kAlignment, static_cast<size_t>(bytes)) == 0) {
    return address;
  }
  ran_out_ = true;
  return nullptr;
}

void Workspace::FreeBelowTop(void* address) {
  for (size_t frame = 0; frame < depth_; ++frame) {
    if (address == memory_.data() + frames_[frame].offset) {
      frames_[frame].is_free = true;
      return;
    }
  }
  std::free(address);
}

}  // namespace tvmdeploy
