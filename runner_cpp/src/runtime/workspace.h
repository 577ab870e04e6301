#ifndef TVMDEPLOY_RUNTIME_WORKSPACE_H_
#define TVMDEPLOY_RUNTIME_WORKSPACE_H_

#include <cstddef>
#include <cstdint>

#include "base/memory.h"

namespace tvmdeploy {

// One thread's scratch memory for kernels: a stack, because they ask for it inside their loops.
// What does not fit comes from the heap. Aligned so that two threads' stacks share no cache line.
class alignas(128) Workspace {
 public:
  explicit Workspace(size_t capacity) : memory_(RoundUp(capacity, kAlignment)) {}

  // Only while nothing is allocated.
  void Resize(size_t capacity) { memory_ = Buffer(RoundUp(capacity, kAlignment)); }

  // Aligned to kAlignment. Null when memory has run out.
  void* Allocate(uint64_t bytes) {
    if (bytes == 0) bytes = 1;  // Every allocation needs an address of its own.
    if (bytes > memory_.size() - used_ || depth_ == kMaxDepth) return AllocateOnHeap(bytes);
    frames_[depth_++] = {used_, false};
    uint8_t* address = memory_.data() + used_;
    used_ += RoundUp(static_cast<size_t>(bytes), kAlignment);
    return address;
  }

  // Any order is allowed. Space is reused once everything above it is free too.
  void Free(void* address) {
    if (depth_ == 0 || address != memory_.data() + frames_[depth_ - 1].offset) {
      return FreeBelowTop(address);
    }
    do {
      used_ = frames_[--depth_].offset;
    } while (depth_ > 0 && frames_[depth_ - 1].is_free);
  }

  // Forgets what a failed kernel left on the stack.
  void Reset() {
    used_ = depth_ = 0;
    ran_out_ = false;
  }

  // Whether an allocation has failed since the last Reset.
  bool ran_out() const { return ran_out_; }

 private:
  static constexpr size_t kMaxDepth = 64;

  struct Frame {
    size_t offset;
    bool is_free;
  };

  void* AllocateOnHeap(uint64_t bytes);
  // For the heap's blocks too.
  void FreeBelowTop(void* address);

  Buffer memory_;
  size_t used_ = 0;
  size_t depth_ = 0;
  bool ran_out_ = false;
  Frame frames_[kMaxDepth] = {};
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_WORKSPACE_H_
