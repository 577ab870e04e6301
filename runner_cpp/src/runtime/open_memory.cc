#include "runtime/open_memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/file.h"
#include "base/text.h"

namespace tvmdeploy {

using Role = Plan::Block::Role;

size_t DefaultMemoryLimit() {
  constexpr std::string_view kTotal = "MemTotal:";
  const std::string info = ReadSystemFile("/proc/meminfo");
  int64_t bytes = int64_t{2} << 30;  // For a sandbox that hides the file.
  if (StartsWith(info, kTotal)) bytes = std::strtoll(&info[kTotal.size()], nullptr, 10) * 1024;
  const std::string line = ReadSystemFile("/sys/fs/cgroup/memory.max");
  const auto allowed = ParseInteger(std::string_view(line).substr(0, line.find('\n')));
  if (allowed) bytes = std::min(bytes, *allowed);
  return static_cast<size_t>(std::min<uint64_t>(bytes / 2, kMaxTensorBytes));
}

OpenMemory::OpenMemory(const Plan& plan, TensorTable& tensors, KernelContext& context,
                       Accelerator* accelerator, size_t limit)
    : plan_(plan),
      tensors_(tensors),
      context_(context),
      accelerator_(accelerator),
      limit_(std::min(limit, kMaxTensorBytes)),
      blocks_(plan.blocks.size()) {
  uint64_t reserved = 0;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const Plan::Block& planned = plan.blocks[index];
    if (planned.is_open) {
      reserved += planned.size;
    } else {
      blocks_[index].room = planned.size;
    }
  }
  // A bound would put the guard pages far from the sizes in use.
  if (reserved > limit_ || (kHasGuardPages && allocator_ == nullptr)) return;
  try {
    Reserve();
  } catch (const Error&) {
    Release();  // The sizes in use may fit where their bounds do not.
  }
}

void OpenMemory::Reserve() {
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const Plan::Block& planned = plan_.blocks[index];
    if (!planned.is_open || planned.size == 0) continue;
    Grow(index, planned.size, false, 0);
    if (planned.device == Device::kCpu || planned.role != Role::kIntermediate) {
      blocks_[index].own.Reserve(planned.size, allocator_);
    }
  }
}

size_t OpenMemory::RequireRoom(uint64_t bytes, size_t held) const {
  const size_t left = limit_ - (used_ - held);
  if (bytes > left) throw OverLimit{bytes};
  return left - static_cast<size_t>(bytes);
}

void OpenMemory::Grow(size_t index, uint64_t wanted, bool on_host, size_t live) {
  Block& block = blocks_[index];
  const bool on_device = plan_.blocks[index].device != Device::kCpu;
  const size_t spare = RequireRoom(std::max<uint64_t>(wanted, block.charged), block.charged);
  const auto bytes = static_cast<size_t>(wanted);
  if (on_device && bytes > block.device_bytes) {
    accelerator_->ResizeBlock(index, bytes, spare);
    block.device_bytes = bytes;
  }
  if (on_host && bytes > block.own.size()) {
    if (accelerator_ != nullptr) accelerator_->Finish();  // A queued copy may use the old address.
    block.own.Grow(bytes, live, spare, allocator_);
  }
  if (bytes > block.charged) used_ += bytes - std::exchange(block.charged, bytes);
}

void OpenMemory::Settle(size_t index, bool is_in_callers, size_t room) {
  Block& block = blocks_[index];
  has_shrunk_ |= room < block.room;
  block.room = room;
  block.is_in_callers = is_in_callers;
  tensors_.Move(index, is_in_callers ? block.callers : block.own.data());
}

