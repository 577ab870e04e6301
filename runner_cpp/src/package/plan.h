#ifndef TVMDEPLOY_PACKAGE_PLAN_H_
#define TVMDEPLOY_PACKAGE_PLAN_H_

#include <optional>
#include <string>
#include <vector>

#include "package/json.h"
#include "tvmdeploy/session.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// One plan of mod.json, checked: every index is in range, every tensor lies inside its block, no
// step writes an input or a weight, and every kernel's signature matches its arguments.
struct Plan {
  struct Block {
    enum class Role { kIntermediate, kInput, kWeight, kHead };
    Role role = Role::kIntermediate;
    size_t size = 0;
  };

  struct Tensor {
    TensorType type;
    size_t block;
    size_t offset;
  };

  struct Weight {
    std::string name;
    size_t tensor;
  };

  // Holds the true extent of an output's axis.
  struct Length {
    size_t tensor;
    size_t axis;
  };

  struct Output {
    size_t tensor;
    std::optional<Length> length;
  };

  // Views need no work, so they are not steps.
  struct Step {
    std::string kernel;             // Empty for a copy.
    std::vector<size_t> arguments;  // The input tensors, then the output tensors.
  };

  std::vector<Block> blocks;
  std::vector<Tensor> tensors;
  std::vector<Weight> weights;
  std::vector<Step> steps;
  std::vector<size_t> inputs;
  std::vector<Output> outputs;
  size_t workspace_bytes = 0;

  // These run parallel to the lists above.
  std::vector<StepInfo> step_infos;
  std::vector<TensorInfo> input_infos;
  std::vector<TensorInfo> output_infos;
};

// Reads entry `index` of metadata.plans, which must be a CPU plan. Throws FormatError.
Plan ReadPlan(const Json& root, size_t index);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_PLAN_H_
