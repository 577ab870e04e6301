// The minimal library has this file in the place of src/npz/, src/opencl/, src/seal/ and
// src/api/features.cc. All its other objects are those of the full library.
#include "base/text.h"
#include "npz/npz.h"
#include "runtime/accelerator.h"
#include "seal/seal.h"
#include "tvm_runner.h"

namespace tvmdeploy {
namespace {

[[noreturn]] void Refuse(const char* part, ErrorKind kind = ErrorKind::kUsage) {
  Fail(kind, "This is the minimal libtvm_runner, which leaves out ", part,
       ". Use the library that `tvmdeploy sdk` writes without --minimal.");
}

}  // namespace

std::unique_ptr<DevicePlan> BuildDevicePlan(const Package&, const Plan&, const OpenClOptions&,
                                            const DevicePlan*, SessionStatus&) {
  Refuse("OpenCL", ErrorKind::kDevice);  // This kind makes the session fall back to the CPU.
}

Package OpenSealedPackage(ByteSpan, const std::string&, ByteSpan, ThreadPool&) {
  Refuse("sealed packages");
}
Package OpenSealedPackage(const std::string&, ByteSpan, ThreadPool&) { Refuse("sealed packages"); }

std::vector<Array> ReadNpzInputs(const std::string&, const std::vector<TensorInfo>&, size_t) {
  Refuse("npz files");
}
void WriteNpz(const std::string&, const std::vector<NamedArray>&) { Refuse("npz files"); }

}  // namespace tvmdeploy

uint32_t tvmr_features() { return 0; }
