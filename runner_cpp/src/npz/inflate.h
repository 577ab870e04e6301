#ifndef TVMDEPLOY_NPZ_INFLATE_H_
#define TVMDEPLOY_NPZ_INFLATE_H_

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

// Decompresses the first `size` bytes of a raw DEFLATE stream (RFC 1951) into `destination`.
// Throws FormatError if the stream is damaged or holds less.
void Inflate(ByteSpan compressed, uint8_t* destination, size_t size);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_NPZ_INFLATE_H_
