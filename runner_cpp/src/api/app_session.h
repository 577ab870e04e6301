#ifndef TVMDEPLOY_API_APP_SESSION_H_
#define TVMDEPLOY_API_APP_SESSION_H_

#include <memory>
#include <string>
#include <vector>

#include "api/environment.h"
#include "runtime/tensor_checks.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// A Session as an application sees it: it carries state from run to run, reports to the log, and
// refuses calls that come in the wrong order.
class AppSession {
 public:
  AppSession(std::shared_ptr<const Environment> environment, std::shared_ptr<const Program> program,
             const SessionOptions& options);

  const Session& core() const { return core_; }
  // As core(), but throws Error unless a run has left outputs to read.
  const Session& results() const;
  const std::shared_ptr<const Environment>& environment() const { return environment_; }

  void SetInput(size_t index, ByteSpan data, const Shape* shape = nullptr);
  // Null memory ends a binding.
  void BindInput(size_t index, ByteSpan data, const Shape* shape = nullptr);
  // The first lays an output out in the shape of its bound, and the second in its true shape.
  void BindOutput(size_t index, uint8_t* data, size_t size);
  void BindOutputCapacity(size_t index, uint8_t* data, size_t capacity);
  void BindState(size_t output, size_t input);
  bool IsState(size_t input) const;
  void ResetState();
  void Run();
  void Interrupt() noexcept { core_.Interrupt(); }
  void Seed(uint64_t seed) { core_.Seed(seed); }
  // An output of the last run in its true shape.
  ByteSpan DenseOutput(size_t index);

 private:
  // An output that is the next run's input. `read` and `written` are swapped between runs. For
  // an open input they are empty, and the output is copied.
  struct State {
    size_t output;
    size_t input;
    Buffer read;
    Buffer written;
    bool is_written_newer = false;
  };

  // The caller's memory for an output whose layout there is not the plan's, so that it is copied.
  struct Delivery {
    uint8_t* data = nullptr;
    size_t capacity = 0;
    Buffer dense;  // For DenseOutput, if the plan lays the output out in the shape of its bound.
  };

  void BindOrDeliver(size_t index, uint8_t* data, size_t size, bool is_direct);
  void Clear(State& state);
  void RefuseStateInput(size_t input) const;
  void RefuseStateOutput(size_t output) const;
  void LogNotes();

  const std::shared_ptr<const Environment> environment_;
  std::vector<State> states_;  // Outlives core_, whose OpenCL buffers may lie over it.
  Session core_;
  std::vector<uint8_t> has_value_;    // For each input.
  std::vector<Delivery> deliveries_;  // For each output.
  bool has_results_ = false;
  bool has_ever_run_ = false;
  size_t logged_notes_ = 0;
};

}  // namespace tvmdeploy

struct tvmr_session : tvmdeploy::AppSession {
  using AppSession::AppSession;

  size_t memory_limit = 0;  // As the options gave it.
  tvmdeploy::Shape given_shape;

  // What tvmr_session_info and tvmr_tensor_info point to.
  std::vector<const char*> methods;
  std::vector<std::string> input_dtypes;
  std::vector<std::string> output_dtypes;
};

#endif  // TVMDEPLOY_API_APP_SESSION_H_
