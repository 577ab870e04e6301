#include "tvmdeploy/session.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "base/byte_reader.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "package/package_error.h"
#include "runtime/open_plan.h"
#include "runtime/program.h"
#include "runtime/step_errors.h"
#include "runtime/tensor_checks.h"
#include "runtime/tensor_table.h"
#include "runtime/variants.h"
#include "state/state.h"

namespace tvmdeploy {

class Session::Impl {
 public:
  Impl(std::shared_ptr<const Program> program, size_t variant, ThreadPool& pool,
       const SessionOptions& options)
      : program_(std::move(program)),
        times_(program_->load_times()),
        variant_(program_->Load(variant, pool, status_, times_)),
        tensors_(plan(), variant_->weights),
        context_(pool, plan().workspace_bytes),
        arguments_(plan().steps.size()),
        has_shape_(plan().inputs.size()),
        must_stop_(options.cancel != nullptr ? *options.cancel : is_interrupted_) {
    if (!plan().states.empty()) {
      state_ = BindState(tensors_,
                         options.state_owner ? &options.state_owner->impl_->tensors_ : nullptr);
    }
    const Manifest& manifest = program_->manifest();
    status_.method = manifest.methods[manifest.variants[variant].method];
    status_.variant = manifest.variants[variant].name;
    status_.device = plan().device;
    times_.graph_ms += stopwatch_.LapMs();
    if (const DevicePlan* device_plan = variant_->device_plan.get()) {
      status_.opencl_device = device_plan->device_name();
      accelerator_ = ReadPackageFile(program_->package().name, "mod.json",
                                     [&] { return device_plan->NewAccelerator(tensors_); });
      times_.program_ms += stopwatch_.LapMs();
    }
    if (plan().is_open) {
      memory_limit_ = options.memory_limit != 0 ? options.memory_limit : DefaultMemoryLimit();
      open_ =
          std::make_unique<OpenPlan>(plan(), tensors_, context_, accelerator_.get(), memory_limit_);
    }
    PrepareArguments();
    times_.graph_ms += stopwatch_.LapMs();
  }

  const std::shared_ptr<const Program>& program() const { return program_; }
  const Plan& plan() const { return variant_->plan; }
  const LoadTimes& times() const { return times_; }
  TensorTable& tensors() { return tensors_; }
  SessionStatus& status() { return status_; }
  OpenPlan* open() { return open_.get(); }
  size_t memory_limit() const { return memory_limit_; }
  void Interrupt() { is_interrupted_.store(true, std::memory_order_relaxed); }

  // These move a tensor to the caller's memory, or with null to the session's own.
  void PlaceInput(size_t index, const uint8_t* memory, size_t size, const Shape* shape) {
    const TensorInfo& info = InfoAt(plan().input_infos, index);
    const size_t tensor = plan().inputs[index];
    const int64_t* extents = tensors_.shape(tensor);
    const bool is_same =
        (has_shape_[index] || !info.is_open()) && size == tensors_.byte_count(tensor) &&
        (shape == nullptr ||
         std::equal(shape->begin(), shape->end(), extents, extents + info.type.shape.size()));
    if (!is_same) {
      if (shape == nullptr) {
        if (info.is_open()) InferShape(info, size, inferred_);
        shape = info.is_open() ? &inferred_ : &info.type.shape;
      }
      RequireShape(info, *shape);
      RequireSize(info, size, shape);
      extents = shape->data();
    }
    RequireAligned(info, memory);
    if (info.is_open()) open_->PlaceInput(index, extents, memory, size);
    has_shape_[index] = true;
    NotePlace(tensor, memory);
  }

  void PlaceOutput(size_t index, uint8_t* memory, size_t size) {
    const TensorInfo& info = InfoAt(plan().output_infos, index);
    if (memory != nullptr && !info.is_open()) RequireSize(info, size);
    RequireAligned(info, memory);
    if (info.is_open()) open_->PlaceOutput(index, memory, size);
    NotePlace(plan().outputs[index].tensor, memory);
  }

  void UnbindInput(size_t index) {
    if (InfoAt(plan().input_infos, index).is_open()) {
      has_shape_[index] = false;
    } else {
      NotePlace(plan().inputs[index], nullptr);
    }
  }

  // `costs` is null, or has an entry for each step.
  void Run(const StepHook& after_step, std::vector<StepCost>* costs) {
    is_interrupted_.store(false, std::memory_order_relaxed);
    for (size_t input = 0; open_ && input < has_shape_.size(); ++input) {
      const TensorInfo& info = plan().input_infos[input];
      if (info.is_open() && !has_shape_[input]) RefuseUnsetInput(info);
    }
    while (true) {
      try {
        return ReadPackageFile(program_->package().name, "mod.json",
                               [&] { RunSteps(after_step, costs); });
      } catch (...) {
        if (accelerator_) accelerator_->AbandonRun();
        if (!open_ || !open_->AbandonRun()) throw;
      }
    }
  }

