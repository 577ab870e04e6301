#include "runtime/cpu_quirks.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>

#include "base/file.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

// A core's model is the implementer and part number in its MIDR, and its variant is the N of rNpM.
constexpr uint32_t ModelOf(uint32_t midr) { return midr & 0xff00fff0; }
constexpr uint32_t VariantOf(uint32_t midr) { return midr >> 20 & 0xf; }

constexpr uint32_t kCortexA55 = 0x4100d050, kExynosM3 = 0x53000020;
constexpr uint32_t kNever = 16;

// The ARMv8.2 cores that shipped with such kernels.
constexpr struct Core {
  uint32_t model;
  uint32_t first_variant_with_dotprod;
} kCores[] = {
    {kCortexA55, 1},       //
    {0x4100d0a0, 2},       // Cortex-A75
    {0x4100d0b0, 0},       // Cortex-A76
    {0x4100d0d0, 0},       // Cortex-A77
    {0x4800d400, 0},       // HiSilicon's Cortex-A76
    {0x51008020, kNever},  // Kryo 3xx Gold
    {0x51008030, kNever},  // Kryo 3xx Silver
    {0x51008040, 0},       // Kryo 4xx Gold
    {0x51008050, 0},       // Kryo 4xx Silver
    {0x53000030, 0},       // Exynos M4
    {0x53000040, 0},       // Exynos M5
};

// 0 for an offline core, which does not show it.
uint32_t ReadMidr(const std::string& folder, int cpu) {
  const std::string text =
      ReadSystemFile(Concat(folder, "/cpu", cpu, "/regs/identification/midr_el1"));
  return StartsWith(text, "0x") ? static_cast<uint32_t>(std::strtoll(text.c_str(), nullptr, 16))
                                : 0;
}

// It pairs the first Cortex-A55 with ARMv8.0 cores, and takes those offline when idle.
bool IsExynos9810(const std::vector<uint32_t>& midrs, bool some_are_offline) {
  const auto is_m3 = [](uint32_t midr) { return ModelOf(midr) == kExynosM3; };
  const auto is_first_a55 = [](uint32_t midr) {
    return ModelOf(midr) == kCortexA55 && VariantOf(midr) == 0;
  };
  return std::any_of(midrs.begin(), midrs.end(), is_m3) ||
         (some_are_offline && std::all_of(midrs.begin(), midrs.end(), is_first_a55));
}

}  // namespace

std::vector<CpuFeature> CorrectAarch64Features(std::vector<CpuFeature> features,
                                               const std::string& sysfs_folder) {
  const auto has = [&](std::string_view name) {
    return std::any_of(features.begin(), features.end(), [&](const CpuFeature& feature) {
      return feature.name == name && feature.supported;
    });
  };
  // Without LSE, this is ARMv8.0 or an emulator of it.
  if (has("dotprod") || !has("lse")) return features;

  const std::vector<int> cpus = ReadCpuList(sysfs_folder + "/present");
  std::vector<uint32_t> midrs;
  for (int cpu : cpus) {
    if (const uint32_t midr = ReadMidr(sysfs_folder, cpu)) midrs.push_back(midr);
  }
  if (midrs.empty()) return features;
  if (IsExynos9810(midrs, midrs.size() < cpus.size())) {
    for (CpuFeature& feature : features) {
      if (feature.name != std::string_view("neon")) feature.supported = false;
    }
    return features;
  }

  bool has_dotprod = true;
  for (uint32_t midr : midrs) {
    const Core* core = std::find_if(std::begin(kCores), std::end(kCores),
                                    [&](const Core& each) { return each.model == ModelOf(midr); });
    if (core == std::end(kCores)) return features;
    has_dotprod = has_dotprod && VariantOf(midr) >= core->first_variant_with_dotprod;
  }
  for (CpuFeature& feature : features) {
    const std::string_view name = feature.name;
    if (name == "fullfp16" || name == "rdm") feature.supported = true;
    if (name == "dotprod") feature.supported = has_dotprod;
  }
  return features;
}

}  // namespace tvmdeploy
