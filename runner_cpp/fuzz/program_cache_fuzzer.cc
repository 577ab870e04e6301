// The cache of OpenCL programs. No driver sees the binary.
#include "harness.h"
#include "opencl/cache_format.h"

namespace tvmdeploy::fuzz {

void Fuzz(ByteSpan input) {
  static const cl::CacheKey key{"device", "driver", "options", "source", "launches"};
  const ByteSpan binary = cl::DecodeCache(key, input);
  RequireWithin(binary, input);
  Require(cl::EncodeCache(key, binary) == input.text(), "only what the writer writes is accepted");
}

}  // namespace tvmdeploy::fuzz
