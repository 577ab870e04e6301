// Checks of what a caller hands to a session. They throw Error, and allocate only then.
#ifndef TVMDEPLOY_RUNTIME_TENSOR_CHECKS_H_
#define TVMDEPLOY_RUNTIME_TENSOR_CHECKS_H_

#include <vector>

#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

void RequireIndex(const char* kind, size_t index, size_t count);
const TensorInfo& InfoAt(const std::vector<TensorInfo>& infos, size_t index);
void RequireAligned(const TensorInfo& info, const uint8_t* memory);

// `size` must be the tensor's bytes at a valid `shape`, which by default is that of its type.
void RequireSize(const TensorInfo& info, size_t size, const Shape* shape = nullptr);

// Finds the shape of `size` bytes of an input that has one open axis.
void InferShape(const TensorInfo& input, size_t size, Shape& shape);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_TENSOR_CHECKS_H_
