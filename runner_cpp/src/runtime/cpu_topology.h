#ifndef TVMDEPLOY_RUNTIME_CPU_TOPOLOGY_H_
#define TVMDEPLOY_RUNTIME_CPU_TOPOLOGY_H_

#include <cstdint>
#include <string>
#include <vector>

namespace tvmdeploy {

// The CPUs in the calling thread's affinity mask.
std::vector<int> AllowedCpus();

// Keeps the calling thread on `cpus` other than `except`, if the system permits it.
void RestrictThreadTo(const std::vector<int>& cpus, int except = -1);

// Ranks CPUs by capacity or, failing that, top frequency. Without either, they count as equal.
class CpuTopology {
 public:
  // `cpus` must not be empty.
  explicit CpuTopology(const std::vector<int>& cpus,
                       const std::string& sysfs_folder = "/sys/devices/system/cpu");

  // One per CPU, leaving out a cluster of little cores.
  int DefaultThreads() const;

  // The fastest `threads` CPUs and any that are about as fast, in ascending order.
  std::vector<int> PreferredCpus(int threads) const;

 private:
  std::vector<int> cpus_;
  std::vector<int64_t> speeds_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_CPU_TOPOLOGY_H_
