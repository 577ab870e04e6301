#ifndef TVMDEPLOY_RUNTIME_ACCELERATOR_H_
#define TVMDEPLOY_RUNTIME_ACCELERATOR_H_

#include <memory>
#include <string>
#include <vector>

#include "package/plan.h"
#include "runtime/size_values.h"
#include "runtime/tensor_table.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// Runs one session's steps that are not on the CPU, with a queue, kernel objects and buffers of its
// own. One thread at a time may use it.
//
// An input or head on the device also has host memory in the TensorTable. A run uploads from there
// and downloads to there, so the session reads and writes all of them alike.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  // Called after the session has filled an input, or has moved an input or head in the table.
  virtual void NoteHostMemory(size_t tensor, bool is_callers) = 0;

  // Makes an open block's buffer hold `size` bytes and keeps what this run wrote to it. It may set
  // aside `spare` more. A smaller size than the last frees the rest.
  virtual void ResizeBlock(size_t block, size_t size, size_t spare) = 0;
  // Called before an open step is offered, if its sizes may have changed. `sizes` are the kernel's
  // further arguments. Throws as SizeValues::Get does.
  virtual void NoteSizes(size_t step, const int32_t* sizes, SizeValues& values) = 0;

  virtual void BeginRun(bool is_timed) = 0;
  // Enqueues the step and returns true, or makes it safe to run on the CPU and returns false.
  virtual bool Offer(size_t step) = 0;
  // Waits for all that is enqueued.
  virtual void Finish() = 0;
  // Copies a tensor that is on the device, once all that is enqueued has run.
  virtual void Read(size_t tensor, uint8_t* destination) = 0;
  // Waits for the heads. After a timed run, it adds the device's time for each step to `costs`.
  virtual void EndRun(std::vector<StepCost>* costs) = 0;
  // After a failure, waits until the device has let go of host memory.
  virtual void AbandonRun() noexcept = 0;
};

// What the sessions of a variant share on the device: the context, the built program and the
// weights. Any thread may call its const functions.
class DevicePlan {
 public:
  virtual ~DevicePlan() = default;

  // Called for each weight on the device, before any session uses the plan. The `data` of a stored
  // weight outlives the plan, and that of a derived one only this call.
  virtual void UploadWeight(const Plan::Named& weight, ByteSpan data) = 0;

  // This object and `tensors` must outlive the result. Throws Error, or FormatError if mod.json is
  // at fault.
  virtual std::unique_ptr<Accelerator> NewAccelerator(const TensorTable& tensors) const = 0;
  virtual const std::string& device_name() const = 0;
  // Only the first call writes. A failure becomes a note in `status`.
  virtual void SaveProgramCache(SessionStatus& status) const = 0;
};

// Opens the device and builds the plan's program. `other` is null, or a plan of the same package
// whose context and weights the result shares. `package` and `plan` must outlive the result. Throws
// Error.
std::unique_ptr<DevicePlan> BuildDevicePlan(const Package& package, const Plan& plan,
                                            const OpenClOptions& options, const DevicePlan* other,
                                            SessionStatus& status);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_ACCELERATOR_H_
