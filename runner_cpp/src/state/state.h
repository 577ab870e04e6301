// The runner feature `state`: blocks that start as zeros and keep what steps write to them.
#ifndef TVMDEPLOY_STATE_STATE_H_
#define TVMDEPLOY_STATE_STATE_H_

#include <string_view>

#include "base/memory.h"
#include "package/plan.h"

namespace tvmdeploy {

class TensorTable;

// Whether `declared`, which is metadata.state, lists the name. Throws FormatError if it does and
// the plan's tensor differs.
bool IsState(const Json& declared, std::string_view name, const Plan& plan, size_t tensor);

struct StateMemory {
  Buffer whole;    // The blocks that one step writes in full.
  Buffer partial;  // The others, of which only the pages in use cost memory.
};

// Points each block of state at the `owner`'s of that name, or else at the memory that it returns.
// `owner` may be null. Throws Error.
StateMemory BindState(TensorTable& tensors, const TensorTable* owner);

// For a tensor at an open place in a block of state, which would end at the byte `end`.
[[noreturn]] void RefuseOutsideState(const Plan& plan, size_t tensor, uint64_t end);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_STATE_STATE_H_
