// Why a step ended a run, in words for the user.
#ifndef TVMDEPLOY_RUNTIME_STEP_ERRORS_H_
#define TVMDEPLOY_RUNTIME_STEP_ERRORS_H_

#include <string>

#include "package/plan.h"
#include "runtime/kernel_context.h"
#include "runtime/size_values.h"

namespace tvmdeploy {

// As in "Step 'add_3' ('sum', 'bias')".
std::string StepTitle(const StepInfo& step);

[[noreturn]] void FailKernel(const StepInfo& step, KernelStatus status);

[[noreturn]] void RefuseUnsetInput(const TensorInfo& input);

// For an axis of an input, when an earlier one has given its symbol another value.
[[noreturn]] void FailDisagreement(const Plan& plan, size_t input, size_t axis, int64_t earlier,
                                   int64_t extent);

// For an output with an axis that is outside its bound.
[[noreturn]] void FailLength(const TensorInfo& output, int64_t extent);

// For a __check that does not hold, or a __size whose value, `left`, is outside its range.
[[noreturn]] void FailControl(const Plan& plan, const Plan::Control& control, int64_t left,
                              int64_t right, const SizeValues& values);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_STEP_ERRORS_H_
