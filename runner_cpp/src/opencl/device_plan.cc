#include "opencl/device_plan.h"

#include <algorithm>

#include "opencl/private_driver.h"
#include "opencl/waits.h"

namespace tvmdeploy {
namespace cl {

BuiltPlan::BuiltPlan(std::shared_ptr<SharedDevice> device, const Package& package, const Plan& plan,
                     const std::string& cache_path, SessionStatus& status)
    : device_(std::move(device)),
      plan_(plan),
      waits_(plan.is_open ? std::vector<bool>() : PlanWaits(plan)),
      weight_buffers_(plan.blocks.size()) {
  context().CheckExtensions(plan.opencl.extensions);
  CheckDeviceLimits();
  const auto launches = [](const Plan::Step& step) { return !step.launches.empty(); };
  if (std::any_of(plan.steps.begin(), plan.steps.end(), launches)) {
    program_.emplace(context(), plan, package, cache_path, status);
  }
}

void BuiltPlan::CheckDeviceLimits() const {
  for (const Plan::Step& step : plan_.steps) {
    for (const Plan::Launch& launch : step.launches) context().CheckDeviceLimits(launch);
  }
  const DeviceInfo& device = context().device();
  for (const Plan::Block& block : plan_.blocks) {
    if (block.device == Device::kCpu || block.is_open) continue;
    if (block.size <= device.max_allocation_bytes) continue;
    Fail(ErrorKind::kDevice, "The model needs a buffer of ", block.size, " bytes, and ",
         Quote(device.name), " allows ", device.max_allocation_bytes,
         ". Compile the model with --on for this device, or for smaller inputs.");
  }
}

void BuiltPlan::UploadWeight(const Plan::Named& weight, ByteSpan data) {
  Owned<MemoryId>& buffer =
      device_->weights.try_emplace(weight.name, nullptr, nullptr).first->second;
  if (!buffer) {
    // A driver for the CPU can read the mapped file in place. A GPU's may not take such memory.
    const bool is_in_place =
        context().device().type == "cpu" && weight.derivations.empty() && IsAligned(data.data);
    const uint64_t source = is_in_place ? kMemUseHostPtr : kMemCopyHostPtr;
    buffer = context().CreateBuffer(kMemReadOnly | source, data.size, data.data);
  }
  weight_buffers_[plan_.tensors[weight.tensor].block] = buffer.get();
}

void BuiltPlan::SaveProgramCache(SessionStatus& status) const {
  if (program_) program_->Save(status);
}

}  // namespace cl

std::unique_ptr<DevicePlan> BuildDevicePlan(const Package& package, const Plan& plan,
                                            const OpenClOptions& options, const DevicePlan* other,
                                            SessionStatus& status) {
#ifdef TVMDEPLOY_STATIC
  // Always throws. The compiler cannot tell that `other` is then null, and would keep this layer.
  cl::OpenDriver(options);
#endif
  auto device = other != nullptr
                    ? static_cast<const cl::BuiltPlan*>(other)->device()
                    : std::make_shared<cl::SharedDevice>(cl::OpenDriverFor(package, options));
  // A cache file holds one plan's binary, so two plans would overwrite each other at every start.
  return std::make_unique<cl::BuiltPlan>(std::move(device), package, plan,
                                         other != nullptr ? "" : options.program_cache, status);
}

}  // namespace tvmdeploy
