#include "runtime/open_plan.h"

#include <algorithm>
#include <cstring>

#include "base/byte_reader.h"
#include "base/text.h"
#include "runtime/step_errors.h"
#include "state/state.h"

namespace tvmdeploy {
namespace {

// Kernels index with int32, and step a little past the end when they round a loop up.
constexpr uint64_t kMaxElements = (uint64_t{1} << 31) - (uint64_t{1} << 24);

struct TooManyElements {};

}  // namespace

OpenPlan::OpenPlan(const Plan& plan, TensorTable& tensors, KernelContext& context,
                   Accelerator* accelerator, size_t memory_limit)
    : plan_(plan),
      tensors_(tensors),
      accelerator_(accelerator),
      values_(plan.sizes),
      memory_(plan, tensors, context, accelerator, memory_limit),
      steps_(plan.steps.size()),
      is_skipped_(plan.steps.size()),
      stale_(plan.steps.size()),
      tensor_masks_(plan.tensors.size()),
      first_steps_(plan.blocks.size()),
      has_idle_memory_(memory_.used() != 0) {
  size_t count = 0;
  for (size_t index = steps_.size(); index-- > 0;) {
    count += plan.steps[index].sizes.size();
    for (size_t id : plan.steps[index].arguments) first_steps_[plan.tensors[id].block] = index;
  }
  sizes_ = std::vector<int32_t>(count);
  int32_t* next = sizes_.data();
  for (size_t index = 0; index < steps_.size(); ++index) {
    Step& step = steps_[index];
    step.is_open = plan.steps[index].is_open;
    step.mask = plan.steps[index].mask;
    step.size_count = static_cast<int64_t>(plan.steps[index].sizes.size());
    step.sizes = {next, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &step.size_count, nullptr, 0};
    next += step.size_count;
  }
  for (size_t id = 0; id < tensor_masks_.size(); ++id) {
    for (const Size size : plan.tensors[id].sizes) tensor_masks_[id] |= plan.sizes.MaskOf(size);
  }
}

void OpenPlan::Explain(Subject subject) {
  const std::string title = subject.step ? StepTitle(*subject.step) : Quote(subject.tensor->name);
  try {
    throw;
  } catch (const SizeOverflow&) {
    Fail(ErrorKind::kBadInput, title, " has a size that overflows. Use smaller inputs.");
  } catch (const TooManyElements&) {
    Fail(ErrorKind::kBadInput, title, " needs a tensor of more than ", kMaxElements,
         " elements, which no kernel can index. Use smaller inputs.");
  } catch (const OverLimit& request) {
    refused_bytes_ = request.bytes;
    Fail(ErrorKind::kBadInput, title, " needs ", request.bytes,
         " bytes, which would take the session past its memory limit of ", memory_.limit(),
         ". Use smaller inputs, or raise the limit (--memory-limit).");
  } catch (const FormatError& error) {
    Malformed(error.what(), ", at ",
              Quote(subject.step ? subject.step->name : subject.tensor->name));
  }
}

void OpenPlan::PlaceInput(size_t index, const int64_t* shape, const uint8_t* memory, size_t bytes) {
  const size_t tensor = plan_.inputs[index];
  for (bool is_last_try = false;; is_last_try = true) {
    try {
      memory_.Place(plan_.tensors[tensor].block, memory, bytes);
      break;
    } catch (const OverLimit&) {
      if (is_last_try || bytes > memory_.limit()) Explain({nullptr, &plan_.input_infos[index]});
      memory_.Release(/*keeps_heads=*/true);
    }
  }
  has_idle_memory_ |= tensors_.byte_count(tensor) != 0;
  // `shape` may be the one that the input has.
  std::memmove(tensors_.shape(tensor), shape,
               plan_.input_infos[index].axes.size() * sizeof(*shape));
}

void OpenPlan::PlaceOutput(size_t index, uint8_t* memory, size_t capacity) {
  memory_.Place(plan_.tensors[plan_.outputs[index].tensor].block, memory, capacity);
}

void OpenPlan::ForgetSteps() {
  for (Step& step : steps_) step.prepared_at = 0;
}

void OpenPlan::BeginRun() {
  const SizeValues::Time before = values_.now();
  random_at_start_ = random_;
  refused_bytes_ = 0;
  has_looped_ = false;
  values_.BeginRun();
  for (size_t input = 0; input < plan_.inputs.size(); ++input) {
    const std::vector<Size>& sizes = plan_.tensors[plan_.inputs[input]].sizes;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis].is_number()) continue;
      const uint32_t symbol = sizes[axis].term;
      const int64_t extent = tensors_.shape(plan_.inputs[input])[axis];
      const int64_t earlier = values_.Find(symbol).value_or(extent);
      if (earlier != extent) FailDisagreement(plan_, input, axis, earlier, extent);
      values_.Set(symbol, extent);
    }
  }
  // Guard pages must follow sizes that shrink too.
  if (kHasGuardPages && values_.now() != before && !memory_.has_allocator()) memory_.Release();
  memory_.BeginRun();
  if (memory_.TakeShrunk()) ForgetSteps();
}

