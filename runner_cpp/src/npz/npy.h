#ifndef TVMDEPLOY_NPZ_NPY_H_
#define TVMDEPLOY_NPZ_NPY_H_

#include <string>

#include "tvmdeploy/bytes.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

inline constexpr size_t kMaxNpyHeaderBytes = 4096;

struct NpyHeader {
  TensorType type;
  bool is_big_endian = false;
  bool is_fortran_order = false;
  size_t size = 0;  // The data starts here.
};

// Reads the header of a numeric array, in format 1, 2 or 3. Throws FormatError.
NpyHeader ReadNpyHeader(ByteSpan start_of_file);

// The header of a little-endian, row-major array. numpy has no bfloat16, so that is not allowed.
std::string WriteNpyHeader(const TensorType& type);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_NPZ_NPY_H_
