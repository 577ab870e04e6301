#ifndef TVMDEPLOY_RUNTIME_ACCELERATOR_H_
#define TVMDEPLOY_RUNTIME_ACCELERATOR_H_

#include <memory>
#include <vector>

#include "package/manifest.h"
#include "package/params.h"
#include "runtime/tensor_table.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// Runs the steps of a plan that are not on the CPU. It is all that a session knows of OpenCL.
//
// An input or head on the device also has host memory in the TensorTable. A run uploads from there
// and downloads to there, so the session reads and writes all of them alike.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  // `params` has been checked against the plan.
  virtual void UploadWeights(const Params& params) = 0;
  // Called after the session has filled an input, or has moved an input or head in the table.
  virtual void NoteHostMemory(size_t tensor, bool is_callers) = 0;

  virtual void BeginRun(bool is_timed) = 0;
  // Enqueues the step and returns true, or makes it safe to run on the CPU and returns false.
  virtual bool Offer(size_t step) = 0;
  // Waits for all that is enqueued.
  virtual void Finish() = 0;
  // Copies a tensor that is on the device, once all that is enqueued has run.
  virtual void Read(size_t tensor, uint8_t* destination) = 0;
  // Waits for the heads. After a timed run, it adds the device's time for each step to `step_ms`.
  virtual void EndRun(std::vector<double>* step_ms) = 0;
  // After a failure, waits until the device has let go of host memory.
  virtual void AbandonRun() noexcept = 0;

  virtual void SaveProgramCache() = 0;
};

// The arguments must outlive the result. Throws Error, or FormatError if mod.json is at fault.
std::unique_ptr<Accelerator> OpenAccelerator(const Package& package, const Manifest& manifest,
                                             const TensorTable& tensors,
                                             const OpenClOptions& options, SessionStatus& status);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_ACCELERATOR_H_