  void SaveProgramCache() {
    if (variant_->device_plan) variant_->device_plan->SaveProgramCache(status_);
  }

  const Plan::Step& StepAt(size_t step) const {
    RequireIndex("step", step, plan().steps.size());
    return plan().steps[step];
  }

  void Read(size_t tensor, uint8_t* destination) {
    const size_t size = tensors_.byte_count(tensor);
    if (size == 0) return;
    if (plan().IsOnOpenCl(tensor)) {
      accelerator_->Read(tensor, destination);
    } else {
      std::memcpy(destination, tensors_.data(tensor), size);
    }
  }

  // The true extent of the axis whose size depends on data.
  size_t ReadLength(const TensorInfo& output, Plan::Length length) const {
    const auto extent = LoadUnaligned<int64_t>(tensors_.data(length.tensor));
    if (extent < 0 || extent > output.type.shape[length.axis]) FailLength(output, extent);
    return static_cast<size_t>(extent);
  }

 private:
  void NotePlace(size_t tensor, const uint8_t* memory) {
    if (!plan().tensors[tensor].is_open()) {
      memory != nullptr ? tensors_.Bind(tensor, memory) : tensors_.Unbind(tensor);
    }
    if (accelerator_) accelerator_->NoteHostMemory(tensor, memory != nullptr);
  }

  void PrepareArguments() {
    for (size_t step = 0; step < arguments_.size(); ++step) {
      if (variant_->kernels[step] == nullptr) continue;
      const std::vector<size_t>& tensors = plan().steps[step].arguments;
      arguments_[step] = std::vector<TVMFFIAny>(tensors.size() + !plan().steps[step].sizes.empty());
      for (size_t i = 0; i < arguments_[step].size(); ++i) {
        arguments_[step][i].type_index = kTVMFFIDLTensorPtr;
        arguments_[step][i].v_ptr =
            i < tensors.size() ? tensors_.descriptor(tensors[i]) : open_->sizes_argument(step);
      }
    }
  }

  void RunSteps(const StepHook& after_step, std::vector<StepCost>* costs) {
    if (costs != nullptr) std::fill(costs->begin(), costs->end(), StepCost{});
    if (open_) open_->BeginRun();
    if (accelerator_) accelerator_->BeginRun(costs != nullptr);
    const std::vector<Plan::Control>& controls = plan().controls;
    size_t prepared_end = 0;
    for (Plan::Position next;;) {
      if (must_stop_.load(std::memory_order_relaxed)) {
        Fail(ErrorKind::kInterrupted, "The run was interrupted.");
      }
      const bool has_control = next.control < controls.size();
      if (has_control && controls[next.control].step == next.step) {
        next = open_->RunControl(next);
        prepared_end = 0;
      } else if (next.step < arguments_.size()) {
        const size_t step = next.step++;
        if (open_ && step >= prepared_end) {
          // All at once, before kernels push the tables out of the caches. A GPU should not wait.
          prepared_end = has_control ? controls[next.control].step : arguments_.size();
          if (accelerator_) prepared_end = next.step;
          open_->Prepare(step, prepared_end);
        }
        if (open_ && open_->IsSkipped(step)) continue;
        PrefetchArguments(next.step);
        RunStep(step, after_step, costs != nullptr ? &(*costs)[step] : nullptr);
      } else {
        break;
      }
    }
    if (open_) open_->SizeOutputs();
    if (accelerator_) accelerator_->EndRun(costs);
    if (open_) open_->ReturnOutputs();
  }

  // A model whose weights pass through all the caches leaves nothing else in them.
  void PrefetchArguments(size_t step) const {
    if (step + 1 >= arguments_.size()) return;
    for (const TVMFFIAny& argument : arguments_[step]) __builtin_prefetch(argument.v_ptr);
    for (const TVMFFIAny& argument : arguments_[step + 1]) __builtin_prefetch(&argument);
  }

