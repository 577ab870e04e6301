#ifndef TVMDEPLOY_PACKAGE_STEPS_H_
#define TVMDEPLOY_PACKAGE_STEPS_H_

#include "package/plan.h"

namespace tvmdeploy {

// Checks a kernel or copy whose kind and tensors are known, and adds what its `description` says:
// its entry of `kernels`, or null. Throws FormatError.
StepInfo CompleteStep(const Plan& plan, const SizeReader& sizes, std::string_view name,
                      const Json* description, Plan::Step& step);

// The steps that compute the weight of this "null" node, or none if it is stored.
std::vector<Plan::Derivation> ReadDerivations(const Json& node);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_STEPS_H_
