#ifndef TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_
#define TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_

#include <vector>

#include "base/memory.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// The same values on every run and device: floats in [-1, 1], and 0 or 1 for the other types, which
// is valid as an index or a mask.
std::vector<Buffer> RandomInputs(const std::vector<TensorInfo>& inputs);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_