void OpenPlan::ResolveTensor(size_t id, size_t step) {
  const Plan::Tensor& tensor = plan_.tensors[id];
  const size_t rank = tensor.type.shape.size();
  int64_t* shape = tensors_.shape(id);
  uint64_t elements = 1;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (tensor.is_open()) shape[axis] = std::max<int64_t>(values_.Get(tensor.sizes[axis]), 0);
    if (__builtin_mul_overflow(elements, static_cast<uint64_t>(shape[axis]), &elements)) {
      elements = UINT64_MAX;  // A later axis may still be 0.
    }
  }
  int64_t offset = 0;
  if (elements != 0) {
    const uint8_t width = tensor.type.dtype.bytes;
    offset =
        tensor.is_open() ? values_.Get(tensor.sizes[rank]) : static_cast<int64_t>(tensor.offset);
    if (offset < 0 || offset % width != 0) Malformed("a tensor has the offset ", offset);
    if (elements > uint64_t{1} << 59) throw TooManyElements();
    const uint64_t end = offset + elements * width;
    // The limit that the user can change comes first.
    if (elements > kMaxElements) {
      if (end > memory_.limit()) throw OverLimit{end};
      throw TooManyElements();
    }
    const bool is_dead = !has_looped_ && step == first_steps_[tensor.block];
    if (!memory_.Hold(tensor.block, end, is_dead)) {
      if (plan_.blocks[tensor.block].role == Plan::Block::Role::kState)
        RefuseOutsideState(plan_, id, end);
      Malformed("a tensor reaches outside its block");
    }
  }
  if (tensor.is_open()) tensors_.SetOffset(id, static_cast<size_t>(offset));
}

void OpenPlan::CheckCopy(size_t step) const {
  const size_t from = plan_.steps[step].arguments[0], to = plan_.steps[step].arguments[1];
  const size_t bytes = tensors_.byte_count(from);
  if (bytes != tensors_.byte_count(to)) Malformed("a copy has two sizes");
  const size_t first = tensors_.offset(from), second = tensors_.offset(to);
  if (plan_.IsOnOpenCl(from) && plan_.tensors[from].block == plan_.tensors[to].block &&
      std::max(first, second) < std::min(first, second) + bytes) {
    Malformed("a copy overwrites its own input");
  }
}

void OpenPlan::Prepare(size_t begin, size_t end) {
  size_t count = 0;
  for (size_t index = begin; index < end; ++index) {
    const Step& step = steps_[index];
    if (step.is_open && !values_.IsCurrent(step.mask, step.prepared_at)) stale_[count++] = index;
  }
  // The last run has pushed the plan out of the caches. These short loops miss them side by side.
  for (size_t i = 0; i < count; ++i) {
    __builtin_prefetch(plan_.steps[stale_[i]].arguments.data());
    __builtin_prefetch(plan_.steps[stale_[i]].sizes.data());
  }
  for (size_t i = 0; i < count; ++i) {
    for (size_t id : plan_.steps[stale_[i]].arguments) {
      __builtin_prefetch(plan_.tensors[id].sizes.data());
      __builtin_prefetch(tensors_.shape(id));
    }
  }
  for (size_t i = 0; i < count; ++i) Resolve(stale_[i]);
}

