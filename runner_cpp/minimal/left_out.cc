// The minimal library has this file in the place of src/generation/, src/npz/, src/opencl/,
// src/seal/, src/state/, src/api/features.cc and src/api/generating.cc. All its other objects are
// those of the full library.
#include "api/boundary.h"
#include "base/text.h"
#include "npz/npz.h"
#include "runtime/accelerator.h"
#include "seal/seal.h"
#include "state/state.h"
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

bool IsState(const Json&, std::string_view, const Plan&, size_t) { Refuse("state and generation"); }
// No plan has state, then.
StateMemory BindState(TensorTable&, const TensorTable*) { __builtin_trap(); }
void RefuseOutsideState(const Plan&, size_t, uint64_t) { __builtin_trap(); }

}  // namespace tvmdeploy

uint32_t tvmr_features() { return 0; }

tvmr_status tvmr_generator_create(const tvmr_session*, tvmr_generator** generator) {
  if (generator != nullptr) *generator = nullptr;
  return tvmdeploy::Guard([] { tvmdeploy::Refuse("state and generation"); });
}

void tvmr_generator_release(tvmr_generator*) {}
void tvmr_generator_cancel(tvmr_generator*) {}
void tvmr_generator_withdraw_cancel(tvmr_generator*) {}

#define REFUSE(name, ...) \
  tvmr_status tvmr_generator_##name(__VA_ARGS__) { return tvmr_generator_create(nullptr, nullptr); }

REFUSE(get_info, const tvmr_generator*, tvmr_generator_info*)
REFUSE(file, const tvmr_generator*, const char*, const void**, size_t*)
REFUSE(encode_tokens, tvmr_generator*, const int32_t*, size_t)
REFUSE(encode_audio, tvmr_generator*, const float*, size_t)
REFUSE(append, tvmr_generator*, const int32_t*, size_t)
REFUSE(score, tvmr_generator*, const int32_t*, size_t, float*)
REFUSE(generate, tvmr_generator*, const tvmr_generate_options*, tvmr_token_callback, void*,
       int32_t*)
REFUSE(logits, tvmr_generator*, const float**)
REFUSE(history, const tvmr_generator*, const int32_t**, size_t*)
REFUSE(rewind, tvmr_generator*, size_t)
REFUSE(reset, tvmr_generator*)
REFUSE(seed, tvmr_generator*, uint64_t)
