#ifndef TVMDEPLOY_OPENCL_DEVICE_PLAN_H_
#define TVMDEPLOY_OPENCL_DEVICE_PLAN_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "opencl/cached_program.h"
#include "opencl/context.h"
#include "runtime/accelerator.h"

namespace tvmdeploy::cl {

// What the OpenCL variants of one Program share.
struct SharedDevice {
  explicit SharedDevice(Driver driver) : context(std::move(driver)) {}

  const Context context;
  std::map<std::string, Owned<MemoryId>> weights;  // Grows only under the Program's lock.
};

// The DevicePlan for OpenCL. OpenCL lets threads share a context, a program and buffers that are
// only read. It does not let them share a kernel's arguments, so sessions make their own kernels.
class BuiltPlan final : public DevicePlan {
 public:
  BuiltPlan(std::shared_ptr<SharedDevice> device, const Package& package, const Plan& plan,
            const std::string& cache_path, SessionStatus& status);

  void UploadWeight(const Plan::Named& weight, ByteSpan data) override;
  std::unique_ptr<Accelerator> NewAccelerator(const TensorTable& tensors) const override;
  const std::string& device_name() const override { return context().device().name; }
  void SaveProgramCache(SessionStatus& status) const override;

  const std::shared_ptr<SharedDevice>& device() const { return device_; }
  const Context& context() const { return device_->context; }
  const Plan& plan() const { return plan_; }
  // Only for a plan that has a launch.
  ProgramId program() const { return program_->get(); }
  MemoryId weight_buffer(size_t block) const { return weight_buffers_[block]; }
  // Whether the queue must drain before the step. Only for a plan without symbols.
  bool must_wait(size_t step) const { return waits_[step]; }

 private:
  void CheckDeviceLimits() const;

  const std::shared_ptr<SharedDevice> device_;
  const Plan& plan_;
  const std::vector<bool> waits_;
  std::optional<CachedProgram> program_;  // None if the plan only copies.
  std::vector<MemoryId> weight_buffers_;  // By block.
};

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_DEVICE_PLAN_H_
