#ifndef TVMDEPLOY_NPZ_NPZ_H_
#define TVMDEPLOY_NPZ_NPZ_H_

#include <string>
#include <vector>

#include "base/memory.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// Reads one array for each of `inputs`, converted to its dtype. The file must hold exactly those
// names, with shapes that they take. An open input may have up to `open_limit` bytes. Throws Error.
std::vector<Array> ReadNpzInputs(const std::string& path, const std::vector<TensorInfo>& inputs,
                                 size_t open_limit = 0);
// The same for a file in memory. `path` appears in error messages.
std::vector<Array> ReadNpzInputs(ByteSpan file, const std::string& path,
                                 const std::vector<TensorInfo>& inputs, size_t open_limit = 0);

struct NamedArray {
  TensorInfo info;
  ByteSpan data;
};

// Writes the file atomically. numpy has no bfloat16, so that is widened to float32. Throws Error.
void WriteNpz(const std::string& path, const std::vector<NamedArray>& arrays);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_NPZ_NPZ_H_
