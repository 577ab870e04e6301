#include "api/app_session.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "runtime/program.h"
#include "runtime/step_errors.h"

namespace tvmdeploy {
namespace {

[[noreturn]] void RefuseState(const TensorInfo& info) {
  Fail(ErrorKind::kUsage, Quote(info.name),
       " is bound as state already. Set or copy it instead, or open another session.");
}

bool NeedsNoValue(const TensorInfo& input) {
  return !input.is_open() && input.type.byte_count() == 0;
}

// Whether a tensor lies alike in its true shape and in that of its bound.
bool IsDenseInBound(const TensorInfo& info) {
  bool has_rows = false;
  for (const Dimension& axis : info.axes) {
    if (has_rows && axis.min != axis.max) return false;
    has_rows |= axis.max > 1;
  }
  return true;
}

// Copies a dense tensor into the corner of one that has the shape `bound`.
void Spread(ByteSpan dense, const Shape& shape, const TensorType& bound, uint8_t* destination) {
  const size_t row_bytes = static_cast<size_t>(shape.back()) * bound.dtype.bytes;
  for (size_t row = 0; row * row_bytes < dense.size; ++row) {
    size_t offset = 0, stride = bound.dtype.bytes;
    for (size_t axis = shape.size() - 1, rest = row; axis-- > 0;
         rest /= static_cast<size_t>(shape[axis])) {
      stride *= static_cast<size_t>(bound.shape[axis + 1]);
      offset += rest % static_cast<size_t>(shape[axis]) * stride;
    }
    std::memcpy(destination + offset, dense.data + row * row_bytes, row_bytes);
  }
}

}  // namespace

AppSession::AppSession(std::shared_ptr<const Environment> environment,
                       std::shared_ptr<const Program> program, const SessionOptions& options)
    : environment_(std::move(environment)),
      core_(std::move(program), environment_->pool(), options),
      deliveries_(core_.outputs().size()) {
  for (const TensorInfo& input : core_.inputs()) has_value_.push_back(NeedsNoValue(input));
  const SessionStatus& status = core_.status();
  if (!status.fallback_reason.empty()) {
    environment_->Log(TVMR_LOG_WARNING,
                      "Running on the CPU instead of OpenCL. " + status.fallback_reason);
  }
  LogNotes();
  environment_->Log(
      TVMR_LOG_INFO,
      Concat("Loaded ", Quote(core_.program()->package().name), " on ",
             status.device == Device::kCpu ? "the CPU" : Quote(status.opencl_device), "."));
}

const Session& AppSession::results() const {
  if (!has_results_) {
    Fail(ErrorKind::kUsage, "The session has no outputs to read. Run it first.");
  }
  return core_;
}

void AppSession::SetInput(size_t index, ByteSpan data, const Shape* shape) {
  const TensorInfo& info = InfoAt(core_.inputs(), index);
  const auto state = std::find_if(states_.begin(), states_.end(),
                                  [&](const State& each) { return each.input == index; });
  if (state == states_.end() || info.is_open()) {
    core_.SetInput(index, data, shape);
  } else {
    if (shape != nullptr) RequireShape(info, *shape);
    RequireSize(info, data.size);
    if (data.size != 0) std::memcpy(state->read.data(), data.data, data.size);
  }
  if (state != states_.end()) state->is_written_newer = false;
  has_value_[index] = true;
}

void AppSession::BindInput(size_t index, ByteSpan data, const Shape* shape) {
  RefuseStateInput(index);
  // An empty array often has no address.
  const bool binds = data.data != nullptr || (shape != nullptr && data.size == 0);
  binds ? core_.BindInput(index, data, shape) : core_.UnbindInput(index);
  has_value_[index] = binds || NeedsNoValue(core_.inputs()[index]);
}

void AppSession::BindOrDeliver(size_t index, uint8_t* data, size_t size, bool is_direct) {
  RefuseStateOutput(index);
  RequireAligned(core_.outputs()[index], data);
  is_direct ? core_.BindOutput(index, data, size) : core_.UnbindOutput(index);
  deliveries_[index].data = is_direct ? nullptr : data;
  deliveries_[index].capacity = size;
  has_results_ = false;
}

void AppSession::BindOutput(size_t index, uint8_t* data, size_t size) {
  const TensorInfo& info = InfoAt(core_.outputs(), index);
  if (data != nullptr && !info.type.IsValid()) {
    Fail(ErrorKind::kUsage, "The output ", Quote(info.name),
         " has no bound. Bind it with tvmr_session_bind_output_capacity.");
  }
  if (data != nullptr) RequireSize(info, size);
  BindOrDeliver(index, data, size, IsDenseInBound(info));
}

void AppSession::BindOutputCapacity(size_t index, uint8_t* data, size_t capacity) {
  const TensorInfo& info = InfoAt(core_.outputs(), index);
  const bool has_length = !info.is_open() && core_.VariableAxis(index);
  if (!info.is_open() && !has_length) capacity = std::min(capacity, info.type.byte_count());
  BindOrDeliver(index, data, capacity, !has_length);
}

ByteSpan AppSession::DenseOutput(size_t index) {
  const ByteSpan bytes = core_.OutputBytes(index);
  if (core_.outputs()[index].is_open() || !core_.VariableAxis(index)) return bytes;
  Buffer& dense = deliveries_[index].dense;
  const ScopedAllocator allocator(environment_->allocator());
  if (dense.data() == nullptr) dense = Buffer(bytes.size);
  return {dense.data(), core_.CopyOutput(index, dense.data(), dense.size())};
}

void AppSession::BindState(size_t output, size_t input) {
  const TensorInfo& from = InfoAt(core_.outputs(), output);
  const TensorInfo& to = InfoAt(core_.inputs(), input);
  RefuseStateOutput(output);
  RefuseStateInput(input);
  const bool varies = core_.VariableAxis(output).has_value();
  if (to.is_open() ? from.type.dtype != to.type.dtype || from.type.shape.size() != to.axes.size()
                   : from.type != to.type || varies) {
    Fail(ErrorKind::kBadInput, "The output ", Quote(from.name), " is ",
         varies && !from.is_open() ? "at most " : "", from.text(), ", and the input ",
         Quote(to.name), " is ", to.text(),
         to.is_open() ? ". State needs one type and rank."
                      : ". State needs one fixed type and shape.");
  }
  const ScopedAllocator allocator(environment_->allocator());
  const size_t size = to.is_open() ? 0 : to.type.byte_count();
  State state{output, input, Buffer(size), Buffer(size)};
  if (to.is_open()) Clear(state);
  BindOrDeliver(output, nullptr, 0, true);
  states_.push_back(std::move(state));
  has_value_[input] = true;
}

bool AppSession::IsState(size_t input) const {
  return std::any_of(states_.begin(), states_.end(),
                     [&](const State& state) { return state.input == input; });
}

void AppSession::Clear(State& state) {
  std::memset(state.read.data(), 0, state.read.size());
  state.is_written_newer = false;
  const TensorInfo& info = core_.inputs()[state.input];
  if (!info.is_open()) return;
  TensorType smallest = info.type;
  for (size_t axis = 0; axis < info.axes.size(); ++axis) smallest.shape[axis] = info.axes[axis].min;
  RequireShape(info, smallest.shape);
  core_.SetInput(state.input, Buffer(smallest.byte_count()).bytes(), &smallest.shape);
}

void AppSession::ResetState() {
  for (State& state : states_) Clear(state);
}

void AppSession::Run() {
  has_results_ = false;
  for (size_t input = 0; input < has_value_.size(); ++input) {
    if (!has_value_[input]) RefuseUnsetInput(core_.inputs()[input]);
  }
  for (State& state : states_) {
    if (!core_.inputs()[state.input].is_open()) {
      if (state.is_written_newer) std::swap(state.read, state.written);
      core_.BindInput(state.input, state.read.bytes());
      core_.BindOutput(state.output, state.written.data(), state.written.size());
    } else if (state.is_written_newer) {
      const Shape shape = core_.OutputShape(state.output);
      core_.SetInput(state.input, DenseOutput(state.output), &shape);
    }
    state.is_written_newer = false;
  }
  core_.Run();
  for (size_t output = 0; output < deliveries_.size(); ++output) {
    const Delivery& delivery = deliveries_[output];
    if (delivery.data == nullptr) continue;
    if (const TensorInfo& info = core_.outputs()[output]; info.is_open()) {
      Spread(core_.OutputBytes(output), core_.OutputShape(output), info.type, delivery.data);
    } else {
      core_.CopyOutput(output, delivery.data, delivery.capacity);
    }
  }
  for (State& state : states_) state.is_written_newer = true;
  has_results_ = true;
  if (!std::exchange(has_ever_run_, true)) core_.SaveProgramCache();
  LogNotes();
}

void AppSession::RefuseStateInput(size_t input) const {
  if (IsState(input)) RefuseState(core_.inputs()[input]);
}

void AppSession::RefuseStateOutput(size_t output) const {
  for (const State& state : states_) {
    if (state.output == output) RefuseState(core_.outputs()[output]);
  }
}

void AppSession::LogNotes() {
  const std::vector<std::string>& notes = core_.status().notes;
  while (logged_notes_ < notes.size()) environment_->Log(TVMR_LOG_WARNING, notes[logged_notes_++]);
}

}  // namespace tvmdeploy
