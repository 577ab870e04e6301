#include "runtime/deriver.h"

#include <cstring>

#include "base/text.h"
#include "runtime/kernel_context.h"

namespace tvmdeploy {
namespace {

struct Argument {
  DLTensor descriptor;
  int64_t length;
  ByteSpan stored;  // Empty unless it is a tensor of mod.params.
  Buffer aligned_copy;
};

}  // namespace

Deriver::Deriver(const Program& program, const Library& library, ThreadPool& pool)
    : program_(program), library_(library), pool_(pool) {}

void Deriver::Fill(const Plan::Named& weight, ByteSpan target) {
  for (const Plan::Derivation& step : weight.derivations) {
    if (step.scratch_bytes > scratch_.size()) scratch_ = Buffer(step.scratch_bytes);
    Run(step, step.scratch_bytes != 0 ? scratch_.bytes() : target);
  }
}

[[gnu::cold]] void Deriver::Run(const Plan::Derivation& step, ByteSpan target) {
  const KernelFunction kernel = FindKernel(library_, step.kernel);
  if (kernel == nullptr) Malformed("mod.so lacks the kernel ", Quote(step.kernel));
  const size_t inputs = step.inputs.size();
  Argument arguments[Plan::Derivation::kMaxInputs + 2] = {};
  std::vector<TVMFFIAny> values(inputs + 1 + !step.sizes.empty());
  for (size_t i = 0; i < values.size(); ++i) {
    Argument& argument = arguments[i];
    DLDataType dtype = {kDLUInt, 8, 1};
    ByteSpan bytes = i < inputs ? scratch_.bytes() : target;
    if (i > inputs) {
      dtype = {kDLInt, 32, 1};
      bytes = {reinterpret_cast<const uint8_t*>(step.sizes.data()), step.sizes.size()};
    } else if (i < inputs && !step.inputs[i].empty()) {
      const Param& param = program_.FindParam(step.inputs[i]);
      bytes = argument.stored = param.data;
      if (!program_.IsUsableInPlace(param)) {
        argument.aligned_copy = Buffer(bytes.size);
        bytes.data = static_cast<uint8_t*>(
            std::memcpy(argument.aligned_copy.data(), bytes.data, bytes.size));
      }
    }
    argument.length = static_cast<int64_t>(bytes.size);
    argument.descriptor = {
        const_cast<uint8_t*>(bytes.data), {kDLCPU, 0}, 1, dtype, &argument.length, nullptr, 0};
    values[i].type_index = kTVMFFIDLTensorPtr;
    values[i].v_ptr = &argument.descriptor;
  }
  if (KernelContext(pool_, 0).Call(kernel, values) != KernelStatus::kDone) {
    Malformed("the kernel ", Quote(step.kernel), " failed");
  }
  // At once, so that at most one weight is resident twice.
  for (const Argument& argument : arguments) program_.package().ReleasePages(argument.stored);
}

}  // namespace tvmdeploy
