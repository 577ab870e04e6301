#ifndef TVMDEPLOY_TOOLS_BENCHMARK_H_
#define TVMDEPLOY_TOOLS_BENCHMARK_H_

#include <vector>

#include "base/memory.h"
#include "npz/npz.h"
#include "options.h"
#include "report.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// The next read of these bytes comes from memory.
void EvictFromCaches(ByteSpan bytes);

// Runs and times a session as the options ask, playing the application that owns the inputs and
// outputs. What it refers to must outlive it, and the session must not run after it.
class Benchmark {
 public:
  Benchmark(Session& session, ByteSpan weights, const Options& options, std::vector<Array> inputs);

  // Fills in the report's first run, samples and kernels.
  void Measure(Report& report);

  // The outputs of the last inference. They point into this object.
  std::vector<NamedArray> Outputs();

 private:
  struct BufferSet {
    std::vector<Array> inputs;
    std::vector<Buffer> outputs;
  };

  void Feed();
  void Infer();
  void Reseed();
  // Copies an output to the current set, whose buffer grows if it must.
  ByteSpan Fetch(size_t output);
  double TimeInferencesMs(int count);
  double TimeSampleMs();
  std::vector<KernelTime> TimeKernels();

  Session& session_;
  const ByteSpan weights_;
  const Options& options_;
  std::vector<BufferSet> sets_;  // Two when they alternate, otherwise one.
  size_t current_set_ = 0;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_BENCHMARK_H_
