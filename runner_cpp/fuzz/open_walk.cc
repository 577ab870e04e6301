#include "open_walk.h"

#include <algorithm>
#include <cstring>

#include "harness.h"
#include "runtime/open_plan.h"
#include "state/state.h"

namespace tvmdeploy::fuzz {
namespace {

constexpr size_t kMemoryLimit = 1 << 16;
constexpr int kMaxSteps = 200;

// ASan guards the heap.
constexpr Allocator kHeap = {
    nullptr,
    [](void*, size_t size, size_t alignment) { return std::aligned_alloc(alignment, size); },
    [](void*, void* memory, size_t) { std::free(memory); },
};

class Walk {
 public:
  Walk(const Plan& plan, ThreadPool& pool)
      : plan_(plan),
        tensors_(plan, {}),
        state_(BindState(tensors_, nullptr)),
        context_(pool, 0),
        open_(plan, tensors_, context_, nullptr, kMemoryLimit) {
    for (const Plan::Named& weight : plan.weights) {
      const size_t size = plan.tensors[weight.tensor].type.byte_count();
      tensors_.Bind(weight.tensor, buffers_.emplace_back(size).data());
    }
    open_.random().Seed(0);
  }

  // Open axes and the sizes from data are as near to `wanted` as they may be.
  void Run(int64_t wanted) {
    for (size_t index = 0; index < plan_.inputs.size(); ++index) SetInput(index, wanted);
    try {
      open_.BeginRun();
      Plan::Position next;
      for (int count = 0; count < kMaxSteps && Advance(next);) ++count;
      open_.SizeOutputs();
      open_.ReturnOutputs();
    } catch (...) {
      open_.AbandonRun();
      throw;
    }
    for (size_t head : plan_.heads) CheckTensor(head);
  }

  void BindOutputs() {
    for (size_t index = 0; index < plan_.outputs.size(); ++index) {
      if (!plan_.output_infos[index].is_open()) continue;
      open_.PlaceOutput(index, buffers_.emplace_back(kAlignment).data(), kAlignment);
    }
  }

 private:
  void SetInput(size_t index, int64_t wanted) {
    const TensorInfo& info = plan_.input_infos[index];
    TensorType type = info.type;
    for (size_t axis = 0; axis < info.axes.size(); ++axis) {
      type.shape[axis] = std::max(std::min(wanted, info.axes[axis].max), info.axes[axis].min);
    }
    RequireShape(info, type.shape);
    if (info.is_open()) open_.PlaceInput(index, type.shape.data(), nullptr, type.byte_count());
    if (type.byte_count() < sizeof(wanted)) return;
    std::memcpy(tensors_.data(plan_.inputs[index]), &wanted, sizeof(wanted));
  }

  bool Advance(Plan::Position& next) {
    if (next.control < plan_.controls.size() && plan_.controls[next.control].step == next.step) {
      next = open_.RunControl(next);
      return true;
    }
    if (next.step == plan_.steps.size()) return false;
    const size_t step = next.step++;
    open_.Prepare(step, step + 1);
    if (open_.IsSkipped(step)) return true;
    for (size_t tensor : plan_.steps[step].arguments) CheckTensor(tensor);
    return true;
  }

  void CheckTensor(size_t id) {
    const Plan::Tensor& tensor = plan_.tensors[id];
    const ByteSpan bytes{tensors_.data(id), tensors_.byte_count(id)};
    RequireReadable(bytes);
    for (size_t axis = 0; axis + 1 < tensor.sizes.size(); ++axis) {
      const int64_t extent = std::max<int64_t>(open_.values().Get(tensor.sizes[axis]), 0);
      Require(tensors_.shape(id)[axis] == extent, "a remembered shape is up to date");
    }
    const auto check_view_of = [&](size_t whole) {
      if (bytes.size == 0 || plan_.tensors[whole].block != tensor.block) return;
      RequireWithin(bytes, {tensors_.data(whole), tensors_.byte_count(whole)});
    };
    for (size_t input : plan_.inputs) check_view_of(input);
    for (const Plan::Named& state : plan_.states) check_view_of(state.tensor);
  }

  const Plan& plan_;
  std::vector<Buffer> buffers_;
  TensorTable tensors_;
  StateMemory state_;
  KernelContext context_;
  OpenPlan open_;
};

}  // namespace

void WalkOpenPlan(const Plan& plan) {
  static ThreadPool pool(1, {});
  const ScopedAllocator allocator(&kHeap);
  Walk walk(plan, pool);
  for (const int64_t wanted : {3, 0, 40, 5000, 1, 3}) {
    if (wanted == 1) walk.BindOutputs();
    Attempt([&] { walk.Run(wanted); });
  }
}

}  // namespace tvmdeploy::fuzz
