#ifndef TVMDEPLOY_BASE_CRC32_H_
#define TVMDEPLOY_BASE_CRC32_H_

#include <string>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

// The CRC-32 of zlib and ZIP. Pass an earlier result as `crc` to continue it.
uint32_t Crc32(ByteSpan bytes, uint32_t crc = 0);

// The eight lower-case hex digits that packages use.
std::string Crc32Text(ByteSpan bytes);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_CRC32_H_
