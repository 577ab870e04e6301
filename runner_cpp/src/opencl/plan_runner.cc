// The Accelerator for OpenCL. Kernel arguments are set at load, so a run only enqueues. Those that
// depend on open sizes are set again when they change.
#include <algorithm>

#include "opencl/device_plan.h"
#include "opencl/waits.h"

namespace tvmdeploy::cl {
namespace {

using Role = Plan::Block::Role;

constexpr uint32_t kNonBlocking = 0;
// A loop that no size read holds back would otherwise fill the driver's memory with commands, and
// leave an interrupt to wait for them all.
constexpr size_t kMaxQueuedSteps = 1024;

class PlanRunner final : public Accelerator {
 public:
  PlanRunner(const BuiltPlan& built, const TensorTable& tensors)
      : built_(built),
        plan_(built.plan()),
        tensors_(tensors),
        context_(built.context()),
        api_(context_.api()),
        blocks_(plan_.blocks.size()),
        kernels_(plan_.steps.size()),
        copies_(plan_, tensors),
        plain_queue_(context_.CreateQueue(0)),
        timed_queue_(nullptr, api_.ReleaseCommandQueue),
        queue_(plain_queue_.get()) {
    CreateKernels();
    CreateBuffers();
  }

  void NoteHostMemory(size_t tensor, bool is_callers) override {
    if (!plan_.IsOnOpenCl(tensor)) return;
    Block& block = BlockOf(tensor);
    block.is_upload_due = true;
    block.is_callers = is_callers;
    if (plan_.tensors[tensor].is_open()) return;  // Its buffer may have to grow.
    const uint8_t* wrapped = is_callers ? tensors_.data(tensor) : nullptr;
    if (wrapped == block.wrapped) return;
    // A buffer over the caller's memory is not kept for a later call, since the caller may free
    // that memory in between.
    const Plan::Block& planned = plan_.blocks[plan_.tensors[tensor].block];
    SetBuffer(block, context_.CreateBuffer(AccessOf(planned) | (is_callers ? kMemUseHostPtr : 0),
                                           planned.size, wrapped));
    block.wrapped = wrapped;
  }

  void ResizeBlock(size_t index, size_t size, size_t spare) override {
    Block& block = blocks_[index];
    const Plan::Block& planned = plan_.blocks[index];
    if (size > block.capacity || size < block.size) {
      const DeviceInfo& device = context_.device();
      if (size > device.max_allocation_bytes) {
        Fail(ErrorKind::kDevice, "These sizes need a buffer of ", size, " bytes, and ",
             Quote(device.name), " allows ", device.max_allocation_bytes,
             ". Use smaller inputs, or run on the CPU.");
      }
      const auto capacity = static_cast<size_t>(std::min<uint64_t>(
          RoundUp(std::clamp(block.capacity + block.capacity / 2, size, size + spare), kAlignment),
          device.max_allocation_bytes));
      Owned<MemoryId> buffer = context_.CreateBuffer(AccessOf(planned), capacity);
      // OpenCL keeps the old buffer until the commands that use it are done.
      if (block.is_written && size > block.size) {
        needs_finish_ = needs_flush_ = true;
        Check(api_.EnqueueCopyBuffer(queue_, block.buffer, buffer.get(), 0, 0, block.size, 0,
                                     nullptr, nullptr),
              "clEnqueueCopyBuffer");
      }
      SetBuffer(block, std::move(buffer));
      block.capacity = capacity;
      block.is_upload_due = true;
    }
    block.size = size;
  }

  void NoteSizes(size_t index, const int32_t* sizes, SizeValues& values) override {
    const Plan::Step& step = plan_.steps[index];
    const size_t count = step.arguments.size();
    for (size_t k = 0; k < step.launches.size(); ++k) {
      const Plan::Launch& launch = step.launches[k];
      Kernel& kernel = kernels_[index][k];
      for (size_t axis = 0; axis < 3; ++axis) {
        const int64_t items = std::max<int64_t>(values.Get(launch.global[axis]), 0);
        if (items > INT32_MAX) throw SizeOverflow();
        kernel.global[axis] = static_cast<size_t>(items);
        if (kernel.global[axis] % launch.local[axis] != 0) {
          Malformed(Quote(launch.function), " cannot cut ", items, " work items into groups of ",
                    launch.local[axis]);
        }
      }
      for (size_t i = 0; i < count; ++i) {
        const size_t tensor = step.arguments[i];
        const size_t width = plan_.tensors[tensor].type.dtype.bytes;
        const size_t offset = tensors_.offset(tensor);
        if ((offset + tensors_.byte_count(tensor)) / width > INT32_MAX) throw SizeOverflow();
        SetInteger(kernel, 2 * i + 1, static_cast<int32_t>(offset / width));
      }
      for (size_t i = 0; i < step.sizes.size(); ++i) SetInteger(kernel, 2 * count + i, sizes[i]);
    }
  }