  void RunStep(size_t step, const StepHook& after_step, StepCost* cost) {
    const bool is_queued = accelerator_ && accelerator_->Offer(step);
    if (!is_queued && cost != nullptr) {
      const Stopwatch stopwatch;
      RunOnCpu(step);
      cost->ms += stopwatch.ElapsedMs();
    } else if (!is_queued) {
      RunOnCpu(step);
    }
    if (cost != nullptr) {
      const int64_t flops = open_ ? open_->Flops(step) : plan().step_infos[step].flops;
      if (__builtin_add_overflow(cost->flops, flops, &cost->flops)) cost->flops = INT64_MAX;
      ++cost->calls;
    }
    if (!after_step) return;
    if (is_queued) accelerator_->Finish();
    after_step(step);
  }

  void RunOnCpu(size_t index) {
    if (const KernelFunction kernel = variant_->kernels[index]) {
      const KernelStatus status = context_.Call(kernel, arguments_[index]);
      if (status != KernelStatus::kDone) FailKernel(plan().step_infos[index], status);
    } else {
      Copy(plan().steps[index].arguments[0], plan().steps[index].arguments[1]);
    }
  }

  void Copy(size_t source, size_t destination) {
    const size_t size = tensors_.byte_count(source);
    if (size != 0) std::memmove(tensors_.data(destination), tensors_.data(source), size);
  }

