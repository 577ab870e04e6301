// Holds our declarations of OpenCL against the Khronos headers, and damages a program cache.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <CL/cl_ext.h>

#include "harness.h"
#include "opencl/api.h"
#include "opencl/cache_format.h"

namespace tvmdeploy::cl {
namespace {

TEST(OpenClEntryPointsHaveTheKhronosTypes) {
#define COMPARE(Result, name, ...) CHECK(std::is_same_v<decltype(Api::name), decltype(&cl##name)>);
  TVMDEPLOY_OPENCL_FUNCTIONS(COMPARE)
#undef COMPARE
}

TEST(OpenClConstantsHaveTheKhronosValues) {
#define COMPARE(name, khronos_name, value) CHECK(name == khronos_name);
  TVMDEPLOY_OPENCL_CONSTANTS(COMPARE)
#undef COMPARE
  CHECK(kSuccess == CL_SUCCESS);
  CHECK(kInvalidKernelName == CL_INVALID_KERNEL_NAME);
}

TEST(OpenClStatusesHaveTheKhronosNames) {
#define COMPARE(khronos_name, value) CHECK(StatusName(khronos_name) == #khronos_name);
  TVMDEPLOY_OPENCL_STATUSES(COMPARE)
#undef COMPARE
  CHECK(StatusName(-9999) == "OpenCL status -9999");
}

TEST(AProgramCacheWithAnyFlippedBitOrCutIsRefused) {
  const CacheKey key{"device", "driver", "", "source", "launches"};
  const std::string file = EncodeCache(key, AsBytes("binary"));
  CHECK(DecodeCache(key, AsBytes(file)).text() == "binary");
  for (size_t size = 0; size < file.size(); ++size) {
    const std::vector<uint8_t> cut = HeapCopy(AsBytes(file.substr(0, size)));
    CHECK(Throws("is damaged", [&] { DecodeCache(key, SpanOf(cut)); }));
  }
  for (size_t bit = 0; bit < file.size() * 8; ++bit) {
    std::vector<uint8_t> flipped = HeapCopy(AsBytes(file));
    flipped[bit / 8] ^= static_cast<uint8_t>(1 << bit % 8);
    CHECK(Throws("is ", [&] { DecodeCache(key, SpanOf(flipped)); }));
  }
}

}  // namespace
}  // namespace tvmdeploy::cl
