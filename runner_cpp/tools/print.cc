#include "print.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "base/text.h"

namespace tvmdeploy {
namespace {

void PrintTensors(const char* label, const std::vector<TensorInfo>& infos) {
  std::printf("    %s MetaInfo:\n", label);
  for (const TensorInfo& info : infos) {
    std::printf("        %s:%s\n", label, Printable(info.name).c_str());
    std::printf("            DType:%s\n", info.type.dtype.name().c_str());
    const std::string text = info.text();
    std::printf("            Shape:%s\n", text.substr(text.find('[')).c_str());
    for (const Dimension& axis : info.axes) {
      if (axis.name.empty()) continue;
      std::printf("            Dim:%s is %s\n", Printable(axis.name).c_str(),
                  axis.range_text().c_str());
    }
  }
}

}  // namespace

void PrintMeta(const std::string& model, const Session& session) {
  std::printf("Meta Information:%s\n", Printable(model).c_str());
  std::printf("    Number of Inputs:%zu\n", session.inputs().size());
  std::printf("    Number of Outputs:%zu\n", session.outputs().size());
  PrintTensors("Input", session.inputs());
  PrintTensors("Output", session.outputs());
}

void PrintProfile(const std::string& model, const Report& report) {
  const std::vector<double>& samples = report.samples_ms;
  for (double sample : samples) std::printf("Exec Time:%.6f\n", sample);
  const double sum = std::accumulate(samples.begin(), samples.end(), 0.0);
  std::printf("Performance Stats:%s\n", Printable(model).c_str());
  std::printf("    Module Load              :%.3f ms\n", report.load.module_ms);
  std::printf("    Graph Runtime Create     :%.3f ms\n", report.load.graph_ms);
  std::printf("    Params Read              :%.3f ms\n", report.load.params_read_ms);
  std::printf("    Params Set               :%.3f ms\n", report.load.params_set_ms);
  std::printf("    Pre Compiled Progs Load  :%.3f ms\n", report.load.program_ms);
  std::printf("Total Load Time     :%.3f ms\n", report.total_load_ms);
  std::printf("Average ExecTime :%.6f ms\n", sum / static_cast<double>(samples.size()));
  std::printf("Unload Time      :%.3f ms\n", report.unload_ms);
}

void PrintSingleRun(const Report& report) {
  const std::string place =
      report.status.device == Device::kOpenCl
          ? report.status.opencl_device
          : Concat(report.threads, report.threads == 1 ? " thread" : " threads");
  std::printf("Loaded in %.3f ms and ran once in %.3f ms on %s.\n", report.total_load_ms,
              report.first_run_ms, place.c_str());
}

void PrintKernelTable(std::vector<KernelTime> kernels) {
  std::sort(kernels.begin(), kernels.end(),
            [](const KernelTime& a, const KernelTime& b) { return a.median_ms > b.median_ms; });
  double total_ms = 0;
  int name_width = 6;
  int template_width = 8;
  for (const KernelTime& kernel : kernels) {
    total_ms += kernel.median_ms;
    name_width = std::max(name_width, static_cast<int>(kernel.step.name.size()));
    template_width = std::max(template_width, static_cast<int>(kernel.step.template_name.size()));
  }
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  std::printf("%10s %6s %8s  %-*s  %-*s  %s\n", "Median ms", "Share", "GFLOP/s", name_width,
              "Kernel", template_width, "Template", "Nodes");
  for (const auto& [step, median_ms, calls] : kernels) {
    if (calls == 0) continue;
    std::printf("%10.4f %5.1f%% %8.1f  %-*s  %-*s  %s\n", median_ms,
                100 * ratio(median_ms, total_ms),
                ratio(static_cast<double>(step.flops), median_ms * 1e6), name_width,
                Printable(step.name).c_str(), template_width, Printable(step.template_name).c_str(),
                Join(step.sources, Printable).c_str());
  }
  std::printf("%10.4f in all\n", total_ms);
}

}  // namespace tvmdeploy
