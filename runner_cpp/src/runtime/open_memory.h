#ifndef TVMDEPLOY_RUNTIME_OPEN_MEMORY_H_
#define TVMDEPLOY_RUNTIME_OPEN_MEMORY_H_

#include <utility>
#include <vector>

#include "base/growing_buffer.h"
#include "runtime/accelerator.h"
#include "runtime/kernel_context.h"

namespace tvmdeploy {

// Half of the device's memory, or of what its control group allows.
size_t DefaultMemoryLimit();

// What OpenMemory throws instead of passing its limit.
struct OverLimit {
  uint64_t bytes;  // Of the one request.
};

// A session's memory that follows the sizes: the open blocks and the kernels' workspaces.
class OpenMemory {
 public:
  // Allocates the reserved blocks if all fit `limit`. `accelerator` may be null. Memory comes from
  // the allocator that is current now.
  OpenMemory(const Plan& plan, TensorTable& tensors, KernelContext& context,
             Accelerator* accelerator, size_t limit);

  size_t limit() const { return limit_; }
  bool has_allocator() const { return allocator_ != nullptr; }
  size_t used() const { return used_; }

  // Makes the block hold `bytes`. False if it cannot grow, being fixed or an input. One that
  // `is_dead` need not keep its content.
  bool Hold(size_t block, uint64_t bytes, bool is_dead);
  void HoldWorkspace(uint64_t bytes);

  // Puts an open input or head in the caller's memory, or with null in the session's own. An input
  // then has exactly `bytes`, and its content is undefined.
  void Place(size_t block, const uint8_t* memory, size_t bytes);
  // A head that outgrows the caller's memory spends the rest of the run in the session's own.
  void BeginRun();
  // Copies it back. False if its final `bytes` do not fit.
  bool Return(size_t block, size_t bytes);

  // Frees all but the inputs' values, and the heads if they are still to be read.
  void Release(bool keeps_heads = false);
  // Whether a block has lost room since the last call, so that what Hold has granted is void.
  bool TakeShrunk() { return std::exchange(has_shrunk_, false); }

 private:
  struct Block {
    GrowingBuffer own;
    size_t room = 0;     // The bytes that steps may use, where the block is now.
    size_t charged = 0;  // Against the limit.
    size_t device_bytes = 0;
    uint8_t* callers = nullptr;
    size_t callers_bytes = 0;
    bool is_in_callers = false;
  };

  // Returns what is left under the limit after `bytes` in the place of `held`.
  size_t RequireRoom(uint64_t bytes, size_t held) const;
  void Reserve();
  void Grow(size_t block, uint64_t bytes, bool on_host, size_t live);
  void Settle(size_t block, bool is_in_callers, size_t room);

  const Plan& plan_;
  TensorTable& tensors_;
  KernelContext& context_;
  Accelerator* const accelerator_;
  const Allocator* const allocator_ = ScopedAllocator::current();
  const size_t limit_;
  size_t used_ = 0;
  std::vector<Block> blocks_;
  size_t workspace_bytes_ = 0;  // For each thread, or 0 while the plan's own are enough.
  size_t workspace_capacity_ = 0;
  bool has_shrunk_ = false;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_OPEN_MEMORY_H_