bool OpenMemory::Hold(size_t index, uint64_t bytes, bool is_dead) {
  Block& block = blocks_[index];
  if (bytes <= block.room) return true;
  const Plan::Block& planned = plan_.blocks[index];
  if (!planned.is_open || planned.role == Role::kInput) return false;
  // A head on the device is only downloaded, so its host memory has nothing to keep.
  const bool is_on_cpu = planned.device == Device::kCpu;
  const bool stays = block.is_in_callers && bytes <= block.callers_bytes;
  const size_t live = is_on_cpu && !is_dead ? block.room : 0;
  Grow(index, bytes, is_on_cpu || (planned.role == Role::kHead && !stays),
       block.is_in_callers ? 0 : live);
  if (block.is_in_callers && live != 0) {
    if (accelerator_ != nullptr) accelerator_->Finish();
    std::memcpy(block.own.data(), block.callers, live);
  }
  Settle(index, stays, is_on_cpu ? block.own.size() : static_cast<size_t>(bytes));
  return true;
}

void OpenMemory::HoldWorkspace(uint64_t wanted) {
  if (wanted <= std::max(workspace_bytes_, plan_.workspace_bytes)) return;
  const size_t threads = context_.pool().threads();
  const size_t held = workspace_bytes_ * threads;
  const size_t spare = RequireRoom(wanted > limit_ ? wanted : wanted * threads, held) / threads;
  const auto bytes = static_cast<size_t>(wanted);
  if (bytes > workspace_capacity_) {
    const ScopedAllocator allocator(allocator_);
    const size_t capacity = std::clamp(2 * workspace_capacity_, bytes, bytes + spare);
    context_.ResizeWorkspaces(capacity);
    workspace_capacity_ = capacity;
  }
  used_ += bytes * threads - held;
  workspace_bytes_ = bytes;
}

void OpenMemory::Place(size_t index, const uint8_t* memory, size_t bytes) {
  Block& block = blocks_[index];
  const Plan::Block& planned = plan_.blocks[index];
  size_t room = bytes;
  if (planned.role == Role::kInput) {
    if (memory == nullptr || planned.device != Device::kCpu)
      Grow(index, bytes, memory == nullptr, 0);
  } else {
    if (memory == nullptr) room = block.own.size();
    if (planned.device != Device::kCpu) room = std::min(room, block.device_bytes);
  }
  block.callers = const_cast<uint8_t*>(memory);
  block.callers_bytes = bytes;
  Settle(index, memory != nullptr, room);
}

void OpenMemory::BeginRun() {
  for (size_t head : plan_.heads) {
    const size_t index = plan_.tensors[head].block;
    const Block& block = blocks_[index];
    if (block.callers != nullptr) Place(index, block.callers, block.callers_bytes);
  }
}

bool OpenMemory::Return(size_t index, size_t bytes) {
  const Block& block = blocks_[index];
  if (block.callers == nullptr || block.is_in_callers) return true;
  if (bytes > block.callers_bytes) return false;
  std::memcpy(block.callers, block.own.data(), bytes);
  Place(index, block.callers, block.callers_bytes);
  return true;
}

void OpenMemory::Release(bool keeps_heads) {
  has_shrunk_ = true;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const Plan::Block& planned = plan_.blocks[index];
    Block& block = blocks_[index];
    if (!planned.is_open || (keeps_heads && planned.role == Role::kHead)) continue;
    const bool is_input = planned.role == Role::kInput;
    const size_t room = is_input ? block.room : 0;
    const size_t kept = block.is_in_callers ? 0 : room;
    const size_t charge = planned.device == Device::kCpu ? kept : room;
    if (block.charged == charge) continue;
    GrowingBuffer smaller;
    smaller.Grow(kept, 0, 0, allocator_);
    if (kept != 0) std::memcpy(smaller.data(), block.own.data(), kept);
    block.own = std::move(smaller);
    used_ -= std::exchange(block.charged, charge) - charge;
    Settle(index, is_input && block.is_in_callers, room);
    if (planned.device == Device::kCpu) continue;
    accelerator_->ResizeBlock(index, room, 0);
    block.device_bytes = room;
  }
  used_ -= std::exchange(workspace_bytes_, 0) * context_.pool().threads();
  const ScopedAllocator allocator(allocator_);
  if (std::exchange(workspace_capacity_, 0) != 0) context_.ResizeWorkspaces(plan_.workspace_bytes);
}

}  // namespace tvmdeploy
