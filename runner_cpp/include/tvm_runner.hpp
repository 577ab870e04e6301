// A header-only C++17 wrapper over tvm_runner.h, which states what each call does, who owns what,
// and which threads may call. Failures are thrown as tvmr::Error.
#ifndef TVM_RUNNER_HPP_
#define TVM_RUNNER_HPP_

#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tvm_runner.h"

namespace tvmr {

class Error : public std::runtime_error {
 public:
  Error(tvmr_status status, const char* message) : std::runtime_error(message), status_(status) {}

  tvmr_status status() const { return status_; }

 private:
  tvmr_status status_;
};

namespace detail {

inline void Check(tvmr_status status) {
  if (status != TVMR_OK) throw Error(status, tvmr_last_error());
}

template <class Struct>
struct Sized : Struct {
  Sized() : Struct() { this->struct_size = sizeof(Struct); }
};

struct Release {
  void operator()(tvmr_env* env) const { tvmr_env_release(env); }
  void operator()(tvmr_session* session) const { tvmr_session_release(session); }
  void operator()(tvmr_generator* generator) const { tvmr_generator_release(generator); }
};

}  // namespace detail

// The C structs, zeroed and with struct_size set.
using EnvOptions = detail::Sized<tvmr_env_options>;
using SessionOptions = detail::Sized<tvmr_session_options>;
using SessionInfo = detail::Sized<tvmr_session_info>;
using TensorInfo = detail::Sized<tvmr_tensor_info>;
using AxisInfo = detail::Sized<tvmr_axis_info>;
using GeneratorInfo = detail::Sized<tvmr_generator_info>;
using GenerateOptions = detail::Sized<tvmr_generate_options>;

class Env {
 public:
  explicit Env(const EnvOptions& options = {}) {
    tvmr_env* env = nullptr;
    detail::Check(tvmr_env_create(&options, &env));
    env_.reset(env);
  }

  tvmr_env* get() const { return env_.get(); }

 private:
  std::unique_ptr<tvmr_env, detail::Release> env_;
};

class Session {
 public:
  static Session Open(const Env& env, const std::string& path, const SessionOptions& options = {}) {
    return Session(tvmr_session_open, env.get(), path.c_str(), &options);
  }
  static Session OpenMemory(const Env& env, const void* tar, size_t size,
                            const SessionOptions& options = {}) {
    return Session(tvmr_session_open_memory, env.get(), tar, size, &options);
  }
  static Session OpenFd(const Env& env, int fd, int64_t offset, int64_t size,
                        const SessionOptions& options = {}) {
    return Session(tvmr_session_open_fd, env.get(), fd, offset, size, &options);
  }

  // Another session on the same weights and code.
  Session Share(const char* method = nullptr, const char* variant = nullptr) const {
    return Session(tvmr_session_share, get(), method, variant);
  }

  tvmr_session* get() const { return session_.get(); }

  SessionInfo Info() const { return Fetch<SessionInfo>(tvmr_session_get_info); }
  TensorInfo InputInfo(size_t index) const {
    return Fetch<TensorInfo>(tvmr_session_input_info, index);
  }
  TensorInfo OutputInfo(size_t index) const {
    return Fetch<TensorInfo>(tvmr_session_output_info, index);
  }
  AxisInfo InputAxis(size_t index, size_t axis) const {
    return Fetch<AxisInfo>(tvmr_session_input_axis, index, axis);
  }
  AxisInfo OutputAxis(size_t index, size_t axis) const {
    return Fetch<AxisInfo>(tvmr_session_output_axis, index, axis);
  }
  size_t FindInput(const std::string& name) const {
    return Fetch<size_t>(tvmr_session_find_input, name.c_str());
  }
  size_t FindOutput(const std::string& name) const {
    return Fetch<size_t>(tvmr_session_find_output, name.c_str());
  }

  void SetInput(size_t index, const void* data, size_t size) {
    detail::Check(tvmr_session_set_input(get(), index, data, size));
  }
  template <class Element>
  void SetInput(size_t index, const std::vector<Element>& values) {
    SetInput(index, values.data(), values.size() * sizeof(Element));
  }
  void SetInput(size_t index, const void* data, size_t size, const std::vector<int64_t>& shape) {
    detail::Check(
        tvmr_session_set_input_shaped(get(), index, data, size, shape.data(), shape.size()));
  }
  template <class Element>
  void SetInput(size_t index, const std::vector<Element>& values,
                const std::vector<int64_t>& shape) {
    SetInput(index, values.data(), values.size() * sizeof(Element), shape);
  }

  void Run() { detail::Check(tvmr_session_run(get())); }
  void Interrupt() const noexcept { tvmr_session_interrupt(get()); }
  void Seed(uint64_t seed) { detail::Check(tvmr_session_seed(get(), seed)); }

  std::vector<int64_t> OutputShape(size_t index) const {
    std::vector<int64_t> shape(OutputInfo(index).rank);
    detail::Check(tvmr_session_output_shape(get(), index, shape.data(), shape.size()));
    return shape;
  }
  size_t OutputSize(size_t index) const {
    return Fetch<size_t>(tvmr_session_output_data, index, nullptr);
  }
  const void* OutputData(size_t index) const {
    const void* data = nullptr;
    Fetch<size_t>(tvmr_session_output_data, index, &data);
    return data;
  }
  // Returns the number of bytes copied.
  size_t GetOutput(size_t index, void* data, size_t capacity) const {
    return Fetch<size_t>(tvmr_session_get_output, index, data, capacity);
  }
  // The bytes are not converted, so Element has to match the output's dtype.
  template <class Element>
  std::vector<Element> GetOutput(size_t index) const {
    std::vector<Element> values(OutputSize(index) / sizeof(Element));
    GetOutput(index, values.data(), values.size() * sizeof(Element));
    return values;
  }

