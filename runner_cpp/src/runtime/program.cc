#include "runtime/program.h"

#include <cstring>

#include "base/crc32.h"
#include "base/scoped_lock.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "package/package_error.h"
#include "package/weights_crc.h"
#include "runtime/cpu_features.h"
#include "runtime/deriver.h"

namespace tvmdeploy {

Program::Program(Package package, ThreadPool& pool, const ProgramOptions& options)
    : package_(std::move(package)), options_(options) {
  Stopwatch stopwatch;
  reader_ = std::make_unique<ManifestReader>(package_);
  manifest_ = reader_->ReadManifest();
  variants_ = decltype(variants_)(manifest_.variants.size());
  derived_memory_ = std::vector<Buffer>(variants_.size());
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

std::shared_ptr<const LoadedVariant> Program::Load(size_t index, ThreadPool& pool,
                                                   SessionStatus& status, LoadTimes& times) const {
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
    variant->device_plan = BuildOnDevice(variant->plan, status);
    times.program_ms += stopwatch.LapMs();
  }
  ReadPackageFile(package_.name, "mod.json", [&] {
    Deriver deriver(*this, *library_, pool);
    DeriveWeights(*variant, deriver, derived_memory_[index]);
    if (variant->device_plan) UploadWeights(*variant, deriver);
  });
  // This frees the pages that two weights share too. Those that kernels read in place come back.
  if (variant->device_plan || derived_memory_[index].size() != 0 ||
      !IsAligned(package_.params.data, manifest_.weight_alignment)) {
    package_.ReleasePages(package_.params);
  }
  times.params_set_ms += stopwatch.LapMs();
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
    for (const Plan::Derivation& step : weight.derivations) {
      for (const std::string& input : step.inputs) {
        if (!input.empty()) FindParam(input);
      }
    }
    if (!weight.derivations.empty()) continue;
    const Param& param = FindParam(weight.name);
    const TensorType& expected = plan.tensors[weight.tensor].type;
    if (param.type != expected) {
      Malformed("the weight ", Quote(weight.name), " is ", param.type.text(),
                ", and mod.json expects ", expected.text());
    }
    if (!plan.IsOnOpenCl(weight.tensor)) variant.weights[index] = AlignedData(param);
  }
}

const Param& Program::FindParam(const std::string& name) const {
  const auto found = params_.find(name);
  if (found == params_.end()) Malformed("it lacks the weight ", Quote(name));
  return found->second;
}

bool Program::IsUsableInPlace(const Param& param) const {
  const uint8_t* data = param.data.data;
  return IsAligned(data, manifest_.weight_alignment) && IsAligned(data, param.type.dtype.bytes);
}

const uint8_t* Program::AlignedData(const Param& param) const {
  const uint8_t* data = param.data.data;
  if (IsUsableInPlace(param)) return data;
  Buffer& copy = aligned_copies_[param.index];
  if (copy.data() == nullptr) {
    copy = Buffer(param.data.size);
    std::memcpy(copy.data(), data, param.data.size);
  }
  return copy.data();
}

// They share one block of `memory`, which therefore gets huge pages.
void Program::DeriveWeights(LoadedVariant& variant, Deriver& deriver, Buffer& memory) const {
  const Plan& plan = variant.plan;
  const auto is_wanted = [&](const Plan::Named& weight) {
    return !weight.derivations.empty() && !plan.IsOnOpenCl(weight.tensor);
  };
  size_t total = 0;
  for (const Plan::Named& weight : plan.weights) {
    if (!is_wanted(weight) || derived_[weight.name].data != nullptr) continue;
    const size_t size = RoundUp(plan.tensors[weight.tensor].type.byte_count(), kAlignment);
    if (__builtin_add_overflow(total, size, &total)) FailToReserve(SIZE_MAX);
  }
  if (total != 0 && memory.data() == nullptr) memory = Buffer(total);
  // A load that failed halfway has filled the start of it.
  const uint8_t* next = memory.data() + memory.size() - total;
  for (size_t index = 0; index < plan.weights.size(); ++index) {
    const Plan::Named& weight = plan.weights[index];
    if (!is_wanted(weight)) continue;
    const size_t size = plan.tensors[weight.tensor].type.byte_count();
    ByteSpan& known = derived_[weight.name];
    if (known.data == nullptr) {
      deriver.Fill(weight, {next, size});
      known = {next, size};
      next += RoundUp(size, kAlignment);
    }
    if (known.size != size) Malformed("its plans disagree about the size of ", Quote(weight.name));
    variant.weights[index] = known.data;
  }
}

std::unique_ptr<DevicePlan> Program::BuildOnDevice(const Plan& plan, SessionStatus& status) const {
  std::shared_ptr<const LoadedVariant> on_device;
  for (const auto& variant : variants_) {
    if (auto loaded = variant.lock(); loaded && loaded->device_plan) on_device = std::move(loaded);
  }
  return BuildDevicePlan(package_, plan, options_.opencl,
                         on_device ? on_device->device_plan.get() : nullptr, status);
}

// One at a time, so that at most one weight is resident twice.
void Program::UploadWeights(const LoadedVariant& variant, Deriver& deriver) const {
  const Plan& plan = variant.plan;
  for (const Plan::Named& weight : plan.weights) {
    if (!plan.IsOnOpenCl(weight.tensor)) continue;
    if (weight.derivations.empty()) {
      const ByteSpan data = FindParam(weight.name).data;
      variant.device_plan->UploadWeight(weight, data);
      package_.ReleasePages(data);
    } else {
      const Buffer data(plan.tensors[weight.tensor].type.byte_count());
      deriver.Fill(weight, data.bytes());
      variant.device_plan->UploadWeight(weight, data.bytes());
    }
  }
}

}  // namespace tvmdeploy
