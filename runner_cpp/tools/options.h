#ifndef TVMDEPLOY_TOOLS_OPTIONS_H_
#define TVMDEPLOY_TOOLS_OPTIONS_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tvmdeploy/session.h"

namespace tvmdeploy {

// rtvm's command line. kHelpText describes each member.
struct Options {
  // A variant that is chosen by name may be on OpenCL, whatever --device says.
  bool may_use_opencl() const { return device == Device::kOpenCl || !variant.empty(); }

  std::string model;
  Device device = Device::kCpu;
  std::string method;
  std::string variant;
  std::string key_file;
  std::string input;
  std::string output;
  std::string json;
  std::string dump_steps;
  std::string pre_compiled;
  std::string opencl_library;
  std::string opencl_device;
  std::string serve;
  std::map<std::string, int64_t> dims;
  std::optional<uint64_t> seed;
  size_t memory_limit = 0;  // 0 leaves the choice to the runner.
  int session_timeout_s = 3600;
  int threads = 0;        // 0 leaves the choice to the runner.
  std::vector<int> cpus;  // Ascending. Empty leaves the choice to the runner.
  int dry_run = 10;
  int run_count = 50;
  int number = 1;
  int min_repeat_us = 0;
  int dump_from = 0;
  int dump_count = 0;  // 0 stands for all the rest.
  bool evict_weights = false;
  bool dump_meta = false;
  bool profile = false;
  bool zero_copy = false;
  bool no_copies = false;
  bool kernel_times = false;
  bool no_kernel_times = false;
  bool verify_weights = true;
  bool quiet = false;
  bool share = false;
  bool generate = false;
  bool kernel_limits = false;
  bool probe = false;
  bool probe_opencl = false;
  bool probe_sealing = false;
  bool help = false;
  bool version = false;
};

extern const char kHelpText[];

// `arguments` leaves out the program's name. Throws Error.
Options ParseOptions(const std::vector<std::string_view>& arguments);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_OPTIONS_H_
