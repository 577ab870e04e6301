#include "measure.h"

#include <algorithm>
#include <cstdio>
#include <map>

#include "base/stopwatch.h"
#include "base/text.h"
#include "benchmark.h"
#include "npz/npz.h"
#include "peak_memory.h"
#include "print.h"
#include "random_inputs.h"
#include "runtime/cpu_topology.h"
#include "runtime/program.h"

namespace tvmdeploy {
namespace {

std::vector<int> UsableCpus(const std::vector<int>& requested) {
  const std::vector<int> allowed = AllowedCpus();
  for (int cpu : requested) {
    if (std::binary_search(allowed.begin(), allowed.end(), cpu)) continue;
    Fail(ErrorKind::kDevice, "Core ", cpu,
         " is absent, offline or not allowed for this process. Give --cpus some of: ",
         Join(allowed, [](int each) { return Concat(each); }), ".");
  }
  return requested.empty() ? allowed : requested;
}

// Some of Qualcomm's kernels refuse a mask whose cores are all parked, and only load wakes those.
void WakeAndEnter(const std::vector<int>& cpus) {
  constexpr double kPatienceMs = 2000, kPollMs = 2;
  const Stopwatch waited;
  while (!RestrictThreadTo(cpus)) {
    if (waited.ElapsedMs() > kPatienceMs) {
      Fail(ErrorKind::kDevice, "The system keeps every core of --cpus parked (",
           Join(cpus, [](int each) { return Concat(each); }),
           "). Let the device cool, turn off its battery saver, or add another core.");
    }
    for (const Stopwatch busy; busy.ElapsedMs() < kPollMs;) {
    }
  }
}

// Runs on the inputs that the session already has.
void DumpSteps(Session& session, const Options& options) {
  const auto first = static_cast<size_t>(options.dump_from);
  const auto count = static_cast<size_t>(options.dump_count);
  // By step and output. A step that is repeated leaves what it wrote last.
  std::map<std::pair<size_t, size_t>, std::pair<TensorType, Buffer>> copies;
  if (options.seed) session.Seed(*options.seed);
  session.Run([&](size_t step) {
    if (step < first || (count != 0 && step >= first + count)) return;
    const std::vector<TensorType> types = session.StepOutputs(step);
    for (size_t i = 0; i < types.size(); ++i) {
      auto& copy = copies[{step, i}] = {types[i], Buffer(types[i].byte_count())};
      session.CopyStepOutput(step, i, copy.second.data());
    }
  });
  std::vector<NamedArray> arrays;
  for (const auto& [place, copy] : copies) {
    arrays.push_back({{Concat(place.first, ".", place.second), copy.first}, copy.second.bytes()});
  }
  WriteNpz(options.dump_steps, arrays);
}

void RunSession(Session& session, const Options& options, Report& report) {
  const Package& package = session.program()->package();
  const PeakMemory peak(package, {&session.plan()});
  if (const std::string& reason = session.status().fallback_reason; !reason.empty()) {
    std::fprintf(stderr, "Warning: Running on the CPU instead of OpenCL. %s\n", reason.c_str());
  }
  if (options.dump_meta && !options.quiet) PrintMeta(options.model, session);
  Benchmark benchmark(session, package.params, options,
                      options.input.empty()
                          ? RandomInputs(session.inputs(), options.dims, session.memory_limit())
                          : ReadNpzInputs(options.input, session.inputs(), session.memory_limit()));
  benchmark.Measure(report);
  if (!options.output.empty()) WriteNpz(options.output, benchmark.Outputs());
  report.peak_rss_bytes = peak.Bytes();
  report.status = session.status();
  report.symbols = session.SymbolValues();
  for (size_t i = 0; i < session.outputs().size(); ++i) {
    report.output_shapes.emplace_back(session.outputs()[i].name, session.OutputShape(i));
  }
  if (!options.dump_steps.empty()) DumpSteps(session, options);
}

}  // namespace

std::unique_ptr<ThreadPool> StartThreads(const Options& options) {
  const std::vector<int> usable = UsableCpus(options.cpus);
  if (!options.cpus.empty()) WakeAndEnter(usable);
  const CpuTopology topology(usable);
  const int listed = std::min(static_cast<int>(options.cpus.size()), ThreadPool::kMaxThreads);
  const int default_threads = listed != 0 ? listed : topology.DefaultThreads();
  const int threads = options.threads != 0 ? options.threads : default_threads;
  // This thread does its share of the work, so it needs a big core too. While the fastest are all
  // parked, the next ones join them.
  std::vector<int> cpus = topology.PreferredCpus(threads);
  for (int count = threads; !RestrictThreadTo(cpus) && cpus.size() < usable.size();) {
    cpus = topology.PreferredCpus(++count);
  }
  return std::make_unique<ThreadPool>(threads, cpus);
}

SessionOptions SessionOptionsOf(const Options& options) {
  return {options.device, options.method, options.variant, options.memory_limit};
}

OpenClOptions OpenClOptionsOf(const Options& options) {
  return {options.opencl_library, options.opencl_device, options.pre_compiled};
}

Report MeasureModel(const Options& options,
                    const std::function<Package(ThreadPool&)>& open_package) {
  Report report;
  Stopwatch stopwatch;
  std::unique_ptr<ThreadPool> pool = StartThreads(options);
  const ProgramOptions loading{options.verify_weights, OpenClOptionsOf(options)};
  auto session =
      std::make_unique<Session>(std::make_shared<Program>(open_package(*pool), *pool, loading),
                                *pool, SessionOptionsOf(options));
  report.total_load_ms = stopwatch.LapMs();
  report.load = session->load_times();
  report.threads = pool->threads();

  RunSession(*session, options, report);

  stopwatch.LapMs();
  session.reset();
  pool.reset();
  report.unload_ms = stopwatch.LapMs();
  return report;
}

}  // namespace tvmdeploy
