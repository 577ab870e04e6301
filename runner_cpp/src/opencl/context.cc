#include "opencl/context.h"

#include <algorithm>

namespace tvmdeploy::cl {
namespace {

// One line, from the first error on: warnings may fill pages before it.
std::string ShortenLog(std::string_view log) {
  constexpr size_t kMaxBytes = 1500;
  if (const size_t error = log.find("error"); error != std::string_view::npos) {
    log.remove_prefix(log.rfind('\n', error) + 1);  // npos + 1 is 0.
  }
  std::string line;
  for (char c : log.substr(0, kMaxBytes)) line += c == '\n' ? " | " : std::string(1, c);
  return Printable(line) + (log.size() > kMaxBytes ? "..." : "");
}

uint64_t GroupSize(const Plan::Launch& launch) {
  return uint64_t{launch.local[0]} * launch.local[1] * launch.local[2];
}

}  // namespace

Context::Context(Driver driver)
    : driver_(std::move(driver)), context_(nullptr, api().ReleaseContext) {
  const intptr_t properties[] = {kContextPlatform, reinterpret_cast<intptr_t>(device().platform_id),
                                 0};
  Status status = kSuccess;
  context_.reset(api().CreateContext(properties, 1, &device().id, nullptr, nullptr, &status));
  Check(status, "clCreateContext");
}

Owned<QueueId> Context::CreateQueue(uint64_t properties) const {
  Status status = kSuccess;
  QueueId queue = api().CreateCommandQueue(context_.get(), device().id, properties, &status);
  Check(status, "clCreateCommandQueue");
  return {queue, api().ReleaseCommandQueue};
}

Owned<MemoryId> Context::CreateBuffer(uint64_t flags, size_t size, const void* host) const {
  if (size == 0) return CreateBuffer(kMemReadWrite, kAlignment);  // OpenCL has no empty buffers.
  Status status = kSuccess;
  MemoryId buffer =
      api().CreateBuffer(context_.get(), flags, size, const_cast<void*>(host), &status);
  Check(status, "clCreateBuffer");
  return {buffer, api().ReleaseMemObject};
}

void Context::CheckExtensions(const std::vector<std::string>& needed) const {
  const std::vector<std::string>& offered = device().extensions;
  for (const std::string& name : needed) {
    if (std::find(offered.begin(), offered.end(), name) != offered.end()) continue;
    Fail(ErrorKind::kDevice, "The package needs the OpenCL extension ", Quote(name), ", which ",
         Quote(device().name), " lacks. Compile the model with --on for this device",
         name == "cl_khr_fp16" ? ", or with -supports_float16=0 in its opencl target." : ".");
  }
}

Owned<ProgramId> Context::BuildSource(const std::string& source, const std::string& options) const {
  const char* text = source.c_str();
  Status status = kSuccess;
  Owned<ProgramId> program(
      api().CreateProgramWithSource(context_.get(), 1, &text, nullptr, &status),
      api().ReleaseProgram);
  Check(status, "clCreateProgramWithSource");
  status = api().BuildProgram(program.get(), 1, &device().id, options.c_str(), nullptr, nullptr);
  if (status == kSuccess) return program;
  const std::string log = QueryText([&](auto... rest) {
    return api().GetProgramBuildInfo(program.get(), device().id, kProgramBuildLog, rest...);
  });
  Fail(ErrorKind::kDevice, "The OpenCL program does not build on ", Quote(device().name), " (",
       StatusName(status), "). Compile the model with --on for this device, or for the CPU. ",
       log.empty() ? "The driver gave no build log." : "Build log: ", ShortenLog(log));
}

Owned<ProgramId> Context::BuildBinary(ByteSpan binary, const std::string& options) const {
  Status status = kSuccess;
  Owned<ProgramId> program(
      api().CreateProgramWithBinary(context_.get(), 1, &device().id, &binary.size, &binary.data,
                                    nullptr, &status),
      api().ReleaseProgram);
  if (status != kSuccess || api().BuildProgram(program.get(), 1, &device().id, options.c_str(),
                                               nullptr, nullptr) != kSuccess) {
    program.reset();
  }
  return program;
}

std::vector<uint8_t> Context::ReadBinary(ProgramId program) const {
  // The context has one device, so each answer is an array of one.
  size_t size = 0;
  Check(api().GetProgramInfo(program, kProgramBinarySizes, sizeof(size), &size, nullptr),
        "clGetProgramInfo");
  if (size == 0) Fail(ErrorKind::kDevice, "The OpenCL driver gives out no program binaries.");
  std::vector<uint8_t> binary(size);
  uint8_t* destination = binary.data();
  Check(api().GetProgramInfo(program, kProgramBinaries, sizeof(destination), &destination, nullptr),
        "clGetProgramInfo");
  return binary;
}

Owned<KernelId> Context::CreateKernel(ProgramId program, const std::string& function) const {
  Status status = kSuccess;
  KernelId kernel = api().CreateKernel(program, function.c_str(), &status);
  if (status == kInvalidKernelName) Malformed("its OpenCL program lacks ", Quote(function));
  Check(status, "clCreateKernel", function);
  return {kernel, api().ReleaseKernel};
}

uint32_t Context::ArgumentCount(KernelId kernel) const {
  uint32_t count = 0;
  Check(api().GetKernelInfo(kernel, kKernelNumArgs, sizeof(count), &count, nullptr),
        "clGetKernelInfo");
  return count;
}

size_t Context::WorkGroupLimit(KernelId kernel) const {
  size_t limit = 0;
  Check(api().GetKernelWorkGroupInfo(kernel, device().id, kKernelWorkGroupSize, sizeof(limit),
                                     &limit, nullptr),
        "clGetKernelWorkGroupInfo");
  return limit;
}

void Context::FailLimit(const Plan::Launch& launch, const std::string& need,
                        const std::string& limit) const {
  Fail(ErrorKind::kDevice, "The kernel ", Quote(launch.function), " needs ", need, ", and ",
       Quote(device().name), " allows ", limit,
       ". Compile the model with --on, which fits the kernels to the device.");
}

void Context::CheckDeviceLimits(const Plan::Launch& launch) const {
  if (GroupSize(launch) > device().max_work_group_size) {
    FailLimit(launch, Concat("work-groups of ", GroupSize(launch)),
              Concat(device().max_work_group_size));
  }
  for (size_t axis = 0; axis < launch.local.size(); ++axis) {
    if (launch.local[axis] <= device().max_work_item_sizes[axis]) continue;
    FailLimit(launch, Concat("work-groups of ", launch.local[axis], " along axis ", axis),
              Concat(device().max_work_item_sizes[axis]));
  }
}

void Context::CheckKernelLimits(const Plan::Launch& launch, KernelId kernel) const {
  if (const size_t limit = WorkGroupLimit(kernel); GroupSize(launch) > limit) {
    FailLimit(launch, Concat("work-groups of ", GroupSize(launch)), Concat("it ", limit));
  }
  uint64_t bytes = 0;
  Check(api().GetKernelWorkGroupInfo(kernel, device().id, kKernelLocalMemSize, sizeof(bytes),
                                     &bytes, nullptr),
        "clGetKernelWorkGroupInfo", launch.function);
  if (bytes > device().local_memory_bytes) {
    FailLimit(launch, Concat(bytes, " bytes of local memory"), Concat(device().local_memory_bytes));
  }
}

double Context::DurationMs(EventId event) const {
  const auto nanoseconds = [&](uint32_t name) {
    uint64_t time = 0;
    Check(api().GetEventProfilingInfo(event, name, sizeof(time), &time, nullptr),
          "clGetEventProfilingInfo");
    return time;
  };
  const uint64_t start = nanoseconds(kProfilingCommandStart);
  return static_cast<double>(std::max(start, nanoseconds(kProfilingCommandEnd)) - start) / 1e6;
}

}  // namespace tvmdeploy::cl
