#include "runtime/program.h"

#include <cstring>

#include "base/crc32.h"
#include "base/scoped_lock.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "package/package_error.h"
#include "package/weights_crc.h"
#include "runtime/cpu_features.h"

namespace tvmdeploy {

Program::Program(Package package, ThreadPool& pool, const ProgramOptions& options)
    : package_(std::move(package)), options_(options) {
  Stopwatch stopwatch;
  reader_ = std::make_unique<ManifestReader>(package_);
  manifest_ = reader_->ReadManifest();
  variants_ = decltype(variants_)(manifest_.variants.size());
  RequireCpu(package_.name, manifest_.arch, manifest_.cpu_features);
  times_.graph_ms = stopwatch.LapMs();
  LoadCode();
  times_.module_ms = stopwatch.LapMs();
  ReadPackageFile(package_.name, "mod.params", [&] { IndexWeights(pool); });
  times_.params_read_ms = stopwatch.LapMs();
}

Program::~Program() = default;

void Program::LoadCode() {
  ReadPackageFile(package_.name, "mod.so", [&] {
    manifest_.library.CheckSize(package_.library);
    manifest_.library.CheckCrc(Crc32(package_.library));
  });
  try {
    library_ = options_.load_library(package_.library);
  } catch (const FormatError& error) {
    Fail(ErrorKind::kBadInput, "This device cannot load mod.so of the package ",
         Quote(package_.name), ": ", error.what(),
         ". Compile the model again with a --target that suits this device.");
  }
  ConnectSlots(*library_);
}

void Program::IndexWeights(ThreadPool& pool) {
  manifest_.params.CheckSize(package_.params);
  if (options_.verify_weights) manifest_.params.CheckCrc(WeightsCrc32(package_, pool));
  params_ = ReadParams(package_.params);
  aligned_copies_ = std::vector<Buffer>(params_.size());
}

std::shared_ptr<const LoadedVariant> Program::Load(size_t index, SessionStatus& status,
                                                   LoadTimes& times) const {
  const ScopedLock lock(mutex_);
  if (auto shared = variants_[index].lock()) return shared;

  Stopwatch stopwatch;
  const auto variant = std::make_shared<LoadedVariant>(ReadPlan(index));
  times.graph_ms += stopwatch.LapMs();
  ReadPackageFile(package_.name, "mod.so", [&] { FindKernels(*variant); });
  times.module_ms += stopwatch.LapMs();
  ReadPackageFile(package_.name, "mod.params", [&] { FindWeights(*variant); });
  times.params_set_ms += stopwatch.LapMs();
  if (variant->plan.device == Device::kOpenCl) {
    variant->device_plan = LoadDevicePlan(variant->plan, status, times);
  }
  if (!IsAligned(package_.params.data, manifest_.weight_alignment)) {
    package_.ReleasePages(package_.params);  // Every weight in use has been copied.
  }
  variants_[index] = variant;
  return variant;
}

Plan Program::ReadPlan(size_t index) const {
  const auto reader = reader_ ? std::move(reader_) : std::make_unique<ManifestReader>(package_);
  return reader->ReadPlan(manifest_, index);
}

void Program::FindKernels(LoadedVariant& variant) const {
  const Plan& plan = variant.plan;
  variant.kernels = std::vector<KernelFunction>(plan.steps.size());
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const Plan::Step& step = plan.steps[index];
    if (step.kind != Plan::Step::Kind::kKernel || plan.IsQueued(step)) continue;
    variant.kernels[index] = FindKernel(*library_, step.kernel);
    if (variant.kernels[index] == nullptr) Malformed("it lacks the kernel ", Quote(step.kernel));
  }
}

void Program::FindWeights(LoadedVariant& variant) const {
  const Plan& plan = variant.plan;
  variant.weights = std::vector<const uint8_t*>(plan.weights.size());
  for (size_t index = 0; index < plan.weights.size(); ++index) {
    const Plan::Named& weight = plan.weights[index];
    const auto found = params_.find(weight.name);
    if (found == params_.end()) Malformed("it lacks the weight ", Quote(weight.name));
    const Param& param = found->second;
    const TensorType& expected = plan.tensors[weight.tensor].type;
    if (param.type != expected) {
      Malformed("the weight ", Quote(weight.name), " is ", param.type.text(),
                ", and mod.json expects ", expected.text());
    }
    if (!plan.IsOnOpenCl(weight.tensor)) variant.weights[index] = AlignedData(param);
  }
}

// mod.params aligns its weights, but a caller may hand the package over at any address.
const uint8_t* Program::AlignedData(const Param& param) const {
  const uint8_t* data = param.data.data;
  if (IsAligned(data, manifest_.weight_alignment) && IsAligned(data, param.type.dtype.bytes)) {
    return data;
  }
  Buffer& copy = aligned_copies_[param.index];
  if (copy.data() == nullptr) {
    copy = Buffer(param.data.size);
    std::memcpy(copy.data(), data, param.data.size);
  }
  return copy.data();
}

std::unique_ptr<DevicePlan> Program::LoadDevicePlan(const Plan& plan, SessionStatus& status,
                                                    LoadTimes& times) const {
  std::shared_ptr<const LoadedVariant> on_device;
  for (const auto& variant : variants_) {
    if (auto loaded = variant.lock(); loaded && loaded->device_plan) on_device = std::move(loaded);
  }
  Stopwatch stopwatch;
  auto device_plan = BuildDevicePlan(package_, plan, options_.opencl,
                                     on_device ? on_device->device_plan.get() : nullptr, status);
  times.program_ms += stopwatch.LapMs();
  device_plan->UploadWeights(params_);
  times.params_set_ms += stopwatch.LapMs();
  return device_plan;
}

}  // namespace tvmdeploy
