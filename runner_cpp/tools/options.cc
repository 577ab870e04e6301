#include "options.h"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "runtime/cpu_list.h"

namespace tvmdeploy {

const char kHelpText[] = R"(Usage: rtvm --model=PACKAGE --device=DEVICE [flags]

Runs a package made by `tvmdeploy compile`. Write values as --flag=value or --flag value.

  --model=PATH         The package: a tar, or the folder it unpacks to
  --device=NAME        cpu (or llvm), opencl (or cl)
  --method=NAME        The entry point to run (default: the package's first)
  --variant=NAME       Run this build of it, whatever --device says (default: the first that fits)
  --key-file=FILE      The 64 hex digits that open a sealed package; - reads standard input
  --input=FILE         An npz with an array for each input (default: seeded random values)
  --output=FILE        Write the outputs to this npz
  --json=FILE          Write times and peak memory to this JSON file; - prints it
  --threads=N          1 to 64 (default: one per big core that this process may use)
  --cpus=LIST          Run only on these cores, such as 0,2-3, by default with a thread on each
  --dump-meta          Print the inputs and outputs, then run
  --verify-weights     Check the CRC-32 of mod.params (default)
  --no-verify-weights  Skip that check, so that damaged weights run
  --quiet              Print only errors and warnings

Open sizes and random operators:
  --dim=NAME=N         A dimension of the random inputs (default: its typical size). Repeatable
  --memory-limit=N     Bytes, or with K, M or G, for all that grows with the sizes (default: half
                       of the device's memory)
  --seed=N             Start every inference from this seed (default: one from the system)

Language and speech models (`tvmdeploy generate` starts it for you):
  --generate           Serve JSON requests from standard input, whose first line is the key with
                       --key-file=-. --device is cpu by default, and --profile times each kernel

OpenCL:
  --pre-compiled=FILE    The program cache, which is written when it is missing or stale
  --opencl-library=PATH  The library to open (default: search the usual places)
  --opencl-device=WHICH  A position in --probe-opencl's list, or a part of a name (default: a GPU)
  --kernel-limits        Run nothing, and write each kernel's largest work-group to --json

Timing:
  --profile            Time many inferences; without it, exactly one runs
  --dry-run=N          Warm-up inferences (default 10)
  --run-count=N        Samples (default 50)
  --number=N           Inferences averaged into each sample (default 1)
  --min-repeat-us=N    Add inferences to a sample until it has taken this many microseconds
  --evict-weights      Push the weights out of the CPU's caches before each timed inference
  --zero-copy          Bind two sets of buffers in turn instead of copying inputs and outputs
  --no-copies          Time the execution alone
  --kernel-times       Time each kernel in a separate pass, and print a table
  --no-kernel-times    Skip that pass, which --profile with --json otherwise makes

Finding a wrong kernel (`tvmdeploy verify` does it for you):
  --dump-steps=FILE    Run once more, and write what each step wrote to this npz
  --dump-from=N        The first step to write (default 0)
  --dump-count=N       How many steps to write (default: all the rest)

RPC server (`tvmdeploy serve` and `tvmdeploy tune` start it for you):
  --serve=ADDRESS      Listen on a loopback PORT (0 picks one), an abstract socket @NAME, or
                       IPV4:PORT. Prints each client's key, and ends when its input does
  --share              Admit this machine's other users too, if they have the key
  --session-timeout=N  Seconds for a client that names no timeout of its own (default 3600)

Without a model:
  --probe              Print this device's CPUs and their features as JSON
  --probe-opencl       Print its OpenCL devices and their limits as JSON
  --probe-sealing      Print nothing, and fail unless the cipher passes its self-test
  --version            Print the version
  --help               Print this text

Exit codes: 0 done, 2 usage, 3 device trouble, 4 bad input.
)";

namespace {

constexpr int kMaxCount = 10'000'000;

constexpr struct {
  std::string_view name;
  bool Options::* value;
  bool state = true;
} kSwitches[] = {
    {"--dump-meta", &Options::dump_meta},
    {"--profile", &Options::profile},
    {"--zero-copy", &Options::zero_copy},
    {"--evict-weights", &Options::evict_weights},
    {"--no-copies", &Options::no_copies},
    {"--kernel-times", &Options::kernel_times},
    {"--no-kernel-times", &Options::no_kernel_times},
    {"--verify-weights", &Options::verify_weights},
    {"--no-verify-weights", &Options::verify_weights, false},
    {"--quiet", &Options::quiet},
    {"--generate", &Options::generate},
    {"--share", &Options::share},
    {"--kernel-limits", &Options::kernel_limits},
    {"--probe", &Options::probe},
    {"--probe-opencl", &Options::probe_opencl},
    {"--probe-sealing", &Options::probe_sealing},
    {"--version", &Options::version},
    {"--help", &Options::help},
    {"-h", &Options::help},
};

constexpr struct {
  std::string_view name;
  std::string Options::* value;
} kTexts[] = {
    {"--model", &Options::model},
    {"--method", &Options::method},
    {"--variant", &Options::variant},
    {"--key-file", &Options::key_file},
    {"--input", &Options::input},
    {"--output", &Options::output},
    {"--json", &Options::json},
    {"--dump-steps", &Options::dump_steps},
    {"--pre-compiled", &Options::pre_compiled},
    {"--serve", &Options::serve},
    {"--opencl-library", &Options::opencl_library},
    {"--opencl-device", &Options::opencl_device},
};

constexpr struct {
  std::string_view name;
  int Options::* value;
  int minimum;
  int maximum;
} kCounts[] = {
    {"--threads", &Options::threads, 1, ThreadPool::kMaxThreads},
    {"--dry-run", &Options::dry_run, 0, kMaxCount},
    {"--run-count", &Options::run_count, 1, kMaxCount},
    {"--min-repeat-us", &Options::min_repeat_us, 0, 1'000'000'000},
    {"--session-timeout", &Options::session_timeout_s, 1, kMaxCount},
    {"--dump-from", &Options::dump_from, 0, kMaxCount},
    {"--dump-count", &Options::dump_count, 1, kMaxCount},
    {"--number", &Options::number, 1, kMaxCount},
};

template <class... Pieces>
[[noreturn]] void Misuse(const Pieces&... pieces) {
  Fail(ErrorKind::kUsage, pieces..., ". See `rtvm --help`.");
}

template <class Flag, size_t kSize>
const Flag* FindFlag(const Flag (&flags)[kSize], std::string_view name) {
  for (const Flag& flag : flags) {
    if (flag.name == name) return &flag;
  }
  return nullptr;
}

Device ParseDevice(std::string_view name) {
  if (name == "cpu" || name == "llvm") return Device::kCpu;
  if (name == "opencl" || name == "cl") return Device::kOpenCl;
  Misuse("--device takes cpu, llvm, opencl or cl, not ", Quote(name));
}

std::vector<int> ParseCpus(std::string_view list) {
  std::vector<int> cpus = ParseCpuList(list);
  if (cpus.empty()) {
    Misuse("--cpus takes core numbers and ranges, such as 0,2-3, not ", Quote(list));
  }
  return cpus;
}

void ParseDim(std::string_view text, Options& options) {
  const size_t equals = text.rfind('=');
  const int64_t value = ParseInteger(text.substr(equals + 1)).value_or(-1);
  if (equals == 0 || equals == text.npos || value < 0) {
    Misuse("--dim takes a name and a size, such as batch=4, not ", Quote(text));
  }
  options.dims[std::string(text.substr(0, equals))] = value;
}

uint64_t ParseSeed(std::string_view text) {
  uint64_t seed = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, seed);
  if (result.ec != std::errc() || result.ptr != end) {
    Misuse("--seed takes a whole number from 0 to ", UINT64_MAX, ", not ", Quote(text));
  }
  return seed;
}

size_t ParseMemoryLimit(std::string_view text) {
  const size_t unit = std::string_view("KMG").find(text.back());
  const size_t shift = unit == text.npos ? 0 : 10 * (unit + 1);
  const int64_t count = ParseInteger(text.substr(0, text.size() - (shift != 0))).value_or(0);
  if (count < 1) {
    Misuse("--memory-limit takes a number of bytes, such as 500M or 2G, not ", Quote(text));
  }
  return static_cast<size_t>(std::min<uint64_t>(count, kMaxTensorBytes >> shift) << shift);
}

void CheckSealedRun(const Options& options) {
  if (!options.serve.empty()) Misuse("The RPC server runs no sealed packages; drop --key-file");
  if (!options.dump_steps.empty()) Misuse("--dump-steps is off for a sealed package");
}

// The same for all names of a file. Empty for none, and for a device such as /dev/null.
std::string FileIdentity(const std::string& path) {
  if (path.empty()) return "";
  struct stat status;
  if (stat(path.c_str(), &status) == 0) {
    return S_ISCHR(status.st_mode) ? "" : Concat(status.st_dev, ":", status.st_ino);
  }
  const size_t name = path.rfind('/') + 1;
  if (stat((path.substr(0, name) + ".").c_str(), &status) != 0) return "";
  return Concat(status.st_dev, ":", status.st_ino, "/", path.substr(name));
}

// No output may replace an input or another output.
void CheckOverwriting(const Options& options) {
  std::vector<std::pair<std::string, std::string>> taken = {
      {FileIdentity(options.model), "the package"},
      {FileIdentity(options.input), "the input file"},
      {FileIdentity(options.key_file == "-" ? "/proc/self/fd/0" : options.key_file),
       "the key file"},
      {FileIdentity(options.opencl_library), "the OpenCL library"},
  };
  for (const char* member : {"/mod.so", "/mod.json", "/mod.params", "/mod.programs"}) {
    taken.emplace_back(FileIdentity(options.model + member), "a part of the package");
  }
  const std::pair<const char*, std::string> outputs[] = {
      {"--output", options.output},
      {"--json", options.json == "-" ? "" : options.json},
      {"--pre-compiled", options.pre_compiled},
      {"--dump-steps", options.dump_steps},
  };
  for (const auto& [flag, path] : outputs) {
    const std::string identity = FileIdentity(path);
    if (identity.empty()) continue;
    for (const auto& [other, title] : taken) {
      if (other == identity)
        Misuse(flag, " would overwrite ", title, ". Give it a file of its own");
    }
    taken.emplace_back(identity, Concat("the file of ", flag));
  }
}

void CheckGeneration(const Options& options) {
  const std::pair<const char*, bool> flags[] = {
      {"--method", !options.method.empty()},      {"--input", !options.input.empty()},
      {"--output", !options.output.empty()},      {"--json", !options.json.empty()},
      {"--dim", !options.dims.empty()},           {"--dump-steps", !options.dump_steps.empty()},
      {"--dump-meta", options.dump_meta},         {"--serve", !options.serve.empty()},
      {"--kernel-limits", options.kernel_limits},
  };
  for (const auto& [flag, is_given] : flags) {
    if (is_given) Misuse("--generate and ", flag, " exclude each other");
  }
}

void CheckCombination(const Options& options, bool has_device) {
  if (options.help || options.version || options.probe || options.probe_opencl) return;
  if (options.probe_sealing) return;
  if (!options.key_file.empty()) CheckSealedRun(options);
  if (options.generate) CheckGeneration(options);
  if (!options.serve.empty()) {
    if (!options.model.empty()) Misuse("--serve and --model exclude each other");
    return;
  }
  if (options.model.empty()) Misuse("--model is required");
  if (!has_device && options.variant.empty() && !options.generate) {
    Misuse("--device is required, as in --device=cpu");
  }
  if (options.kernel_times && options.no_kernel_times) {
    Misuse("--kernel-times and --no-kernel-times exclude each other");
  }
  if (!options.dims.empty() && !options.input.empty()) {
    Misuse("--dim and --input exclude each other, since the file's arrays have their sizes");
  }
  CheckOverwriting(options);
  if (options.kernel_limits && (!options.may_use_opencl() || options.json.empty())) {
    Misuse("--kernel-limits needs --device=cl and --json");
  }
}

}  // namespace

Options ParseOptions(const std::vector<std::string_view>& arguments) {
  Options options;
  bool has_device = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    const std::string_view name = argument.substr(0, argument.find('='));
    const bool has_inline_value = name.size() < argument.size();
    const auto take_value = [&] {
      std::string_view value;
      if (has_inline_value) {
        value = argument.substr(name.size() + 1);
      } else if (i + 1 < arguments.size() && !StartsWith(arguments[i + 1], "--")) {
        value = arguments[++i];
      }
      if (value.empty()) Misuse(name, " needs a value");
      return value;
    };

    if (const auto* flag = FindFlag(kSwitches, name)) {
      if (has_inline_value) Misuse(name, " takes no value");
      options.*flag->value = flag->state;
    } else if (const auto* text_flag = FindFlag(kTexts, name)) {
      options.*text_flag->value = take_value();
    } else if (const auto* count = FindFlag(kCounts, name)) {
      const std::string_view text = take_value();
      const int64_t value = ParseInteger(text).value_or(-1);
      if (value < count->minimum || value > count->maximum) {
        Misuse(name, " takes a whole number from ", count->minimum, " to ", count->maximum,
               ", not ", Quote(text));
      }
      options.*count->value = static_cast<int>(value);
    } else if (name == "--dim") {
      ParseDim(take_value(), options);
    } else if (name == "--seed") {
      options.seed = ParseSeed(take_value());
    } else if (name == "--memory-limit") {
      options.memory_limit = ParseMemoryLimit(take_value());
    } else if (name == "--cpus") {
      options.cpus = ParseCpus(take_value());
    } else if (name == "--device") {
      options.device = ParseDevice(take_value());
      has_device = true;
    } else {
      Misuse(StartsWith(name, "-") ? "Unknown flag " : "Unexpected argument ", Quote(name));
    }
  }
  CheckCombination(options, has_device);
  // The kernels' names are part of the graph, so they go into a file only on request.
  if (!options.key_file.empty() && !options.kernel_times) options.no_kernel_times = true;
  return options;
}

}  // namespace tvmdeploy
