#ifndef TVMDEPLOY_RUNTIME_TENSOR_TABLE_H_
#define TVMDEPLOY_RUNTIME_TENSOR_TABLE_H_

#include <dlpack/dlpack.h>

#include <vector>

#include "base/memory.h"
#include "package/plan.h"

namespace tvmdeploy {

// A session's memory for a plan, and a DLTensor for each tensor. The DLTensors never move, so
// kernel arguments are prepared once.
class TensorTable {
 public:
  // Reserves one arena for every block but the weights, the state, the open blocks and what stays
  // on the OpenCL device. `weights` is parallel to plan.weights. `plan` and the weights must
  // outlive the table.
  TensorTable(const Plan& plan, const std::vector<const uint8_t*>& weights);

  const Plan& plan() const { return plan_; }
  DLTensor* descriptor(size_t tensor) { return &descriptors_[tensor]; }
  uint8_t* data(size_t tensor) const { return static_cast<uint8_t*>(descriptors_[tensor].data); }
  // These are the last that the tensor had, if it is open.
  size_t offset(size_t tensor) const { return offsets_[tensor]; }
  size_t byte_count(size_t tensor) const;
  int64_t* shape(size_t tensor) const { return descriptors_[tensor].shape; }
  TensorType type(size_t tensor) const;

  // For an open tensor, whose shape() is writable too.
  void SetOffset(size_t tensor, size_t offset);
  // Moves a block and its tensors. With null, they get an address that is only safe to read.
  void Move(size_t block, const uint8_t* memory);
  // Moves the block that `tensor` fills, and every view into it, to `memory`.
  void Bind(size_t tensor, const uint8_t* memory);
  // Moves that block back into the arena.
  void Unbind(size_t tensor);

 private:
  struct Block {
    size_t arena_offset = 0;
    uintptr_t address = 0;
    std::vector<size_t> tensors;
  };

  const Plan& plan_;
  std::vector<Block> blocks_;
  std::vector<DLTensor> descriptors_;
  std::vector<size_t> offsets_;
  Shape open_shapes_;
  Buffer arena_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_TENSOR_TABLE_H_
