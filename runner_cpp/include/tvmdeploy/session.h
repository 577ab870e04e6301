// Internal. Applications use tvm_runner.h.
#ifndef TVMDEPLOY_SESSION_H_
#define TVMDEPLOY_SESSION_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tvmdeploy/package.h"
#include "tvmdeploy/tensor.h"
#include "tvmdeploy/thread_pool.h"

namespace tvmdeploy {

enum class Device { kCpu, kOpenCl };

// As mod.json spells it.
inline const char* DeviceName(Device device) { return device == Device::kCpu ? "cpu" : "opencl"; }

struct OpenClOptions {
  std::string library;        // Empty searches the usual places.
  std::string device;         // A position or a part of a name. Empty prefers a GPU.
  std::string program_cache;  // A file's path. Empty keeps none.
};

class Session;

// Which variant of which method a session runs.
struct SessionOptions {
  // For kOpenCl, a CPU variant is the fallback if no OpenCL variant loads.
  Device device = Device::kCpu;
  std::string method = {};   // Empty is the package's first.
  std::string variant = {};  // Empty is the first that fits. A name overrides `device`.
  // For the open blocks and the workspaces, in bytes. 0 is half of the device's memory.
  size_t memory_limit = 0;
  // A session of the same program whose blocks of state this one shares. It must outlive this one.
  const Session* state_owner = nullptr;
  // Takes the place of Interrupt: runs throw while it is true, and do not clear it.
  const std::atomic<bool>* cancel = nullptr;
};

enum class ProgramCacheState { kOff, kMiss, kHit, kRebuilt };

// What a session runs, and what happened while it was loaded.
struct SessionStatus {
  std::string method;
  std::string variant;
  Device device = Device::kCpu;  // The variant's.
  std::string opencl_device;     // The device's name, for kOpenCl.
  std::string fallback_reason;   // Why the CPU runs instead of OpenCL. Empty if it does not.
  ProgramCacheState program_cache = ProgramCacheState::kOff;
  std::vector<std::string> notes;  // Warnings for the user.
};

struct LoadTimes {
  double module_ms = 0;       // Checking and loading mod.so.
  double graph_ms = 0;        // Reading mod.json, reserving memory and preparing the calls.
  double params_read_ms = 0;  // Checking and indexing mod.params.
  double params_set_ms = 0;   // Matching the weights to the plan, deriving and uploading them.
  double program_ms = 0;      // Opening OpenCL, and building the program or loading its binary.
};

class Program;
struct Plan;

// A step of the plan that does work: a kernel or a copy.
struct StepInfo {
  std::string name;
  std::string template_name;
  std::vector<std::string> sources;  // The model's nodes that it computes.
  int64_t flops = 0;                 // 0 if they depend on open sizes.
  Device device = Device::kCpu;      // A copy to or from OpenCL counts as on OpenCL.
};

// What a step took in one run, summed over its calls.
struct StepCost {
  double ms = 0;
  int64_t flops = 0;
  int64_t calls = 0;
};

// Runs one method of a Program (runtime/program.h). A session owns all that a run changes: the
// arena, the state, the bindings, the kernels' workspaces, and its OpenCL queue, kernel objects and
// buffers. One thread at a time may use it, and sessions of one program may run at the same time.
// Failures are thrown as Error. An `index` is a position in inputs() or outputs().
class Session {
 public:
  // Called with a position in steps() each time that step has finished.
  using StepHook = std::function<void(size_t step)>;

  // Takes the first variant that fits, or says why each does not. `pool` must outlive the session.
  Session(std::shared_ptr<const Program> program, ThreadPool& pool,
          const SessionOptions& options = {});
  ~Session();

  // Where an axis is open, the shape here has its bound.
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  const std::vector<StepInfo>& steps() const;
  const std::shared_ptr<const Program>& program() const;
  const Plan& plan() const;
  // The program's times plus the session's own.
  const LoadTimes& load_times() const;
  const SessionStatus& status() const;
  // 0 for a plan without symbols, which has no use for one.
  size_t memory_limit() const;

  // Copies the input into the session's own memory, where it stays for later runs. Without a
  // `shape`, an open input keeps its last one if the bytes match, or has its one open axis
  // inferred.
  void SetInput(size_t index, ByteSpan data, const Shape* shape = nullptr);

  // Makes later runs use the caller's memory, which must be aligned to kAlignment, hold exactly the
  // tensor's bytes and stay valid until the next SetInput or Bind call for that tensor. An open
  // output may have any `size`, and a run fails if it does not fit.
  void BindInput(size_t index, ByteSpan data, const Shape* shape = nullptr);
  void BindOutput(size_t index, uint8_t* data, size_t size);
  void UnbindInput(size_t index);
  void UnbindOutput(size_t index);

  // Returns when the outputs are ready. At sizes that the session has seen, it allocates nothing.
  void Run(const StepHook& after_step = nullptr);
  // Runs, and gives each step's cost. Times on OpenCL are by the device's own clock.
  void RunTimed(std::vector<StepCost>& costs);
  // Makes the run in progress throw before its next step. Any thread or signal handler may call it.
  void Interrupt() noexcept;
  // Sets the state of the generator behind the random operators.
  void Seed(uint64_t seed);
  // The symbols that the last run set.
  std::vector<std::pair<std::string, int64_t>> SymbolValues() const;

  // The types of what a step writes, scratch buffers included. Call it from that step's hook.
  std::vector<TensorType> StepOutputs(size_t step) const;
  // Copies one of them. Later steps reuse its memory, so call this from that step's hook.
  void CopyStepOutput(size_t step, size_t index, uint8_t* destination);

  // Writes the program cache if it was missing or stale. Call it after the first run, because some
  // drivers finish compiling only then. A failure becomes a note in status().
  void SaveProgramCache();

  // The first axis of an output whose extent is decided at run time.
  std::optional<size_t> VariableAxis(size_t index) const;
  // The true shape of an output of the last run.
  Shape OutputShape(size_t index) const;
  // That output where it lies. One that has a `length` is laid out in the shape of its bound.
  ByteSpan OutputBytes(size_t index) const;
  // Copies that output, dense in its true shape, and returns the number of bytes.
  size_t CopyOutput(size_t index, uint8_t* destination, size_t capacity) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_SESSION_H_
