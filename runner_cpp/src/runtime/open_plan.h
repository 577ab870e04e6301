#ifndef TVMDEPLOY_RUNTIME_OPEN_PLAN_H_
#define TVMDEPLOY_RUNTIME_OPEN_PLAN_H_

#include <string>
#include <vector>

#include "runtime/open_memory.h"
#include "runtime/random_bits.h"
#include "runtime/size_values.h"

namespace tvmdeploy {

// A session's part that only a plan with symbols has. It turns sizes into shapes, addresses and
// kernel arguments, checks what the decoder could not, and runs the control steps. It calls no
// kernel. Failures are thrown as Error, or as FormatError if mod.json is at fault.
class OpenPlan {
 public:
  // The arguments must outlive it. `accelerator` may be null.
  OpenPlan(const Plan& plan, TensorTable& tensors, KernelContext& context, Accelerator* accelerator,
           size_t memory_limit);

  SizeValues& values() { return values_; }
  RandomBits& random() { return random_; }
  // The last argument of a kernel that has `sizes`.
  DLTensor* sizes_argument(size_t step) { return &steps_[step].sizes; }

  // These put an open tensor in the caller's memory, or with null in the session's own. The shape
  // has passed RequireShape.
  void PlaceInput(size_t index, const int64_t* shape, const uint8_t* memory, size_t bytes);
  void PlaceOutput(size_t index, uint8_t* memory, size_t capacity);

  // Sets the symbols of the inputs.
  void BeginRun();
  // Readies the arguments of the steps in [begin, end), between which no control step may lie.
  void Prepare(size_t begin, size_t end);
  // For a step that is ready.
  bool IsSkipped(size_t step) const { return is_skipped_[step]; }
  // For a step that has just run.
  int64_t Flops(size_t step);
  // Runs the control step at `position`, and returns where the run goes on.
  Plan::Position RunControl(Plan::Position position);
  // Gives the outputs their shapes.
  void SizeOutputs();
  // Moves them to the memory that they are bound to, once they are on the host.
  void ReturnOutputs();

  // After a failure. If the memory limit was at fault, this frees what the run holds. It returns
  // true, with the generator as the run found it, if a second try would have more room.
  bool AbandonRun();

 private:
  struct Step {
    bool is_open = false;  // These two repeat the plan's, which lie much further apart.
    SymbolMask mask = 0;
    SizeValues::Time prepared_at = 0;
    int64_t size_count = 0;
    DLTensor sizes = {};
  };

  // Where a failure is reported: a step, or else an input or output.
  struct Subject {
    const StepInfo* step;
    const TensorInfo* tensor = nullptr;
  };

  void Resolve(size_t step);
  // `step` is the one that uses the tensor, if any.
  void ResolveTensor(size_t tensor, size_t step = SIZE_MAX);
  void CheckCopy(size_t step) const;
  void ForgetSteps();
  // Call it in a catch block. It turns SizeOverflow and OverLimit into an Error.
  [[noreturn]] void Explain(Subject subject);

  const Plan& plan_;
  TensorTable& tensors_;
  Accelerator* const accelerator_;
  SizeValues values_;
  OpenMemory memory_;
  RandomBits random_, random_at_start_;
  std::vector<Step> steps_;
  std::vector<uint8_t> is_skipped_;  // By step.
  std::vector<size_t> stale_;        // Prepare's scratch list of steps.
  std::vector<SymbolMask> tensor_masks_;
  std::vector<int32_t> sizes_;       // The data of all steps' `sizes`.
  std::vector<size_t> first_steps_;  // By block. Before it, only a loop can have written the block.
  bool has_looped_ = false;
  bool has_idle_memory_ = false;  // Blocks may be larger than this run has needed them.
  uint64_t refused_bytes_ = 0;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_OPEN_PLAN_H_
