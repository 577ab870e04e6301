// The C API's descriptions of a session and its tensors.
#include "api/app_session.h"
#include "api/boundary.h"
#include "base/text.h"
#include "runtime/program.h"

namespace tvmdeploy {
namespace {

void Describe(const TensorInfo& tensor, const std::string& dtype, std::optional<size_t> axis,
              tvmr_tensor_info* result) {
  tvmr_tensor_info info = {};
  info.name = tensor.name.c_str();
  info.dtype = dtype.c_str();
  info.rank = tensor.type.shape.size();
  info.shape = tensor.type.shape.data();
  info.size = tensor.type.IsValid() ? tensor.type.byte_count() : 0;
  info.variable_axis = axis ? static_cast<int32_t>(*axis) : -1;
  WriteStruct(&info, sizeof(info), result);
}

void DescribeAxis(const TensorInfo& tensor, size_t axis, tvmr_axis_info* result) {
  RequireIndex("axis", axis, tensor.type.shape.size());
  const int64_t bound = tensor.type.shape[axis];
  tvmr_axis_info info = {0, "", bound, bound, bound};
  if (tensor.is_open()) {
    const Dimension& open = tensor.axes[axis];
    info = {0, open.name.c_str(), open.min, open.max == Dimension::kUnbounded ? -1 : open.max,
            open.typical};
  }
  WriteStruct(&info, sizeof(info), result);
}

size_t Find(const std::vector<TensorInfo>& tensors, const char* kind, const char* name) {
  RequireNonNull(name, "name");
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].name == name) return index;
  }
  const std::string names = Join(tensors, [](const TensorInfo& info) { return Quote(info.name); });
  Fail(ErrorKind::kBadInput, "The model has no ", kind, " ", Quote(name), ". It has ",
       tensors.empty() ? "none" : names, ".");
}

}  // namespace
}  // namespace tvmdeploy

using namespace tvmdeploy;

tvmr_status tvmr_session_get_info(const tvmr_session* session, tvmr_session_info* info) {
  return Guard([&] {
    const Session& core = Need(session, "session").core();
    tvmr_session_info ours = {};
    ours.input_count = core.inputs().size();
    ours.output_count = core.outputs().size();
    ours.device = core.status().device == Device::kCpu ? TVMR_DEVICE_CPU : TVMR_DEVICE_OPENCL;
    ours.threads = session->environment()->pool().threads();
    ours.opencl_device = core.status().opencl_device.c_str();
    ours.fallback_reason = core.status().fallback_reason.c_str();
    ours.manifest = core.program()->package().manifest.text().data();
    ours.manifest_size = core.program()->package().manifest.size;
    ours.module_ms = core.load_times().module_ms;
    ours.graph_ms = core.load_times().graph_ms;
    ours.params_read_ms = core.load_times().params_read_ms;
    ours.params_set_ms = core.load_times().params_set_ms;
    ours.program_ms = core.load_times().program_ms;
    ours.method = core.status().method.c_str();
    ours.variant = core.status().variant.c_str();
    ours.methods = session->methods.data();
    ours.method_count = session->methods.size();
    WriteStruct(&ours, sizeof(ours), info);
  });
}

tvmr_status tvmr_session_input_info(const tvmr_session* session, size_t index,
                                    tvmr_tensor_info* info) {
  return Guard([&] {
    const TensorInfo& input = InfoAt(Need(session, "session").core().inputs(), index);
    std::optional<size_t> first_open;
    for (size_t axis = input.axes.size(); axis-- > 0;) {
      if (!input.axes[axis].name.empty()) first_open = axis;
    }
    Describe(input, session->input_dtypes[index], first_open, info);
  });
}

tvmr_status tvmr_session_output_info(const tvmr_session* session, size_t index,
                                     tvmr_tensor_info* info) {
  return Guard([&] {
    const TensorInfo& output = InfoAt(Need(session, "session").core().outputs(), index);
    Describe(output, session->output_dtypes[index], session->core().VariableAxis(index), info);
  });
}

tvmr_status tvmr_session_input_axis(const tvmr_session* session, size_t index, size_t axis,
                                    tvmr_axis_info* info) {
  return Guard(
      [&] { DescribeAxis(InfoAt(Need(session, "session").core().inputs(), index), axis, info); });
}

tvmr_status tvmr_session_output_axis(const tvmr_session* session, size_t index, size_t axis,
                                     tvmr_axis_info* info) {
  return Guard(
      [&] { DescribeAxis(InfoAt(Need(session, "session").core().outputs(), index), axis, info); });
}

tvmr_status tvmr_session_find_input(const tvmr_session* session, const char* name, size_t* index) {
  return Guard([&] {
    Need(index, "index") = Find(Need(session, "session").core().inputs(), "input", name);
  });
}

tvmr_status tvmr_session_find_output(const tvmr_session* session, const char* name, size_t* index) {
  return Guard([&] {
    Need(index, "index") = Find(Need(session, "session").core().outputs(), "output", name);
  });
}
