#include "opencl/api.h"

#include "base/text.h"

namespace tvmdeploy::cl {

std::string StatusName(Status status) {
  const char* name = nullptr;
  switch (status) {
#define TVMDEPLOY_NAME(khronos_name, value) \
  case value:                               \
    name = #khronos_name;                   \
    break;
    TVMDEPLOY_OPENCL_STATUSES(TVMDEPLOY_NAME)
#undef TVMDEPLOY_NAME
  }
  return name != nullptr ? name : Concat("OpenCL status ", status);
}

void FailCall(Status status, const char* function, std::string_view subject) {
  const std::string name = StatusName(status);
  const bool is_shortage = StartsWith(name, "CL_OUT_OF_") || EndsWith(name, "_ALLOCATION_FAILURE");
  Fail(ErrorKind::kDevice, function, subject.empty() ? "" : " for " + Quote(subject),
       " failed with ", name, ". ",
       is_shortage ? "Free some memory on the device, or compile the model for smaller inputs."
                   : "Compile the model with --on for this device, or for the CPU.");
}

}  // namespace tvmdeploy::cl