  void BindInput(size_t index, const void* data, size_t size) {
    detail::Check(tvmr_session_bind_input(get(), index, data, size));
  }
  void BindOutput(size_t index, void* data, size_t size) {
    detail::Check(tvmr_session_bind_output(get(), index, data, size));
  }
  void BindInput(size_t index, const void* data, size_t size, const std::vector<int64_t>& shape) {
    detail::Check(
        tvmr_session_bind_input_shaped(get(), index, data, size, shape.data(), shape.size()));
  }
  void BindOutputCapacity(size_t index, void* data, size_t capacity) {
    detail::Check(tvmr_session_bind_output_capacity(get(), index, data, capacity));
  }
  void BindState(size_t output, size_t input) {
    detail::Check(tvmr_session_bind_state(get(), output, input));
  }
  void ResetState() { detail::Check(tvmr_session_reset_state(get())); }

  void LoadInputs(const std::string& npz_path) {
    detail::Check(tvmr_session_load_inputs(get(), npz_path.c_str()));
  }
  void SaveOutputs(const std::string& npz_path) const {
    detail::Check(tvmr_session_save_outputs(get(), npz_path.c_str()));
  }

 private:
  template <class Function, class Source, class... Arguments>
  Session(Function open, Source* source, Arguments... arguments) {
    tvmr_session* session = nullptr;
    detail::Check(open(source, arguments..., &session));
    session_.reset(session);
  }

  template <class Result, class Function, class... Arguments>
  Result Fetch(Function function, Arguments... arguments) const {
    Result result{};
    detail::Check(function(get(), arguments..., &result));
    return result;
  }

  std::unique_ptr<tvmr_session, detail::Release> session_;
};

using Tokens = std::vector<int32_t>;

class Generator {
 public:
  explicit Generator(const Session& loaded) {
    tvmr_generator* generator = nullptr;
    detail::Check(tvmr_generator_create(loaded.get(), &generator));
    generator_.reset(generator);
  }

  tvmr_generator* get() const { return generator_.get(); }

  GeneratorInfo Info() const {
    GeneratorInfo info;
    detail::Check(tvmr_generator_get_info(get(), &info));
    return info;
  }
  std::string_view File(const std::string& name) const {
    const void* data = nullptr;
    size_t size = 0;
    detail::Check(tvmr_generator_file(get(), name.c_str(), &data, &size));
    return {static_cast<const char*>(data), size};
  }

  void EncodeTokens(const Tokens& tokens) {
    detail::Check(tvmr_generator_encode_tokens(get(), tokens.data(), tokens.size()));
  }
  void EncodeAudio(const float* samples, size_t count) {
    detail::Check(tvmr_generator_encode_audio(get(), samples, count));
  }
  void Append(const Tokens& tokens) {
    detail::Check(tvmr_generator_append(get(), tokens.data(), tokens.size()));
  }
  std::vector<float> Score(const Tokens& tokens) {
    std::vector<float> scores(tokens.size());
    detail::Check(tvmr_generator_score(get(), tokens.data(), tokens.size(), scores.data()));
    return scores;
  }
  // `on_token(int32_t)` returns whether to go on, and what it throws is thrown from here. The
  // result is a TVMR_END.
  template <class OnToken>
  int32_t Generate(const GenerateOptions& options, OnToken on_token) {
    struct Call {
      OnToken& on_token;
      std::exception_ptr failure;
    } call{on_token, nullptr};
    const tvmr_token_callback callback = [](void* user_data, int32_t token) -> int32_t {
      try {
        return !static_cast<Call*>(user_data)->on_token(token);
      } catch (...) {
        static_cast<Call*>(user_data)->failure = std::current_exception();
        return 1;
      }
    };
    int32_t end = 0;
    detail::Check(tvmr_generator_generate(get(), &options, callback, &call, &end));
    if (call.failure) std::rethrow_exception(call.failure);
    return end;
  }
  std::vector<float> Logits() {
    const float* logits = nullptr;
    detail::Check(tvmr_generator_logits(get(), &logits));
    return {logits, logits + Info().vocabulary};
  }
  Tokens History() const {
    const int32_t* tokens = nullptr;
    size_t count = 0;
    detail::Check(tvmr_generator_history(get(), &tokens, &count));
    return {tokens, tokens + count};
  }

  void Rewind(size_t length) { detail::Check(tvmr_generator_rewind(get(), length)); }
  void Reset() { detail::Check(tvmr_generator_reset(get())); }
  void Seed(uint64_t seed) { detail::Check(tvmr_generator_seed(get(), seed)); }
  void Cancel() const noexcept { tvmr_generator_cancel(get()); }
  void WithdrawCancel() const noexcept { tvmr_generator_withdraw_cancel(get()); }

 private:
  std::unique_ptr<tvmr_generator, detail::Release> generator_;
};

}  // namespace tvmr

#endif  // TVM_RUNNER_HPP_
