#include "runtime/kernel_errors.h"

#include <cstdio>
#include <cstring>

namespace tvmdeploy {
namespace {

thread_local char last_error[512];

void Append(const char* text) {
  const size_t used = std::strlen(last_error);
  if (text != nullptr) std::snprintf(last_error + used, sizeof(last_error) - used, "%s", text);
}

}  // namespace

std::string TakeKernelError() {
  const std::string message = last_error;
  last_error[0] = '\0';
  return message;
}

}  // namespace tvmdeploy

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  tvmdeploy::last_error[0] = '\0';
  tvmdeploy::Append(kind);
  tvmdeploy::Append(": ");
  for (int32_t i = 0; i < count; ++i) tvmdeploy::Append(parts[i]);
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}
