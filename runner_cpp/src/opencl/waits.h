#ifndef TVMDEPLOY_OPENCL_WAITS_H_
#define TVMDEPLOY_OPENCL_WAITS_H_

#include <vector>

#include "package/plan.h"

namespace tvmdeploy::cl {

// For each step, whether the queue must drain before it. Nothing that is enqueued blocks, so that
// is when the step touches host memory which a queued copy has yet to fill, or overwrites host
// memory which a queued copy has yet to read.
std::vector<bool> PlanWaits(const Plan& plan);

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_WAITS_H_
