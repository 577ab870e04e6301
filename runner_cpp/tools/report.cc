#include "report.h"

#include <algorithm>

#include "json_text.h"
#include "opencl/driver.h"
#include "runtime/cpu_features.h"
#include "runtime/cpu_topology.h"

namespace tvmdeploy {
namespace {

constexpr int kSchema = 1;

std::string DeviceJson(Device device) { return JsonString(DeviceName(device)); }

std::string CacheStateJson(ProgramCacheState state) {
  constexpr const char* kNames[] = {"off", "miss", "hit", "rebuilt"};
  return JsonString(kNames[static_cast<int>(state)]);
}

std::string OpenClDeviceJson(const cl::DeviceInfo& device) {
  return JsonObject({
      {"platform", Concat(device.platform)},
      {"index", Concat(device.index)},
      {"name", JsonString(device.name)},
      {"vendor", JsonString(device.vendor)},
      {"type", JsonString(device.type)},
      {"driver_version", JsonString(device.driver_version)},
      {"max_work_group_size", Concat(device.max_work_group_size)},
      {"max_work_item_sizes", JsonList(device.max_work_item_sizes, Concat<size_t>)},
      {"local_memory_bytes", Concat(device.local_memory_bytes)},
      {"max_allocation_bytes", Concat(device.max_allocation_bytes)},
      {"compute_units", Concat(device.compute_units)},
      {"native_float_width", Concat(device.native_float_width)},
      {"extensions", JsonList(device.extensions, JsonString)},
      {"has_int64", device.has_int64 ? "true" : "false"},
  });
}

std::string OutputJson(const std::pair<std::string, Shape>& output) {
  return JsonObject({{"name", JsonString(output.first)}, {"shape", ShapeText(output.second)}});
}

}  // namespace

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string KernelJson(const KernelTime& kernel) {
  return JsonObject({
      {"name", JsonString(kernel.step.name)},
      {"template", JsonString(kernel.step.template_name)},
      {"device", DeviceJson(kernel.step.device)},
      {"sources", JsonList(kernel.step.sources, JsonString)},
      {"flops", Concat(kernel.step.flops)},
      {"median_ms", JsonMs(kernel.median_ms)},
      {"calls", Concat(kernel.calls)},
  });
}

std::string LoadJson(const LoadTimes& load, double total_ms) {
  return JsonObject({
      {"module", JsonMs(load.module_ms)},
      {"graph", JsonMs(load.graph_ms)},
      {"params_read", JsonMs(load.params_read_ms)},
      {"params_set", JsonMs(load.params_set_ms)},
      {"program_cache", JsonMs(load.program_ms)},
      {"total", JsonMs(total_ms)},
  });
}

std::string ReportJson(const Report& report) {
  std::vector<JsonMember> symbols;
  for (const auto& [name, value] : report.symbols) symbols.emplace_back(name, Concat(value));
  std::vector<JsonMember> members = {
      {"schema", Concat(kSchema)},
      {"device", DeviceJson(report.status.device)},
      {"method", JsonString(report.status.method)},
      {"variant", JsonString(report.status.variant)},
      {"threads", Concat(report.threads)},
      {"load_ms", LoadJson(report.load, report.total_load_ms)},
      {"first_run_ms", JsonMs(report.first_run_ms)},
      {"samples_ms", JsonList(report.samples_ms, JsonMs)},
      {"median_ms", JsonMs(Median(report.samples_ms))},
      {"unload_ms", JsonMs(report.unload_ms)},
      {"peak_rss_bytes", Concat(report.peak_rss_bytes)},
      {"program_cache", CacheStateJson(report.status.program_cache)},
      {"notes", JsonList(report.status.notes, JsonString)},
      {"symbols", JsonObject(symbols)},
      {"outputs", JsonList(report.output_shapes, OutputJson)},
  };
  if (report.status.device == Device::kOpenCl) {
    members.emplace_back("opencl_device", JsonString(report.status.opencl_device));
    members.emplace_back("program_cache_save_ms", JsonMs(report.program_save_ms));
  }
  if (const std::string& reason = report.status.fallback_reason; !reason.empty()) {
    members.emplace_back("fallback", JsonObject({{"from", DeviceJson(Device::kOpenCl)},
                                                 {"reason", JsonString(reason)}}));
  }
  if (report.kernels) members.emplace_back("kernels", JsonList(*report.kernels, KernelJson));
  return JsonObject(members) + "\n";
}

std::string ProbeJson() {
  std::vector<std::string_view> features;
  for (const CpuFeature& feature : DetectCpuFeatures()) {
    if (feature.supported) features.push_back(feature.name);
  }
  const std::vector<int> cpus = AllowedCpus();
  const std::string json = JsonObject({
      {"schema", Concat(kSchema)},
      {"arch", JsonString(CpuArch())},
      {"cpu_features", JsonList(features, JsonString)},
      {"cpus", JsonList(cpus, [](int cpu) { return Concat(cpu); })},
      {"default_threads", Concat(CpuTopology(cpus).DefaultThreads())},
  });
  return json + "\n";
}

std::string OpenClProbeJson(const OpenClOptions& options) {
  const cl::Driver driver = cl::OpenDriver(options);
  const std::string json = JsonObject({
      {"schema", Concat(kSchema)},
      {"library", JsonString(driver.library)},
      {"devices", JsonList(driver.devices, OpenClDeviceJson)},
      {"selected", Concat(driver.selected)},
  });
  return json + "\n";
}

std::string KernelLimitsJson(const std::map<std::string, size_t>& limits) {
  std::vector<JsonMember> members;
  for (const auto& [function, limit] : limits) members.emplace_back(function, Concat(limit));
  return JsonObject({{"schema", Concat(kSchema)}, {"kernel_limits", JsonObject(members)}}) + "\n";
}

}  // namespace tvmdeploy
