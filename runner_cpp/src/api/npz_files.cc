// The C API's inputs from, and outputs to, .npz files.
#include "api/app_session.h"
#include "api/boundary.h"
#include "npz/npz.h"

using namespace tvmdeploy;

tvmr_status tvmr_session_load_inputs(tvmr_session* session, const char* npz_path) {
  return Guard([&] {
    const std::vector<TensorInfo>& inputs = Need(session, "session").core().inputs();
    RequireNonNull(npz_path, "npz_path");
    std::vector<TensorInfo> wanted;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!session->IsState(i)) wanted.push_back(inputs[i]);
    }
    const std::vector<Array> values =
        ReadNpzInputs(npz_path, wanted, session->core().memory_limit());
    for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (session->IsState(i)) continue;
      const Array& value = values[next++];
      session->SetInput(i, value.data.bytes(), &value.shape);
    }
  });
}

tvmr_status tvmr_session_save_outputs(const tvmr_session* session, const char* npz_path) {
  return Guard([&] {
    const Session& results = Need(session, "session").results();
    RequireNonNull(npz_path, "npz_path");
    std::vector<Buffer> values;
    std::vector<NamedArray> arrays;
    for (size_t i = 0; i < results.outputs().size(); ++i) {
      TensorInfo info = results.outputs()[i];
      info.type.shape = results.OutputShape(i);
      const Buffer& value = values.emplace_back(info.type.byte_count());
      results.CopyOutput(i, value.data(), value.size());
      arrays.push_back({info, value.bytes()});
    }
    WriteNpz(npz_path, arrays);
  });
}
