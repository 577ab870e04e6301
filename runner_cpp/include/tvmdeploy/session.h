// Not yet a stable API: a C API for applications will be built on it.
#ifndef TVMDEPLOY_SESSION_H_
#define TVMDEPLOY_SESSION_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tvmdeploy/package.h"
#include "tvmdeploy/tensor.h"
#include "tvmdeploy/thread_pool.h"

namespace tvmdeploy {

enum class Device { kCpu, kOpenCl };

struct SessionOptions {
  Device device = Device::kCpu;
  // Checks the CRC-32 of mod.params, which means reading all of it.
  bool verify_weights = false;
};

struct LoadTimes {
  double module_ms = 0;       // Checking and loading mod.so.
  double graph_ms = 0;        // Reading mod.json, reserving memory and preparing the calls.
  double params_read_ms = 0;  // Indexing mod.params. Its pages are read in the first run.
  double params_set_ms = 0;   // Matching the weights to the plan.
};

// A step of the plan that does work: a kernel or a copy.
struct StepInfo {
  std::string name;
  std::string template_name;
  std::vector<std::string> sources;  // The model's nodes that it computes.
  int64_t flops = 0;
};

// A loaded model. One thread at a time may use a session; different sessions are independent.
// Failures are thrown as Error. An `index` is a position in inputs() or outputs().
class Session {
 public:
  // Called with a position in steps() when that step has finished.
  using StepHook = std::function<void(size_t step)>;

  // `pool` must outlive the session.
  Session(Package package, ThreadPool& pool, const SessionOptions& options = {});
  ~Session();

  const std::vector<TensorInfo>& inputs() const;
  // Where a size depends on data, the shape here is its bound.
  const std::vector<TensorInfo>& outputs() const;
  const std::vector<StepInfo>& steps() const;
  const LoadTimes& load_times() const;

  // Copies the input into the session's own memory, where it stays for later runs.
  void SetInput(size_t index, ByteSpan data);

  // Makes later runs use the caller's memory, which must be aligned to kAlignment, hold exactly the
  // tensor's bytes and stay valid until the next SetInput or Bind call for that tensor.
  void BindInput(size_t index, ByteSpan data);
  void BindOutput(size_t index, uint8_t* data, size_t size);

  // Allocates nothing and looks nothing up.
  void Run(const StepHook& after_step = nullptr);

  // The true shape of an output of the last run.
  Shape OutputShape(size_t index) const;
  // Copies that output, dense in its true shape, and returns the number of bytes.
  size_t CopyOutput(size_t index, uint8_t* destination, size_t capacity) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_SESSION_H_
