#include "runtime/tensor_table.h"

#include <algorithm>
#include <utility>

namespace tvmdeploy {
namespace {

// Inputs and heads on the OpenCL device pass through host memory.
bool IsInArena(const Plan::Block& block) {
  using Role = Plan::Block::Role;
  return block.role != Role::kWeight && block.role != Role::kState && !block.is_open &&
         (block.device == Device::kCpu || block.role != Role::kIntermediate);
}

}  // namespace

TensorTable::TensorTable(const Plan& plan, const std::vector<const uint8_t*>& weights)
    : plan_(plan),
      blocks_(plan.blocks.size()),
      descriptors_(plan.tensors.size()),
      offsets_(plan.tensors.size()) {
  // One arena for all blocks lets the small ones share huge pages.
  size_t arena_size = 0;
  for (size_t block = 0; block < blocks_.size(); ++block) {
    if (!IsInArena(plan.blocks[block])) continue;
    blocks_[block].arena_offset = arena_size;
    const size_t size = RoundUp(plan.blocks[block].size, kAlignment);
    // Saturates, so that the reservation fails.
    if (__builtin_add_overflow(arena_size, size, &arena_size)) arena_size = SIZE_MAX;
  }
  arena_ = Buffer(arena_size);

  size_t open_axes = 0;
  for (const Plan::Tensor& tensor : plan.tensors) open_axes += tensor.sizes.size();
  open_shapes_ = Shape(open_axes);
  int64_t* next_shape = open_shapes_.data();
  for (size_t id = 0; id < descriptors_.size(); ++id) {
    const Plan::Tensor& tensor = plan.tensors[id];
    blocks_[tensor.block].tensors.push_back(id);
    offsets_[id] = tensor.offset;
    DLTensor& descriptor = descriptors_[id];
    descriptor.device = {kDLCPU, 0};
    descriptor.ndim = static_cast<int32_t>(tensor.type.shape.size());
    descriptor.dtype = {tensor.type.dtype.kind, static_cast<uint8_t>(tensor.type.dtype.bytes * 8),
                        1};
    descriptor.shape =
        tensor.is_open() ? next_shape : const_cast<int64_t*>(tensor.type.shape.data());
    next_shape += tensor.sizes.size();
  }
  for (size_t block = 0; block < blocks_.size(); ++block) {
    Move(block, arena_.data() + blocks_[block].arena_offset);
  }
  for (size_t index = 0; index < weights.size(); ++index) {
    if (weights[index] != nullptr) Bind(plan.weights[index].tensor, weights[index]);
  }
}

size_t TensorTable::byte_count(size_t tensor) const {
  const DLTensor& descriptor = descriptors_[tensor];
  size_t bytes = descriptor.dtype.bits / 8;
  for (int32_t axis = 0; axis < descriptor.ndim; ++axis) {
    bytes *= static_cast<size_t>(descriptor.shape[axis]);
  }
  return bytes;
}

TensorType TensorTable::type(size_t tensor) const {
  TensorType type = plan_.tensors[tensor].type;
  std::copy_n(shape(tensor), type.shape.size(), type.shape.begin());
  return type;
}

void TensorTable::SetOffset(size_t tensor, size_t offset) {
  offsets_[tensor] = offset;
  // DLTensor has no const form. The plan was checked not to write inputs and weights.
  descriptors_[tensor].data =
      reinterpret_cast<void*>(blocks_[plan_.tensors[tensor].block].address + offset);
}

void TensorTable::Move(size_t block, const uint8_t* memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory != nullptr ? memory : arena_.data());
  if (std::exchange(blocks_[block].address, address) == address) return;
  for (size_t view : blocks_[block].tensors) SetOffset(view, offsets_[view]);
}

void TensorTable::Bind(size_t tensor, const uint8_t* memory) {
  Move(plan_.tensors[tensor].block, memory);
}

void TensorTable::Unbind(size_t tensor) {
  Bind(tensor, arena_.data() + blocks_[plan_.tensors[tensor].block].arena_offset);
}

}  // namespace tvmdeploy
