#include "state/state.h"

#include <sys/mman.h>

#include "base/text.h"
#include "package/signature.h"
#include "runtime/tensor_table.h"

namespace tvmdeploy {
namespace {

// By block.
std::vector<uint8_t> WrittenInFull(const Plan& plan) {
  std::vector<uint8_t> is_full(plan.blocks.size());
  for (const Plan::Step& step : plan.steps) {
    for (size_t i = step.input_count; i < step.arguments.size(); ++i) {
      const Plan::Tensor& tensor = plan.tensors[step.arguments[i]];
      if (!step.is_open && tensor.type.byte_count() == plan.blocks[tensor.block].size) {
        is_full[tensor.block] = true;
      }
    }
  }
  return is_full;
}

// Both plans were checked against one declaration, so the sizes agree.
const uint8_t* FindShared(const TensorTable* owner, const std::string& name) {
  if (owner == nullptr) return nullptr;
  for (const Plan::Named& state : owner->plan().states) {
    if (state.name == name) return owner->data(state.tensor);
  }
  return nullptr;
}

Buffer BindToNewMemory(TensorTable& tensors, const std::vector<size_t>& ids) {
  if (ids.empty()) return {};
  size_t total = 0;
  for (size_t id : ids) {
    const size_t size = RoundUp(tensors.byte_count(id), kAlignment);
    if (__builtin_add_overflow(total, size, &total)) FailToReserve(SIZE_MAX);
  }
  Buffer memory(total);
  uint8_t* next = memory.data();
  for (size_t id : ids) {
    tensors.Bind(id, next);
    next += RoundUp(tensors.byte_count(id), kAlignment);
  }
  return memory;
}

}  // namespace

bool IsState(const Json& declared, std::string_view name, const Plan& plan, size_t tensor) {
  for (const Json& entry : declared.AsArray()) {
    if (entry["name"].AsString() != name) continue;
    TensorType type{ReadDType(entry["dtype"]), {}};
    for (const Json& extent : entry["shape"].AsArray()) type.shape.push_back(extent.AsInteger());
    if (type != plan.tensors[tensor].type || plan.IsOnOpenCl(tensor)) {
      Malformed("the state ", Quote(name), " is not ", type.text(), " on the CPU in the plan");
    }
    return true;
  }
  return false;
}

StateMemory BindState(TensorTable& tensors, const TensorTable* owner) {
  const Plan& plan = tensors.plan();
  const std::vector<uint8_t> is_full = WrittenInFull(plan);
  std::vector<size_t> whole, partial;
  for (const Plan::Named& state : plan.states) {
    if (const uint8_t* shared = FindShared(owner, state.name)) {
      tensors.Bind(state.tensor, shared);
    } else {
      (is_full[plan.tensors[state.tensor].block] ? whole : partial).push_back(state.tensor);
    }
  }
  StateMemory memory{BindToNewMemory(tensors, whole), BindToNewMemory(tensors, partial)};
  // A cache's first token touches every head, so huge pages would commit all of it at once.
  if (ScopedAllocator::current() == nullptr && memory.partial.size() != 0) {
    madvise(memory.partial.data(), memory.partial.size(), MADV_NOHUGEPAGE);
  }
  return memory;
}

void RefuseOutsideState(const Plan& plan, size_t tensor, uint64_t end) {
  const size_t block = plan.tensors[tensor].block;
  std::string name;
  for (const Plan::Named& state : plan.states) {
    if (plan.tensors[state.tensor].block == block) name = state.name;
  }
  Fail(ErrorKind::kBadInput, "These inputs need ", end, " bytes of the state ", Quote(name),
       ", which has ", plan.blocks[block].size,
       ". Use a smaller position, or compile the model with a larger --context.");
}

}  // namespace tvmdeploy