  const std::shared_ptr<const Program> program_;  // First, because the rest points into it.
  LoadTimes times_;
  SessionStatus status_;
  const std::shared_ptr<const LoadedVariant> variant_;
  Stopwatch stopwatch_;  // Starts here, because Program::Load times itself.
  StateMemory state_;
  TensorTable tensors_;
  KernelContext context_;
  std::vector<std::vector<TVMFFIAny>> arguments_;  // By step, for the kernels of mod.so.
  std::unique_ptr<Accelerator> accelerator_;       // Null for a CPU variant.
  std::unique_ptr<OpenPlan> open_;                 // Null for a plan without symbols.
  std::vector<uint8_t> has_shape_;                 // By input. Only an open one needs it.
  Shape inferred_;                                 // Kept for its capacity.
  size_t memory_limit_ = 0;
  std::atomic<bool> is_interrupted_{false};
  const std::atomic<bool>& must_stop_;
};

Session::Session(std::shared_ptr<const Program> program, ThreadPool& pool,
                 const SessionOptions& options) {
  const Manifest& manifest = program->manifest();
  const std::string& package = program->package().name;
  const std::vector<size_t> candidates = CandidateVariants(manifest, options, package);
  ErrorKind kind = ErrorKind::kBadInput;
  std::string reasons, opencl_reasons;
  // The CPU levels of an OpenCL plan have one program, so one failure stands for them all.
  const std::vector<std::string>* failed_level = nullptr;
  for (size_t index : candidates) {
    const Variant& variant = manifest.variants[index];
    const bool is_on_cpu = variant.device == DeviceName(Device::kCpu);
    const std::vector<std::string>& level = variant.requirements.cpu_features;
    if (!is_on_cpu && failed_level != nullptr && level != *failed_level) continue;
    std::string reason = UnmetRequirements(variant);
    if (reason.empty()) {
      try {
        impl_ = std::make_unique<Impl>(program, index, pool, options);
        if (is_on_cpu) impl_->status().fallback_reason = opencl_reasons;
        return;
      } catch (const Error& error) {
        // A damaged package is not the device's fault, and trying another variant would hide it.
        if (is_on_cpu || error.kind() != ErrorKind::kDevice || candidates.size() == 1) throw;
        kind = error.kind();
        reason = error.what();
        failed_level = &level;
        if (level != manifest.variants[candidates[0]].requirements.cpu_features) {
          reasons.clear();
          opencl_reasons.clear();
        }
      }
    }
    reasons += Concat(reasons.empty() ? "" : " ", "Variant ", Quote(variant.name), ": ", reason);
    if (!is_on_cpu) opencl_reasons = opencl_reasons.empty() ? reason : reasons;
  }
  Fail(kind, "The package ", Quote(package), " cannot run here. ", reasons);
}

Session::~Session() = default;

const std::vector<TensorInfo>& Session::inputs() const { return impl_->plan().input_infos; }
const std::vector<TensorInfo>& Session::outputs() const { return impl_->plan().output_infos; }
const std::vector<StepInfo>& Session::steps() const { return impl_->plan().step_infos; }
const std::shared_ptr<const Program>& Session::program() const { return impl_->program(); }
const Plan& Session::plan() const { return impl_->plan(); }
const LoadTimes& Session::load_times() const { return impl_->times(); }
const SessionStatus& Session::status() const { return impl_->status(); }
size_t Session::memory_limit() const { return impl_->memory_limit(); }

void Session::SetInput(size_t index, ByteSpan data, const Shape* shape) {
  impl_->PlaceInput(index, nullptr, data.size, shape);
  if (data.size != 0)
    std::memcpy(impl_->tensors().data(plan().inputs[index]), data.data, data.size);
}

void Session::BindInput(size_t index, ByteSpan data, const Shape* shape) {
  impl_->PlaceInput(index, data.data, data.size, shape);
}

void Session::BindOutput(size_t index, uint8_t* data, size_t size) {
  impl_->PlaceOutput(index, data, size);
}

void Session::UnbindInput(size_t index) { impl_->UnbindInput(index); }
void Session::UnbindOutput(size_t index) { impl_->PlaceOutput(index, nullptr, 0); }

void Session::Run(const StepHook& after_step) { impl_->Run(after_step, nullptr); }

void Session::RunTimed(std::vector<StepCost>& costs) {
  costs.resize(steps().size());
  impl_->Run(nullptr, &costs);
}

void Session::Interrupt() noexcept { impl_->Interrupt(); }

void Session::Seed(uint64_t seed) {
  if (impl_->open()) impl_->open()->random().Seed(seed);
}

std::vector<std::pair<std::string, int64_t>> Session::SymbolValues() const {
  std::vector<std::pair<std::string, int64_t>> values;
  const std::vector<Dimension>& symbols = plan().sizes.symbols;
  for (uint32_t symbol = 0; symbol < symbols.size(); ++symbol) {
    const std::optional<int64_t> value = impl_->open()->values().Find(symbol);
    if (value) values.emplace_back(symbols[symbol].name, *value);
  }
  return values;
}

std::vector<TensorType> Session::StepOutputs(size_t step) const {
  const Plan::Step& planned = impl_->StepAt(step);
  std::vector<TensorType> types;
  for (size_t i = planned.input_count; i < planned.arguments.size(); ++i) {
    types.push_back(impl_->tensors().type(planned.arguments[i]));
  }
  return types;
}

void Session::CopyStepOutput(size_t step, size_t index, uint8_t* destination) {
  const Plan::Step& planned = impl_->StepAt(step);
  RequireIndex("output", index, planned.arguments.size() - planned.input_count);
  impl_->Read(planned.arguments[planned.input_count + index], destination);
}

void Session::SaveProgramCache() { impl_->SaveProgramCache(); }

std::optional<size_t> Session::VariableAxis(size_t index) const {
  const TensorInfo& info = InfoAt(outputs(), index);
  for (size_t axis = 0; axis < info.axes.size(); ++axis) {
    if (!plan().tensors[plan().outputs[index].tensor].sizes[axis].is_number()) return axis;
  }
  const auto& length = impl_->plan().outputs[index].length;
  return length ? std::optional(length->axis) : std::nullopt;
}

Shape Session::OutputShape(size_t index) const {
  const TensorInfo& info = InfoAt(outputs(), index);
  Shape shape = impl_->tensors().type(plan().outputs[index].tensor).shape;
  if (const auto& length = impl_->plan().outputs[index].length) {
    shape[length->axis] = static_cast<int64_t>(impl_->ReadLength(info, *length));
  }
  return shape;
}

ByteSpan Session::OutputBytes(size_t index) const {
  RequireIndex("tensor", index, outputs().size());
  const size_t tensor = plan().outputs[index].tensor;
  return {impl_->tensors().data(tensor), impl_->tensors().byte_count(tensor)};
}

size_t Session::CopyOutput(size_t index, uint8_t* destination, size_t capacity) const {
  const TensorInfo& info = InfoAt(outputs(), index);
  const Plan::Output& output = impl_->plan().outputs[index];
  const ByteSpan source = OutputBytes(index);
  if (source.size == 0) return 0;

  // Each index of the axes before the variable one is a row, of which only the start is kept.
  size_t rows = 1;
  size_t row_bytes = source.size;
  size_t kept_bytes = row_bytes;
  if (output.length) {
    const Shape& bound = info.type.shape;
    for (size_t axis = 0; axis < output.length->axis; ++axis)
      rows *= static_cast<size_t>(bound[axis]);
    row_bytes /= rows;
    kept_bytes = row_bytes / static_cast<size_t>(bound[output.length->axis]) *
                 impl_->ReadLength(info, *output.length);
  }
  if (capacity < rows * kept_bytes) {
    Fail(ErrorKind::kBadInput, "The output ", Quote(info.name), " does not fit in ", capacity,
         " bytes. Give it ", rows * kept_bytes, ".");
  }
  for (size_t row = 0; row < rows && kept_bytes != 0; ++row) {
    std::memmove(destination + row * kept_bytes, source.data + row * row_bytes, kept_bytes);
  }
  return rows * kept_bytes;
}

}  // namespace tvmdeploy
