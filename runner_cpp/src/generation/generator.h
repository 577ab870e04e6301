#ifndef TVMDEPLOY_GENERATION_GENERATOR_H_
#define TVMDEPLOY_GENERATION_GENERATOR_H_

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "generation/model.h"

namespace tvmdeploy {

struct GenerateOptions {
  size_t max_tokens = SIZE_MAX;
  // The package's are the defaults.
  std::optional<Sampling> sampling;
  std::optional<Tokens> stop_tokens;
  std::optional<Tokens> allowed_tokens;  // These may be chosen even if the package suppresses them.
};

// The values are those of TVMR_END.
enum class Ending { kStopToken = 1, kMaxTokens, kContextFull, kCancelled };

struct GenerationCosts {
  PhaseCost encode, prefill;
  PhaseCost decode;  // The single tokens of Generate and Score.
};

// A model with its history: every token that was appended or generated. tvm_runner.h describes the
// calls. One thread at a time may make them. Failures are thrown as Error.
class Generator {
 public:
  // Returns whether to go on.
  using TokenHook = std::function<bool(Token)>;

  // `pool` must outlive the generator.
  Generator(const std::shared_ptr<const Program>& program, ThreadPool& pool,
            const SessionOptions& options);

  const GenerativeModel& model() const { return model_; }
  const std::vector<Token>& history() const { return history_; }
  const GenerationCosts& costs() const { return costs_; }
  void ClearCosts(bool times_steps);

  // Pages the decoder in, if it can run without a source. The history must be empty.
  void WarmUp();
  void Encode(Tokens source);
  void Encode(const float* samples, size_t count);
  void Append(Tokens tokens);
  void Score(Tokens tokens, float* log_probabilities);
  Ending Generate(const GenerateOptions& options, const TokenHook& on_token);
  const float* Logits();
  void Rewind(size_t length);
  void Reset();
  void Seed(uint64_t seed) { sampler_.Seed(seed); }

  // Any thread or signal handler may call it. A cancel lasts until it has ended a call.
  void SetCancelled(bool is_cancelled) noexcept { is_cancelled_.store(is_cancelled); }

 private:
  // Runs `action`, and after a failure drops the tokens that it added.
  template <class Action>
  void AllOrNothing(Action action);
  void RequireNotCancelled() const;
  void RequireInVocabulary(Tokens tokens) const;
  void RequireSource(Source kind, size_t count) const;
  void RequireEncoded() const;
  void RequireHistory() const;
  void RequireRoom(Tokens tokens) const;

  void RunEncoder(ByteSpan source, size_t count);
  void Push(Token token, bool is_generated);
  // Brings the cache and the logits up to date with the history.
  void Evaluate(PhaseCost& single_token_cost);
  Token ChooseNext(const GenerateOptions& options);

  std::atomic<bool> is_cancelled_{false};
  GenerativeModel model_;
  const GenerationDescription& description_;
  Sampler sampler_;
  GenerationCosts costs_;
  std::vector<Token> history_;
  std::vector<uint8_t> is_generated_;  // Parallel to the history.
  size_t cached_ = 0;                  // How many of its tokens the cache holds.
  bool has_logits_ = false;            // Those that follow the cached tokens.
  bool is_encoded_ = false;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_GENERATION_GENERATOR_H_
