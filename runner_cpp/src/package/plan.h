#ifndef TVMDEPLOY_PACKAGE_PLAN_H_
#define TVMDEPLOY_PACKAGE_PLAN_H_

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "package/json.h"
#include "package/sizes.h"
#include "tvmdeploy/session.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// The memory and steps of one variant. Every index is in range, every tensor lies in its block, no
// step writes an input or a weight, and every kernel's signature matches its arguments. What
// depends on an open size is left for the run to check (runtime/open_plan.h).
struct Plan {
  struct Block {
    enum class Role { kIntermediate, kInput, kWeight, kHead, kState };
    Role role = Role::kIntermediate;
    size_t size = 0;
    Device device = Device::kCpu;
    bool is_open = false;  // It has no fixed size. For an open block, `size` is what to reserve.
  };

  struct Tensor {
    bool is_open() const { return !sizes.empty(); }

    TensorType type;  // An open axis is 0 here.
    size_t block;
    size_t offset;
    std::vector<Size> sizes = {};  // The axes, then the offset. Empty if all are numbers.
  };

  // A call of a kernel of mod.so that helps to compute a weight at load.
  struct Derivation {
    static constexpr size_t kMaxInputs = 6;

    std::string kernel;
    std::vector<std::string> inputs;  // In mod.params. An empty name stands for the scratch block.
    std::vector<int32_t> sizes;
    size_t scratch_bytes = 0;  // If not 0, it writes the scratch block and not the weight.
  };

  // A weight, or a block of state.
  struct Named {
    std::string name;
    size_t tensor;
    std::vector<Derivation> derivations = {};  // Empty unless it is a derived weight.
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

  // One call of a function of the OpenCL program. `local` divides the numbers of `global`.
  struct Launch {
    std::string function;
    std::array<Size, 3> global;
    std::array<size_t, 3> local;
  };

  // Views need no work, so they are not steps.
  struct Step {
    enum class Kind { kKernel, kCopy };
    Kind kind = Kind::kKernel;
    std::string kernel;             // Only for kKernel.
    std::vector<size_t> arguments;  // The input tensors, then the output tensors.
    size_t input_count = 0;
    std::vector<Launch> launches;  // Only for a kernel on OpenCL.

    bool is_open = false;  // It has an open size or block, so a run must prepare it.
    SymbolMask mask = 0;   // The symbols of all its sizes but `flops`.
    std::vector<Size> sizes;
    Size results = {1};
    Size workspace_bytes;
    Size flops;
  };

  // The next step and the next control step.
  struct Position {
    size_t step = 0;
    size_t control = 0;
  };

  // Branches and loops are decoded into jumps.
  struct Control {
    enum class Kind { kAssign, kRead, kRandom, kCheckEqual, kCheckAtMost, kJumpIfZero };
    Kind kind = Kind::kJumpIfZero;
    size_t step = 0;   // It comes before this one.
    Size left, right;  // `left` is also the value of kAssign and the condition of a jump.
    uint32_t symbol = 0;
    size_t tensor = 0;  // For kRead: one int64 on the CPU.
    Position target;
    StepInfo info;
    std::string message;
  };

  struct OpenClProgram {
    std::string source;
    std::string options;
    std::vector<std::string> extensions;  // All that the driver must have.
  };

  bool IsOnOpenCl(size_t tensor) const {
    return blocks[tensors[tensor].block].device == Device::kOpenCl;
  }
  // Whether the step goes through the OpenCL queue: a kernel there, or a copy to, from or within
  // it.
  bool IsQueued(const Step& step) const;
  // Whether the two tensors share a byte. Both must be fixed.
  bool Overlap(size_t first, size_t second) const;

  Device device = Device::kCpu;  // An OpenCL plan may have steps on the CPU too.
  OpenClProgram opencl;
  std::vector<Block> blocks;
  std::vector<Tensor> tensors;
  std::vector<Named> weights;
  std::vector<Named> states;
  std::vector<Step> steps;
  std::vector<size_t> inputs;
  std::vector<Output> outputs;
  std::vector<size_t> heads;  // The outputs' tensors and their lengths.
  size_t workspace_bytes = 0;
  bool is_open = false;  // It requires the runner feature `symbols`.
  SizeTable sizes;
  std::vector<Control> controls;

  // These run parallel to the lists above.
  std::vector<StepInfo> step_infos;
  std::vector<TensorInfo> input_infos;
  std::vector<TensorInfo> output_infos;
};

// Decodes an `entry` of metadata.plans and its graph-executor `graph`, all but Plan::opencl.
// `signature` has the method's inputs and outputs. `method` has its symbols, and is null unless
// the variant requires them, as `state` is for metadata.state. Throws FormatError.
Plan DecodePlan(const Json& signature, const Json* method, const Json* state, const Json& entry,
                const Json& graph);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_PLAN_H_
