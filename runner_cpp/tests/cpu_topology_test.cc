#include "runtime/cpu_topology.h"

#include <sys/stat.h>

#include "base/file.h"
#include "base/text.h"
#include "harness.h"

namespace tvmdeploy {
namespace {

using Cpus = std::vector<int>;
const Cpus kEight = {0, 1, 2, 3, 4, 5, 6, 7};

// Gives CPU n the file `name` with values[n], and returns the folder that stands in for sysfs.
std::string WriteSysfs(const char* device, const char* name, const std::vector<int>& values) {
  const std::string root = FixturePath(device);
  for (size_t cpu = 0; cpu < values.size(); ++cpu) {
    const std::string folder = Concat(root, "/cpu", cpu);
    for (const std::string& path : {root, folder, folder + "/cpufreq"}) mkdir(path.c_str(), 0777);
    AtomicFile file(Concat(folder, "/", name));
    file.Write(AsBytes(Concat(values[cpu], "\n")));
    file.Commit();
  }
  return root;
}

TEST(ThreeClustersByCapacity) {
  const auto sysfs = WriteSysfs("phone", "cpu_capacity", {325, 325, 325, 325, 828, 828, 828, 1024});
  const CpuTopology topology(kEight, sysfs);
  CHECK(topology.DefaultThreads() == 4);
  CHECK(topology.PreferredCpus(1) == Cpus{7});
  CHECK(topology.PreferredCpus(2) == Cpus{4, 5, 6, 7});
  CHECK(topology.PreferredCpus(4) == Cpus{4, 5, 6, 7});
  CHECK(topology.PreferredCpus(5) == kEight);
  CHECK(topology.PreferredCpus(64) == kEight);

  const CpuTopology little_only({1, 2}, sysfs);
  CHECK(little_only.DefaultThreads() == 2);
  CHECK(little_only.PreferredCpus(1) == Cpus{1, 2});
}

TEST(FrequencyDecidesWhenCapacitiesAreEqual) {
  WriteSysfs("board", "cpu_capacity", {1024, 1024, 1024});
  const auto sysfs = WriteSysfs("board", "cpufreq/cpuinfo_max_freq", {2800000, 1700000, 1700000});
  CHECK(CpuTopology({0, 1, 2}, sysfs).DefaultThreads() == 1);
  CHECK(CpuTopology({0, 1, 2}, sysfs).PreferredCpus(1) == Cpus{0});
}

TEST(TurboDifferencesDoNotSplitADesktop) {
  const auto sysfs = WriteSysfs("desktop", "cpufreq/cpuinfo_max_freq", {5000000, 4800000, 4800000});
  CHECK(CpuTopology({0, 1, 2}, sysfs).DefaultThreads() == 3);
  CHECK(CpuTopology({0, 1, 2}, sysfs).PreferredCpus(1) == Cpus{0, 1, 2});
}

TEST(CpusAreEqualWhenSysfsIsMissingOrPartial) {
  for (const auto& sysfs : {FixturePath("absent"), WriteSysfs("partial", "cpu_capacity", {1, 9})}) {
    CHECK(CpuTopology(kEight, sysfs).DefaultThreads() == 8);
    CHECK(CpuTopology(kEight, sysfs).PreferredCpus(1) == kEight);
  }
}

}  // namespace
}  // namespace tvmdeploy