void OpenPlan::Resolve(size_t index) {
  const Plan::Step& step = plan_.steps[index];
  Step& state = steps_[index];
  const SizeValues::Time resolved_at = is_skipped_[index] ? 0 : state.prepared_at;
  state.prepared_at = 0;
  try {
    is_skipped_[index] = values_.Get(step.results) == 0;
    if (!is_skipped_[index]) {
      for (size_t tensor : step.arguments) {
        if (!values_.IsCurrent(tensor_masks_[tensor], resolved_at)) ResolveTensor(tensor, index);
      }
      auto* sizes = static_cast<int32_t*>(state.sizes.data);
      for (size_t i = 0; i < step.sizes.size(); ++i) {
        const int64_t value = values_.Get(step.sizes[i]);
        sizes[i] = static_cast<int32_t>(value);
        if (sizes[i] != value) throw SizeOverflow();
      }
      memory_.HoldWorkspace(std::max<int64_t>(values_.Get(step.workspace_bytes), 0));
      if (step.kind == Plan::Step::Kind::kCopy) CheckCopy(index);
      if (!step.launches.empty()) accelerator_->NoteSizes(index, sizes, values_);
    }
  } catch (...) {
    Explain({&plan_.step_infos[index]});
  }
  state.prepared_at = values_.now();
}

int64_t OpenPlan::Flops(size_t step) {
  try {
    return values_.Get(plan_.steps[step].flops);
  } catch (const SizeOverflow&) {
    return INT64_MAX;
  }
}

Plan::Position OpenPlan::RunControl(Plan::Position position) {
  using Kind = Plan::Control::Kind;
  const Plan::Control& control = plan_.controls[position.control++];
  int64_t left = 0, right = 0;
  try {
    left = values_.Get(control.left);
    right = values_.Get(control.right);
    if (control.kind == Kind::kRead) ResolveTensor(control.tensor);
  } catch (...) {
    Explain({&control.info});
  }
  if (control.kind == Kind::kJumpIfZero) {
    if (left != 0) return position;
    has_looped_ |= control.target.control < position.control;
    return control.target;
  }
  if (control.kind == Kind::kCheckEqual || control.kind == Kind::kCheckAtMost) {
    if (left == right || (control.kind == Kind::kCheckAtMost && left < right)) return position;
    FailControl(plan_, control, left, right, values_);
  }
  if (control.kind == Kind::kRandom) left = static_cast<int64_t>(random_.Next() >> 33);
  if (control.kind == Kind::kRead) {
    if (accelerator_ != nullptr) accelerator_->Finish();
    left = LoadUnaligned<int64_t>(tensors_.data(control.tensor));
  }
  if (!plan_.sizes.symbols[control.symbol].Allows(left)) {
    FailControl(plan_, control, left, 0, values_);
  }
  values_.Set(control.symbol, left);
  return position;
}

void OpenPlan::SizeOutputs() {
  for (size_t index = 0; index < plan_.outputs.size(); ++index) {
    const TensorInfo& info = plan_.output_infos[index];
    if (!info.is_open()) continue;
    const size_t tensor = plan_.outputs[index].tensor;
    try {
      ResolveTensor(tensor);
    } catch (...) {
      Explain({nullptr, &info});
    }
    // Callers size their buffers by the bounds.
    for (size_t axis = 0; axis < info.axes.size(); ++axis) {
      const int64_t extent = tensors_.shape(tensor)[axis];
      if (extent > info.axes[axis].max) FailLength(info, extent);
    }
  }
}

void OpenPlan::ReturnOutputs() {
  has_idle_memory_ = true;
  for (size_t index = 0; index < plan_.outputs.size(); ++index) {
    const size_t tensor = plan_.outputs[index].tensor;
    const size_t bytes = tensors_.byte_count(tensor);
    if (memory_.Return(plan_.tensors[tensor].block, bytes)) continue;
    Fail(ErrorKind::kBadInput, "The output ", Quote(plan_.output_infos[index].name),
         " does not fit the memory that it is bound to. Give it ", bytes, " bytes.");
  }
}

bool OpenPlan::AbandonRun() {
  const bool had_idle_memory = std::exchange(has_idle_memory_, refused_bytes_ == 0);
  if (refused_bytes_ == 0) return false;
  memory_.Release();
  // A second try would update the state twice.
  if (!had_idle_memory || !plan_.states.empty() || refused_bytes_ > memory_.limit()) return false;
  random_ = random_at_start_;
  return true;
}

}  // namespace tvmdeploy
