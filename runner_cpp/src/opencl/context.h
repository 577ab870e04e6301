#ifndef TVMDEPLOY_OPENCL_CONTEXT_H_
#define TVMDEPLOY_OPENCL_CONTEXT_H_

#include <string>
#include <vector>

#include "opencl/driver.h"
#include "package/plan.h"
#include "tvmdeploy/bytes.h"

namespace tvmdeploy::cl {

// Makes OpenCL objects on a driver's selected device. It knows nothing of packages or sessions, and
// must outlive what it makes. Failures are thrown as Error.
class Context {
 public:
  explicit Context(Driver driver);

  const Api& api() const { return driver_.api; }
  const DeviceInfo& device() const { return driver_.device(); }

  // The queue is in order.
  Owned<QueueId> CreateQueue(uint64_t properties) const;
  // `host` goes with kMemCopyHostPtr or kMemUseHostPtr. An empty buffer is allowed.
  Owned<MemoryId> CreateBuffer(uint64_t flags, size_t size, const void* host = nullptr) const;

  // Throws an Error if the device lacks one. A driver might build the program all the same.
  void CheckExtensions(const std::vector<std::string>& needed) const;
  // The error holds the build log.
  Owned<ProgramId> BuildSource(const std::string& source, const std::string& options) const;
  // Null if the driver refuses the binary. Drivers may crash on a damaged one, so check it first.
  Owned<ProgramId> BuildBinary(ByteSpan binary, const std::string& options) const;
  std::vector<uint8_t> ReadBinary(ProgramId program) const;

  // Throws FormatError if the program has no such function.
  Owned<KernelId> CreateKernel(ProgramId program, const std::string& function) const;
  uint32_t ArgumentCount(KernelId kernel) const;
  // The most work items in a group. It is below the device's if the kernel needs many registers.
  size_t WorkGroupLimit(KernelId kernel) const;

  // Each throws an Error that names the kernel. The first can be asked before a slow build.
  void CheckDeviceLimits(const Plan::Launch& launch) const;
  void CheckKernelLimits(const Plan::Launch& launch, KernelId kernel) const;

  // How long a finished command of a queue with kQueueProfilingEnable took on the device.
  double DurationMs(EventId event) const;

 private:
  [[noreturn]] void FailLimit(const Plan::Launch& launch, const std::string& need,
                              const std::string& limit) const;

  Driver driver_;
  Owned<ContextId> context_;
};

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_CONTEXT_H_
