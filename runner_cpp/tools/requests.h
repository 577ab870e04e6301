// The requests of `rtvm --generate`. docs/rtvm.md specifies them, under "Generating".
#ifndef TVMDEPLOY_TOOLS_REQUESTS_H_
#define TVMDEPLOY_TOOLS_REQUESTS_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "generation/description.h"
#include "tvmdeploy/error.h"

namespace tvmdeploy {

struct Request {
  enum class Op { kEncode, kAppend, kGenerate, kScore, kLogits, kRewind, kReset, kReport, kCancel };

  Op op = Op::kReset;
  std::optional<Error> refusal;  // If it has one, nothing else counts.
  std::optional<std::vector<Token>> tokens, stop_tokens, allowed_tokens;
  std::vector<float> samples;
  std::string file;
  size_t max_tokens = SIZE_MAX;
  Sampling sampling;
  std::optional<uint64_t> seed;
  size_t length = 0;
  bool clear = false;
};

class RequestReader {
 public:
  // Fills some of a buffer, and returns how much. 0 is the end.
  using Input = std::function<size_t(char* buffer, size_t capacity)>;

  // Audio of more than `max_samples` is skipped and refused.
  RequestReader(Input input, const Sampling& defaults, size_t max_samples)
      : input_(std::move(input)), defaults_(defaults), max_samples_(max_samples) {}

  // None at the end of the input.
  std::optional<Request> Next();

 private:
  // False at the end of the input.
  bool Fill();
  // Cuts a line that is too long for the parser just past its limit.
  bool ReadLine(std::string& line);
  void ReadSamples(uint64_t count, Request& request);
  void Parse(const Json& entry, Request& request);

  const Input input_;
  const Sampling defaults_;
  const size_t max_samples_;
  char buffer_[16384];
  std::string_view unread_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TOOLS_REQUESTS_H_