  void BeginRun(bool is_timed) override {
    // Profiling slows some drivers down, so the ordinary queue has none.
    if (is_timed && !timed_queue_) timed_queue_ = context_.CreateQueue(kQueueProfilingEnable);
    queue_ = is_timed ? timed_queue_.get() : plain_queue_.get();
    events_.clear();
    for (size_t input : plan_.inputs) {
      Block& block = BlockOf(input);
      if (!plan_.IsOnOpenCl(input) || !block.is_upload_due) continue;
      Check(Upload(input, input, nullptr), "clEnqueueWriteBuffer");
      block.is_upload_due = block.is_callers;  // The caller may change it unannounced.
    }
  }

  bool Offer(size_t index) override {
    const Plan::Step& step = plan_.steps[index];
    if (plan_.is_open ? copies_.MustWait(step) || queued_steps_ == kMaxQueuedSteps
                      : built_.must_wait(index)) {
      Finish();
    }
    if (!plan_.IsQueued(step)) {
      // The device works on while the CPU does its step.
      if (needs_flush_) Check(api_.Flush(queue_), "clFlush");
      needs_flush_ = false;
      return false;
    }
    if (step.kind == Plan::Step::Kind::kCopy) EnqueueCopy(index);
    if (plan_.is_open) {
      copies_.Add(step);
      ++queued_steps_;
      for (size_t i = step.input_count; i < step.arguments.size(); ++i) {
        Block& block = BlockOf(step.arguments[i]);
        block.is_written = block.size != 0;
      }
    }
    for (size_t i = 0; i < step.launches.size(); ++i) {
      const Plan::Launch& launch = step.launches[i];
      const Kernel& kernel = kernels_[index][i];
      if (std::count(kernel.global.begin(), kernel.global.end(), 0) != 0) continue;
      Enqueue(index, "clEnqueueNDRangeKernel", launch.function, [&](EventId* event) {
        return api_.EnqueueNDRangeKernel(queue_, kernel.object.get(), 3, nullptr,
                                         kernel.global.data(), launch.local.data(), 0, nullptr,
                                         event);
      });
    }
    return true;
  }

  void Finish() override {
    if (needs_finish_) Check(api_.Finish(queue_), "clFinish");
    needs_finish_ = needs_flush_ = false;
    copies_.Clear();
    queued_steps_ = 0;
  }

  void Read(size_t tensor, uint8_t* destination) override {
    needs_finish_ = true;
    Check(api_.EnqueueReadBuffer(queue_, BlockOf(tensor).buffer, kNonBlocking,
                                 tensors_.offset(tensor), tensors_.byte_count(tensor), destination,
                                 0, nullptr, nullptr),
          "clEnqueueReadBuffer");
    Finish();
  }

  void EndRun(std::vector<StepCost>* costs) override {
    for (size_t head : plan_.heads) {
      if (plan_.IsOnOpenCl(head)) Check(Download(head, head, nullptr), "clEnqueueReadBuffer");
    }
    Finish();
    for (const auto& [step, event] : events_) (*costs)[step].ms += context_.DurationMs(event.get());
    events_.clear();
    ForgetContent();
  }

  void AbandonRun() noexcept override {
    api_.Finish(queue_);
    ForgetContent();
  }

 private:
  struct Kernel {
    Owned<KernelId> object;
    std::array<size_t, 3> global;
    std::vector<int64_t> integers;  // By argument, as last set. Only for an open step.
  };

  struct Use {
    KernelId kernel;
    uint32_t argument;
  };

  struct Block {
    MemoryId buffer = nullptr;
    Owned<MemoryId> owned{nullptr, nullptr};  // Null for a weight, which sessions share.
    std::vector<Use> uses;
    const uint8_t* wrapped = nullptr;  // The caller's memory, if the buffer lies over it.
    size_t size = 0;                   // What an open block holds, and the length of its buffer.
    size_t capacity = 0;
    bool is_written = false;  // In this run. Otherwise it has no content to keep.
    bool is_callers = false;
    bool is_upload_due = true;
  };

  static uint64_t AccessOf(const Plan::Block& block) {
    return block.role == Role::kInput ? kMemReadOnly : kMemReadWrite;
  }

  Block& BlockOf(size_t tensor) { return blocks_[plan_.tensors[tensor].block]; }

  void ForgetContent() {
    if (!plan_.is_open) return;
    for (Block& block : blocks_) block.is_written = false;
  }

  void SetInteger(Kernel& kernel, size_t argument, int32_t value) {
    if (kernel.integers[argument] == value) return;
    Check(api_.SetKernelArg(kernel.object.get(), static_cast<uint32_t>(argument), sizeof(value),
                            &value),
          "clSetKernelArg");
    kernel.integers[argument] = value;
  }

