#ifndef TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_
#define TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_

#include <map>
#include <string>
#include <vector>

#include "base/memory.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// The same values on every run and device: floats in [-1, 1], and 0 or 1 for the other types, which
// is valid as an index or a mask.
// An open axis has its size in `dims`, or else its typical one. An open input may have up to
// `open_limit` bytes. Throws Error.
std::vector<Array> RandomInputs(const std::vector<TensorInfo>& inputs,
                                const std::map<std::string, int64_t>& dims = {},
                                size_t open_limit = 0);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_RANDOM_INPUTS_H_
