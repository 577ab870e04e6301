#include "peak_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/file.h"
#include "base/text.h"
#include "package/params.h"
#include "package/plan.h"

namespace tvmdeploy {
namespace {

// What Linux maps around a fault where the folios are small.
constexpr size_t kStripeBytes = 64 << 10;
// Linux allows a process 65,530 mappings.
constexpr size_t kMaxStripes = 32768, kMaxWeights = 8192;

enum class Use { kNone, kRows, kWhole };

int64_t StatusBytes(const std::string& status, std::string_view label) {
  const size_t at = status.find(label);
  if (at == std::string::npos) return 0;
  return std::strtoll(status.c_str() + at + label.size(), nullptr, 10) * 1024;
}

// For each block. Tables are read by index, or have more elements than their step could read.
std::vector<Use> UsesOf(const Plan& plan) {
  std::vector<Use> uses(plan.blocks.size(), Use::kNone);
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const Plan::Step& step = plan.steps[index];
    const StepInfo& info = plan.step_infos[index];
    int64_t work = info.flops;
    bool has_indices = false;
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const TensorType& type = plan.tensors[step.arguments[i]].type;
      if (i >= step.input_count) {
        work = std::max(work, static_cast<int64_t>(type.element_count()));
      } else if (info.template_name == "generic") {
        has_indices |= type.dtype.kind == DType::kInt && type.dtype.bytes >= 4;
      }
    }
    for (size_t i = 0; i < step.input_count; ++i) {
      const Plan::Tensor& tensor = plan.tensors[step.arguments[i]];
      const bool is_table =
          has_indices ||
          (!step.is_open && static_cast<int64_t>(tensor.type.element_count()) > work);
      uses[tensor.block] = std::max(uses[tensor.block], is_table ? Use::kRows : Use::kWhole);
    }
  }
  return uses;
}

// Applies to every page that the bytes touch. Pages whose flags differ lie in different mappings.
void Advise(ByteSpan bytes, int advice) {
  if (bytes.size == 0) return;
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(bytes.data);
  madvise(reinterpret_cast<void*>(start - start % page), bytes.size + start % page, advice);
}

void Stripe(ByteSpan table, size_t stripe) {
  Advise(table, MADV_DONTFORK);
  const size_t lead = reinterpret_cast<uintptr_t>(table.data) % stripe;
  for (size_t at = stripe - lead; at < table.size; at += 2 * stripe) {
    Advise({table.data + at, std::min(stripe, table.size - at)}, MADV_DONTDUMP);
  }
}

// The flags are chosen for having no other effect on a file that is only read.
void SplitWeights(ByteSpan file, const std::vector<const Plan*>& plans) {
  std::map<std::string_view, Use> uses;
  for (const Plan* plan : plans) {
    const std::vector<Use> by_block = UsesOf(*plan);
    for (const Plan::Named& weight : plan->weights) {
      uses[weight.name] = std::max(uses[weight.name], by_block[plan->tensors[weight.tensor].block]);
    }
  }
  const Params params = ReadParams(file);
  std::vector<ByteSpan> tables;
  size_t table_bytes = 0;
  for (const auto& [name, use] : uses) {
    const auto found = params.find(name);
    if (found == params.end() || use == Use::kNone) continue;
    const ByteSpan data = found->second.data;
    Advise(data, MADV_DODUMP);
    if (use == Use::kRows && data.size > kStripeBytes) {
      tables.push_back(data);
      table_bytes += data.size;
    }
  }
  size_t stripe = kStripeBytes;
  while (table_bytes / stripe > kMaxStripes) stripe *= 2;
  for (const ByteSpan table : tables) Stripe(table, stripe);
}

}  // namespace

PeakMemory::PeakMemory(const Package& package, const std::vector<const Plan*>& plans) {
  if (!package.is_mapped_file) return;
  const ByteSpan members[] = {package.manifest, package.library, package.params, package.programs};
  size_t weights = 0;
  for (const Plan* plan : plans) weights += plan->weights.size();
  if (weights <= kMaxWeights) {
    for (const ByteSpan member : members) Advise(member, MADV_DONTDUMP);
    SplitWeights(package.params, plans);
  }
  for (const ByteSpan member : members) {
    Advise(member, MADV_DONTNEED);
    mapped_ += static_cast<int64_t>(member.size);
  }
  load_peak_ = StatusBytes(ReadSystemFile("/proc/self/status"), "\nVmHWM:");
}

int64_t PeakMemory::Bytes() const {
  const std::string status = ReadSystemFile("/proc/self/status");
  const int64_t peak = StatusBytes(status, "\nVmHWM:");
  // The load's peak may hold any part of the package, which it only passed through.
  if (peak > load_peak_) return peak;
  return std::max(StatusBytes(status, "\nVmRSS:"), load_peak_ - mapped_);
}

}  // namespace tvmdeploy
