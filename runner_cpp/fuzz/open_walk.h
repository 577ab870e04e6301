#ifndef TVMDEPLOY_FUZZ_OPEN_WALK_H_
#define TVMDEPLOY_FUZZ_OPEN_WALK_H_

#include "package/plan.h"

namespace tvmdeploy::fuzz {

// Runs a CPU plan at several sizes without its kernels, for a bounded number of steps and under a
// small memory limit. Checks that each tensor of each step is memory that the step may use.
void WalkOpenPlan(const Plan& plan);

}  // namespace tvmdeploy::fuzz

#endif  // TVMDEPLOY_FUZZ_OPEN_WALK_H_
