// The C API's inputs, outputs and runs.
#include <algorithm>

#include "api/app_session.h"
#include "api/boundary.h"
#include "base/text.h"

using namespace tvmdeploy;

namespace {

// The session keeps the copy, so that a call at a known rank allocates nothing.
const Shape* ShapeOf(tvmr_session* session, const int64_t* shape, size_t rank) {
  if (rank != 0) RequireNonNull(shape, "shape");
  if (rank > kMaxRank)
    Fail(ErrorKind::kUsage, "The rank is ", rank, ". Give at most ", kMaxRank, " axes.");
  Shape& copy = Need(session, "session").given_shape;
  copy.clear();
  for (size_t axis = 0; axis < rank; ++axis) copy.push_back(shape[axis]);
  return &copy;
}

}  // namespace

tvmr_status tvmr_session_set_input(tvmr_session* session, size_t index, const void* data,
                                   size_t size) {
  return Guard([&] {
    if (size != 0) RequireNonNull(data, "data");
    Need(session, "session").SetInput(index, {static_cast<const uint8_t*>(data), size});
  });
}

tvmr_status tvmr_session_set_input_shaped(tvmr_session* session, size_t index, const void* data,
                                          size_t size, const int64_t* shape, size_t rank) {
  return Guard([&] {
    if (size != 0) RequireNonNull(data, "data");
    const Shape* given = ShapeOf(session, shape, rank);
    session->SetInput(index, {static_cast<const uint8_t*>(data), size}, given);
  });
}

void tvmr_session_interrupt(tvmr_session* session) {
  if (session != nullptr) session->Interrupt();
}

tvmr_status tvmr_session_seed(tvmr_session* session, uint64_t seed) {
  return Guard([&] { Need(session, "session").Seed(seed); });
}

tvmr_status tvmr_session_run(tvmr_session* session) {
  return Guard([&] { Need(session, "session").Run(); });
}

tvmr_status tvmr_session_output_shape(const tvmr_session* session, size_t index, int64_t* shape,
                                      size_t capacity) {
  return Guard([&] {
    const Shape found = Need(session, "session").results().OutputShape(index);
    if (capacity < found.size()) {
      Fail(ErrorKind::kUsage, "The output ", Quote(session->core().outputs()[index].name), " has ",
           found.size(), " axes. Give room for them all, not ", capacity, ".");
    }
    if (!found.empty()) std::copy(found.begin(), found.end(), &Need(shape, "shape"));
  });
}

tvmr_status tvmr_session_get_output(const tvmr_session* session, size_t index, void* data,
                                    size_t capacity, size_t* size) {
  return Guard([&] {
    if (capacity != 0) RequireNonNull(data, "data");
    const Session& results = Need(session, "session").results();
    const size_t copied = results.CopyOutput(index, static_cast<uint8_t*>(data), capacity);
    if (size != nullptr) *size = copied;
  });
}

tvmr_status tvmr_session_output_data(tvmr_session* session, size_t index, const void** data,
                                     size_t* size) {
  return Guard([&] {
    Need(session, "session").results();
    const ByteSpan bytes = session->DenseOutput(index);
    if (data != nullptr) *data = bytes.data;
    if (size != nullptr) *size = bytes.size;
  });
}

tvmr_status tvmr_session_run_with(tvmr_session* session, const void* const* inputs,
                                  const size_t* input_sizes, size_t input_count,
                                  void* const* outputs, const size_t* output_capacities,
                                  size_t output_count) {
  return Guard([&] {
    const Session& core = Need(session, "session").core();
    if (input_count != core.inputs().size() || output_count != core.outputs().size()) {
      Fail(ErrorKind::kUsage, "The model has ", core.inputs().size(), " inputs and ",
           core.outputs().size(), " outputs. Give that many, not ", input_count, " and ",
           output_count, ".");
    }
    if (input_count != 0) {
      RequireNonNull(inputs, "inputs");
      RequireNonNull(input_sizes, "input_sizes");
    }
    if (output_count != 0) {
      RequireNonNull(outputs, "outputs");
      RequireNonNull(output_capacities, "output_capacities");
    }
    // Before the run, which would advance any streaming state.
    for (size_t i = 0; i < output_count; ++i) {
      const TensorInfo& info = core.outputs()[i];
      if (outputs[i] && !core.VariableAxis(i) && output_capacities[i] < info.type.byte_count()) {
        RequireSize(info, output_capacities[i]);
      }
    }
    for (size_t i = 0; i < input_count; ++i) {
      if (inputs[i]) session->SetInput(i, {static_cast<const uint8_t*>(inputs[i]), input_sizes[i]});
    }
    session->Run();
    for (size_t i = 0; i < output_count; ++i) {
      if (outputs[i]) core.CopyOutput(i, static_cast<uint8_t*>(outputs[i]), output_capacities[i]);
    }
  });
}

tvmr_status tvmr_session_bind_input(tvmr_session* session, size_t index, const void* data,
                                    size_t size) {
  return Guard([&] {
    Need(session, "session").BindInput(index, {static_cast<const uint8_t*>(data), size});
  });
}

tvmr_status tvmr_session_bind_output(tvmr_session* session, size_t index, void* data, size_t size) {
  return Guard(
      [&] { Need(session, "session").BindOutput(index, static_cast<uint8_t*>(data), size); });
}

tvmr_status tvmr_session_bind_input_shaped(tvmr_session* session, size_t index, const void* data,
                                           size_t size, const int64_t* shape, size_t rank) {
  return Guard([&] {
    const Shape* given = ShapeOf(session, shape, rank);
    session->BindInput(index, {static_cast<const uint8_t*>(data), size}, given);
  });
}

tvmr_status tvmr_session_bind_output_capacity(tvmr_session* session, size_t index, void* data,
                                              size_t capacity) {
  return Guard([&] {
    Need(session, "session").BindOutputCapacity(index, static_cast<uint8_t*>(data), capacity);
  });
}

tvmr_status tvmr_session_bind_state(tvmr_session* session, size_t output, size_t input) {
  return Guard([&] { Need(session, "session").BindState(output, input); });
}

tvmr_status tvmr_session_reset_state(tvmr_session* session) {
  return Guard([&] { Need(session, "session").ResetState(); });
}
