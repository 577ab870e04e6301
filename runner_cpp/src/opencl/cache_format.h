// The bytes of a program cache. docs/formats.md describes them.
#ifndef TVMDEPLOY_OPENCL_CACHE_FORMAT_H_
#define TVMDEPLOY_OPENCL_CACHE_FORMAT_H_

#include <string>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy::cl {

// All that a binary depends on. It is stored whole and not as a hash, so no two keys collide.
struct CacheKey {
  std::string device;
  std::string driver;
  std::string options;
  std::string source;
  std::string launches;
};

std::string EncodeCache(const CacheKey& key, ByteSpan binary);

// Returns the binary, which points into `file`. Throws FormatError, whose text completes "The cache
// ...", if the file is damaged or has another key.
ByteSpan DecodeCache(const CacheKey& key, ByteSpan file);

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_CACHE_FORMAT_H_
