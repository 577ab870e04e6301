#ifndef TVMDEPLOY_NPZ_CONVERT_H_
#define TVMDEPLOY_NPZ_CONVERT_H_

#include "npz/npy.h"
#include "tvmdeploy/tensor.h"

namespace tvmdeploy {

// Copies the array that `header` describes into row-major, little-endian elements of type `target`.
// Floats are rounded to nearest. Any other loss throws FormatError: a value out of range, a
// fraction for an integer, an imaginary part.
void ConvertArray(const NpyHeader& header, const uint8_t* source, DType target,
                  uint8_t* destination);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_NPZ_CONVERT_H_
