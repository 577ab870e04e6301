#include <algorithm>
#include <csignal>
#include <cstdio>
#include <memory>
#include <new>

#include "base/file.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "benchmark.h"
#include "npz/npz.h"
#include "opencl/kernel_limits.h"
#include "options.h"
#include "print.h"
#include "random_inputs.h"
#include "report.h"
#include "runtime/cpu_topology.h"
#include "tvmdeploy/error.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {
namespace {

// A test keeps this equal to the Python package's version.
constexpr char kVersion[] = "0.1.0";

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

std::unique_ptr<ThreadPool> StartThreads(const Options& options) {
  const CpuTopology topology(UsableCpus(options.cpus));
  const int listed = std::min(static_cast<int>(options.cpus.size()), ThreadPool::kMaxThreads);
  const int default_threads = listed != 0 ? listed : topology.DefaultThreads();
  const int threads = options.threads != 0 ? options.threads : default_threads;
  const std::vector<int> cpus = topology.PreferredCpus(threads);
  RestrictThreadTo(cpus);  // This thread does its share of the work, so it needs a big core too.
  return std::make_unique<ThreadPool>(threads, cpus);
}

OpenClOptions OpenClOptionsOf(const Options& options) {
  return {options.opencl_library, options.opencl_device, options.pre_compiled};
}

void WriteText(const std::string& path, const std::string& text) {
  AtomicFile file(path);
  file.Write(AsBytes(text));
  file.Commit();
}

void RunSession(Session& session, const Options& options, Report& report) {
  if (const std::string& reason = session.status().fallback_reason; !reason.empty()) {
    std::fprintf(stderr, "Warning: Running on the CPU instead of OpenCL. %s\n", reason.c_str());
  }
  if (options.dump_meta && !options.quiet) PrintMeta(options.model, session);
  Benchmark benchmark(session, options,
                      options.input.empty() ? RandomInputs(session.inputs())
                                            : ReadNpzInputs(options.input, session.inputs()));
  benchmark.Measure(report);
  if (!options.output.empty()) WriteNpz(options.output, benchmark.Outputs());
  report.peak_rss_bytes = PeakRssBytes();
  report.status = session.status();
}

Report MeasureModel(const Options& options) {
  Report report;
  Stopwatch stopwatch;
  std::unique_ptr<ThreadPool> pool = StartThreads(options);
  auto session = std::make_unique<Session>(
      Package::Open(options.model), *pool,
      SessionOptions{options.device, options.verify_weights, OpenClOptionsOf(options)});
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

void RunModel(const Options& options) {
  // Better to learn of a bad path now than after a long benchmark.
  if (!options.output.empty()) AtomicFile::CheckWritable(options.output);
  if (!options.json.empty()) AtomicFile::CheckWritable(options.json);

  const Report report = MeasureModel(options);
  if (!options.json.empty()) WriteText(options.json, ReportJson(report));
  if (options.quiet) return;
  for (const std::string& note : report.status.notes)
    std::fprintf(stderr, "Note: %s\n", note.c_str());
  options.profile ? PrintProfile(options.model, report) : PrintSingleRun(report);
  if (options.kernel_times) PrintKernelTable(*report.kernels);
}

void WriteKernelLimits(const Options& options) {
  AtomicFile::CheckWritable(options.json);
  const auto limits = cl::ReadKernelLimits(Package::Open(options.model), OpenClOptionsOf(options));
  WriteText(options.json, KernelLimitsJson(limits));
}

int Main(const std::vector<std::string_view>& arguments) {
  // A file size limit should fail a write like a full disk, not kill us in the middle of it.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const Options options = ParseOptions(arguments);
    if (options.help) {
      std::fputs(kHelpText, stdout);
    } else if (options.version) {
      std::printf("rtvm %s\n", kVersion);
    } else if (options.probe) {
      std::fputs(ProbeJson().c_str(), stdout);
    } else if (options.probe_opencl) {
      std::fputs(OpenClProbeJson(OpenClOptionsOf(options)).c_str(), stdout);
    } else if (options.kernel_limits) {
      WriteKernelLimits(options);
    } else {
      RunModel(options);
    }
    return 0;
  } catch (const Error& error) {
    std::fprintf(stderr, "Error: %s\n", error.what());
    return static_cast<int>(error.kind());
  } catch (const std::bad_alloc&) {
    std::fputs("Error: The device ran out of memory. Free some, or use a smaller model.\n", stderr);
    return static_cast<int>(ErrorKind::kDevice);
  }
}

}  // namespace
}  // namespace tvmdeploy

int main(int argc, char** argv) { return tvmdeploy::Main({argv + 1, argv + argc}); }
