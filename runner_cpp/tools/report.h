// What rtvm measured, and the JSON documents that it writes.
#ifndef TVMDEPLOY_TOOLS_REPORT_H_
#define TVMDEPLOY_TOOLS_REPORT_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tvmdeploy/session.h"

namespace tvmdeploy {

struct KernelTime {
  StepInfo step;
  double median_ms;  // This and the flops are summed over the calls of one run.
  int64_t calls;
};

struct Report {
  int threads = 0;
  SessionStatus status;
  LoadTimes load;
  double total_load_ms = 0;
  double first_run_ms = 0;
  double program_save_ms = 0;
  std::vector<double> samples_ms;
  double unload_ms = 0;
  int64_t peak_rss_bytes = 0;
  std::vector<std::pair<std::string, int64_t>> symbols;
  std::vector<std::pair<std::string, Shape>> output_shapes;
  std::optional<std::vector<KernelTime>> kernels;
};

// `values` must not be empty.
double Median(std::vector<double> values);

std::string KernelJson(const KernelTime& kernel);
std::string LoadJson(const LoadTimes& load, double total_ms);

// These end with a newline.
std::string ReportJson(const Report& report);
std::string ProbeJson();
std::string OpenClProbeJson(const OpenClOptions& options);
std::string KernelLimitsJson(const std::map<std::string, size_t>& limits);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_REPORT_H_
