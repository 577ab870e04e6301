#include "benchmark.h"

#include <algorithm>
#include <cstring>

#include "base/stopwatch.h"

namespace tvmdeploy {
namespace {

// Enough for a steady median without doubling the time of a long benchmark.
constexpr int kMaxKernelPasses = 20;

// An open output has no size before a run.
std::vector<Buffer> BuffersFor(const std::vector<TensorInfo>& infos) {
  std::vector<Buffer> buffers;
  for (const TensorInfo& info : infos)
    buffers.emplace_back(info.is_open() ? 0 : info.type.byte_count());
  return buffers;
}

}  // namespace

void EvictFromCaches([[maybe_unused]] ByteSpan bytes) {
  constexpr size_t kLineBytes = 64;
#if defined(__x86_64__)
  for (size_t at = 0; at < bytes.size; at += kLineBytes) {
    // The prefix makes it CLFLUSHOPT, which is many times faster. Older CPUs ignore the prefix.
    asm volatile(".byte 0x66; clflush %0" : : "m"(bytes.data[at]));
  }
  asm volatile("mfence" ::: "memory");
#elif defined(__aarch64__)
  for (size_t at = 0; at < bytes.size; at += kLineBytes) {
    asm volatile("dc civac, %0" : : "r"(bytes.data + at));
  }
  asm volatile("dsb ish" ::: "memory");
#else
  // ARMv7 lets only the kernel flush lines, so displace them. Its caches are small.
  static const Buffer other(size_t{4} << 20);
  volatile uint8_t* lines = other.data();
  for (size_t at = 0; at < other.size(); at += kLineBytes) lines[at] = 1;
#endif
}

Benchmark::Benchmark(Session& session, ByteSpan weights, const Options& options,
                     std::vector<Array> inputs)
    : session_(session), weights_(weights), options_(options) {
  sets_.push_back({std::move(inputs), BuffersFor(session.outputs())});
  if (options.zero_copy && options.profile && !options.no_copies) {
    sets_.push_back({{}, BuffersFor(session.outputs())});
    for (const Array& input : sets_[0].inputs) {
      sets_[1].inputs.push_back({input.shape, Buffer(input.data.size())});
      std::memcpy(sets_[1].inputs.back().data.data(), input.data.data(), input.data.size());
    }
  }
  if (options.no_copies) Feed();
}

void Benchmark::Feed() {
  current_set_ = (current_set_ + 1) % sets_.size();
  const BufferSet& set = sets_[current_set_];
  for (size_t i = 0; i < set.inputs.size(); ++i) {
    const Array& input = set.inputs[i];
    options_.zero_copy ? session_.BindInput(i, input.data.bytes(), &input.shape)
                       : session_.SetInput(i, input.data.bytes(), &input.shape);
  }
  for (size_t i = 0; options_.zero_copy && i < set.outputs.size(); ++i) {
    // An open output is read where it lies, since its size may change from run to run.
    if (session_.outputs()[i].is_open()) continue;
    session_.BindOutput(i, set.outputs[i].data(), set.outputs[i].size());
  }
}

void Benchmark::Reseed() {
  if (options_.seed) session_.Seed(*options_.seed);
}

ByteSpan Benchmark::Fetch(size_t output) {
  Buffer& buffer = sets_[current_set_].outputs[output];
  const size_t size = session_.OutputBytes(output).size;
  if (size > buffer.size()) buffer = Buffer(size);
  return {buffer.data(), session_.CopyOutput(output, buffer.data(), buffer.size())};
}

void Benchmark::Infer() {
  if (!options_.no_copies) Feed();
  Reseed();
  session_.Run();
  if (options_.no_copies || options_.zero_copy) return;
  for (size_t i = 0; i < session_.outputs().size(); ++i) Fetch(i);
}

double Benchmark::TimeInferencesMs(int count) {
  const Stopwatch stopwatch;
  for (int i = 0; i < count; ++i) Infer();
  return stopwatch.ElapsedMs() / count;
}

double Benchmark::TimeSampleMs() {
  // OpenCL keeps its own copy of the weights, out of our reach.
  const bool evicts = options_.evict_weights && session_.status().device == Device::kCpu;
  const int batch = evicts ? 1 : options_.number;
  const Stopwatch elapsed;
  double total_ms = 0;
  int64_t count = 0;
  for (; count < options_.number || elapsed.ElapsedMs() * 1000 < options_.min_repeat_us;
       count += batch) {
    if (evicts) EvictFromCaches(weights_);
    total_ms += TimeInferencesMs(batch) * batch;
  }
  return total_ms / static_cast<double>(count);
}

void Benchmark::Measure(Report& report) {
  report.first_run_ms = TimeInferencesMs(1);
  const Stopwatch saving;
  session_.SaveProgramCache();
  report.program_save_ms = saving.ElapsedMs();
  if (options_.profile) {
    // The first run was one of the warm-ups.
    for (int i = 1; i < options_.dry_run; ++i) Infer();
    report.samples_ms.resize(options_.run_count);
    for (double& sample : report.samples_ms) sample = TimeSampleMs();
  } else {
    report.samples_ms = {report.first_run_ms};
  }
  const bool is_implied = options_.profile && !options_.json.empty() && !options_.no_kernel_times;
  if (options_.kernel_times || is_implied) report.kernels = TimeKernels();
}

// Whole inferences, so that each kernel meets the caches as it does in a real run.
std::vector<KernelTime> Benchmark::TimeKernels() {
  const std::vector<StepInfo>& steps = session_.steps();
  const int passes = std::min(options_.run_count, kMaxKernelPasses);
  std::vector<std::vector<double>> times(steps.size(), std::vector<double>(passes));
  std::vector<StepCost> costs;
  for (int pass = 0; pass < passes; ++pass) {
    Reseed();
    session_.RunTimed(costs);
    for (size_t step = 0; step < steps.size(); ++step) times[step][pass] = costs[step].ms;
  }
  std::vector<KernelTime> kernels;
  for (size_t step = 0; step < steps.size(); ++step) {
    kernels.push_back({steps[step], Median(times[step]), costs[step].calls});
    kernels.back().step.flops = costs[step].flops;
  }
  return kernels;
}

std::vector<NamedArray> Benchmark::Outputs() {
  std::vector<NamedArray> arrays;
  for (size_t i = 0; i < session_.outputs().size(); ++i) {
    TensorInfo info = session_.outputs()[i];
    info.type.shape = session_.OutputShape(i);
    // With --zero-copy this only closes the gaps in an output that is shorter than its bound.
    arrays.push_back({std::move(info), Fetch(i)});
  }
  return arrays;
}

}  // namespace tvmdeploy
