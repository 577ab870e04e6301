#include <csignal>
#include <cstdio>
#include <new>

#include "base/file.h"
#include "generate.h"
#include "measure.h"
#include "opencl/kernel_limits.h"
#include "options.h"
#include "print.h"
#include "report.h"
#include "rpc_server.h"
#include "secrecy.h"
#include "tvmdeploy/error.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {
namespace {

// A test keeps this equal to the Python package's version.
constexpr char kVersion[] = "0.1.0";

constexpr char kStandardOutput[] = "-";

void CheckJsonWritable(const std::string& path) {
  if (!path.empty() && path != kStandardOutput) AtomicFile::CheckWritable(path);
}

void WriteText(const std::string& path, const std::string& text) {
  if (path == kStandardOutput) {
    std::fputs(text.c_str(), stdout);
    return;
  }
  AtomicFile file(path);
  file.Write(AsBytes(text));
  file.Commit();
}

void RunModel(const Options& options) {
  // Better to learn of a bad path now than after a long benchmark.
  if (!options.output.empty()) AtomicFile::CheckWritable(options.output);
  if (!options.dump_steps.empty()) AtomicFile::CheckWritable(options.dump_steps);
  CheckJsonWritable(options.json);

  const PackageOpener opener(options);
  const Report report = MeasureModel(options, [&](ThreadPool& pool) { return opener.Open(pool); });
  if (!options.json.empty()) WriteText(options.json, ReportJson(report));
  if (options.quiet || options.json == kStandardOutput) return;
  for (const std::string& note : report.status.notes)
    std::fprintf(stderr, "Note: %s\n", note.c_str());
  options.profile ? PrintProfile(options.model, report) : PrintSingleRun(report);
  if (options.kernel_times) PrintKernelTable(*report.kernels);
}

void WriteKernelLimits(const Options& options) {
  CheckJsonWritable(options.json);
  const PackageOpener opener(options);
  const Package package = opener.Open(*StartThreads(options));
  const auto limits =
      cl::ReadKernelLimits(package, SessionOptionsOf(options), OpenClOptionsOf(options));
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
    } else if (options.probe_sealing) {
      seal::TestCipher();
    } else if (!options.serve.empty()) {
      rpc::Serve(options);
    } else if (options.generate) {
      ServeGeneration(options);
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