  // A kernel object for each launch, even of one function, lets each keep its arguments.
  void CreateKernels() {
    for (size_t index = 0; index < plan_.steps.size(); ++index) {
      const Plan::Step& step = plan_.steps[index];
      for (const Plan::Launch& launch : step.launches) {
        const size_t count = 2 * step.arguments.size() + step.sizes.size();
        Kernel& added = kernels_[index].emplace_back(
            Kernel{context_.CreateKernel(built_.program(), launch.function),
                   {},
                   std::vector<int64_t>(step.is_open ? count : 0, INT64_MIN)});
        for (size_t axis = 0; axis < 3; ++axis) {
          added.global[axis] = static_cast<size_t>(launch.global[axis].number);
        }
        const KernelId kernel = added.object.get();
        if (context_.ArgumentCount(kernel) != count) {
          Malformed(Quote(launch.function), " does not take ", step.arguments.size(), " tensors",
                    step.sizes.empty() ? "" : Concat(" and ", step.sizes.size(), " sizes"));
        }
        context_.CheckKernelLimits(launch, kernel);
        for (uint32_t i = 0; i < step.arguments.size(); ++i) {
          const Plan::Tensor& tensor = plan_.tensors[step.arguments[i]];
          const auto offset = static_cast<int32_t>(tensor.offset / tensor.type.dtype.bytes);
          Check(api_.SetKernelArg(kernel, 2 * i + 1, sizeof(offset), &offset), "clSetKernelArg",
                launch.function);
          blocks_[tensor.block].uses.push_back({kernel, 2 * i});
        }
      }
    }
  }

  void CreateBuffers() {
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const Plan::Block& block = plan_.blocks[i];
      if (block.device == Device::kCpu) continue;
      if (block.role == Role::kWeight) {
        PassToKernels(blocks_[i], built_.weight_buffer(i));
      } else {
        SetBuffer(blocks_[i],
                  context_.CreateBuffer(AccessOf(block), block.is_open ? 0 : block.size));
      }
    }
  }

  void PassToKernels(Block& block, MemoryId buffer) {
    for (const Use& use : block.uses) {
      Check(api_.SetKernelArg(use.kernel, use.argument, sizeof(buffer), &buffer), "clSetKernelArg");
    }
    block.buffer = buffer;
  }

  void SetBuffer(Block& block, Owned<MemoryId> buffer) {
    PassToKernels(block, buffer.get());
    block.owned = std::move(buffer);
  }

  template <class Command>
  void Enqueue(size_t step, const char* function, std::string_view subject, Command command) {
    EventId event = nullptr;
    needs_finish_ = needs_flush_ = true;
    Check(command(queue_ == timed_queue_.get() ? &event : nullptr), function, subject);
    if (event != nullptr) events_.emplace_back(step, Owned<EventId>(event, api_.ReleaseEvent));
  }

  void EnqueueCopy(size_t step) {
    const size_t from = plan_.steps[step].arguments[0];
    const size_t to = plan_.steps[step].arguments[1];
    const std::string& name = plan_.step_infos[step].name;
    if (!plan_.IsOnOpenCl(from)) {
      Enqueue(step, "clEnqueueWriteBuffer", name,
              [&](EventId* event) { return Upload(from, to, event); });
    } else if (!plan_.IsOnOpenCl(to)) {
      Enqueue(step, "clEnqueueReadBuffer", name,
              [&](EventId* event) { return Download(from, to, event); });
    } else if (const size_t size = tensors_.byte_count(from); size != 0) {
      Enqueue(step, "clEnqueueCopyBuffer", name, [&](EventId* event) {
        return api_.EnqueueCopyBuffer(queue_, BlockOf(from).buffer, BlockOf(to).buffer,
                                      tensors_.offset(from), tensors_.offset(to), size, 0, nullptr,
                                      event);
      });
    }
  }

  // Upload and Download also work on a buffer that wraps the same host memory. They then only
  // synchronise it, which costs no copy where the device shares the host's memory.
  Status Upload(size_t from, size_t to, EventId* event) {
    const size_t size = tensors_.byte_count(to);
    if (size == 0) return kSuccess;
    needs_finish_ = needs_flush_ = true;
    return api_.EnqueueWriteBuffer(queue_, BlockOf(to).buffer, kNonBlocking, tensors_.offset(to),
                                   size, tensors_.data(from), 0, nullptr, event);
  }

  Status Download(size_t from, size_t to, EventId* event) {
    const size_t size = tensors_.byte_count(from);
    if (size == 0) return kSuccess;
    needs_finish_ = needs_flush_ = true;
    return api_.EnqueueReadBuffer(queue_, BlockOf(from).buffer, kNonBlocking, tensors_.offset(from),
                                  size, tensors_.data(to), 0, nullptr, event);
  }

  const BuiltPlan& built_;
  const Plan& plan_;
  const TensorTable& tensors_;
  const Context& context_;
  const Api& api_;
  std::vector<Block> blocks_;
  std::vector<std::vector<Kernel>> kernels_;  // By step and launch.
  CopiesInFlight copies_;
  size_t queued_steps_ = 0;  // Since the queue last drained.
  Owned<QueueId> plain_queue_;
  Owned<QueueId> timed_queue_;
  QueueId queue_;  // The one that this run uses.
  std::vector<std::pair<size_t, Owned<EventId>>> events_;
  bool needs_flush_ = false;
  bool needs_finish_ = false;
};

}  // namespace

std::unique_ptr<Accelerator> BuiltPlan::NewAccelerator(const TensorTable& tensors) const {
  return std::make_unique<PlanRunner>(*this, tensors);
}

}  // namespace tvmdeploy::cl
