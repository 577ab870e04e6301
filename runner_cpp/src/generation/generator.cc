#include "generation/generator.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "base/stopwatch.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

SessionOptions WithCancel(SessionOptions options, const std::atomic<bool>& cancel) {
  options.cancel = &cancel;
  return options;
}

// Each run reads all the weights, so the fewest runs are best, and even ones leave no slow tail.
size_t NextChunk(size_t left, size_t most) {
  constexpr size_t kWholeTiles = 16;
  const size_t runs = (left + most - 1) / most;
  return std::min({RoundUp((left + runs - 1) / runs, kWholeTiles), most, left});
}

template <class Element>
ByteSpan BytesOf(const Element* values, size_t count) {
  return {reinterpret_cast<const uint8_t*>(values), count * sizeof(Element)};
}

}  // namespace

Generator::Generator(const std::shared_ptr<const Program>& program, ThreadPool& pool,
                     const SessionOptions& options)
    : model_(program, pool, WithCancel(options, is_cancelled_)),
      description_(model_.description()),
      sampler_(description_.vocabulary) {
  history_.reserve(description_.context);
  is_generated_.reserve(description_.context);
}

void Generator::ClearCosts(bool times_steps) {
  costs_ = {};
  if (!times_steps) return;
  if (const Session* encoder = model_.encoder())
    costs_.encode.steps.resize(encoder->steps().size());
  costs_.prefill.steps.resize(model_.decoder().steps().size());
  costs_.decode.steps = costs_.prefill.steps;
}

template <class Action>
void Generator::AllOrNothing(Action action) {
  const size_t length = history_.size();
  try {
    RequireNotCancelled();
    action();
  } catch (...) {
    Rewind(std::min(length, history_.size()));
    try {
      throw;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInterrupted) throw;
      SetCancelled(false);
      Fail(ErrorKind::kInterrupted, "The call was cancelled.");
    }
  }
}

void Generator::RequireNotCancelled() const {
  if (is_cancelled_.load()) Fail(ErrorKind::kInterrupted);
}

void Generator::RequireInVocabulary(Tokens tokens) const {
  for (Token token : tokens) {
    if (token >= 0 && static_cast<size_t>(token) < description_.vocabulary) continue;
    Fail(ErrorKind::kBadInput, "The token ", token, " is outside the vocabulary of ",
         description_.vocabulary, ". Use the tokenizer that the package carries.");
  }
}

void Generator::RequireSource(Source kind, size_t count) const {
  if (description_.source == Source::kNone) {
    Fail(ErrorKind::kUsage, "The model has no encoder. Append the prompt instead.");
  }
  const bool is_audio = description_.source == Source::kAudio;
  if (kind != description_.source) {
    Fail(ErrorKind::kUsage, "The model's encoder takes ",
         is_audio ? "audio, not tokens." : "tokens, not audio.");
  }
  Dimension range = model_.source_range();
  range.min = is_audio ? 1 : std::max<int64_t>(range.min, 1);  // Short audio is padded.
  if (count > static_cast<size_t>(range.max) || count < static_cast<size_t>(range.min)) {
    Fail(ErrorKind::kBadInput, "The source has ", count, is_audio ? " samples" : " tokens",
         ", and the encoder takes ", range.range_text(), ". Give it a part of that length.");
  }
}

void Generator::RequireEncoded() const {
  if (description_.source != Source::kNone && !is_encoded_) {
    Fail(ErrorKind::kUsage, "The model has an encoder. Encode a source first.");
  }
}

void Generator::RequireHistory() const {
  RequireEncoded();
  if (history_.empty()) Fail(ErrorKind::kUsage, "The history is empty. Append a token first.");
}

void Generator::RequireRoom(Tokens tokens) const {
  const size_t held = history_.size();
  if (tokens.size > description_.context - held) {
    Fail(ErrorKind::kBadInput, "The prompt has ", held + tokens.size, " tokens",
         held != 0 ? Concat(", with the ", held, " of the history") : "",
         ", and the context holds ", description_.context,
         ". Shorten it, or compile the model with a larger --context.");
  }
  RequireInVocabulary(tokens);
}

void Generator::WarmUp() {
  if (description_.source != Source::kNone) return;
  const Token token = 0;
  PhaseCost ignored;
  model_.Decode({&token, 1}, 0, ignored);
}

void Generator::Encode(Tokens source) {
  RequireSource(Source::kTokens, source.size);
  RequireInVocabulary(source);
  const std::vector<int64_t> wide(source.begin(), source.end());
  RunEncoder(BytesOf(wide.data(), wide.size()), wide.size());
}

void Generator::Encode(const float* samples, size_t count) {
  RequireSource(Source::kAudio, count);
  if (!std::all_of(samples, samples + count, [](float sample) { return std::isfinite(sample); })) {
    Fail(ErrorKind::kBadInput,
         "The audio has a NaN or infinite sample. Give float32 from -1 to 1.");
  }
  const auto least = static_cast<size_t>(model_.source_range().min);
  if (count >= least) return RunEncoder(BytesOf(samples, count), count);
  std::vector<float> padded(least);
  std::copy_n(samples, count, padded.begin());
  RunEncoder(BytesOf(padded.data(), least), count);
}

void Generator::RunEncoder(ByteSpan source, size_t count) {
  Reset();
  AllOrNothing([&] { model_.Encode(source, count, costs_.encode); });
  is_encoded_ = true;
  for (Token token : description_.start_tokens) Push(token, false);
}

void Generator::Push(Token token, bool is_generated) {
  history_.push_back(token);
  is_generated_.push_back(is_generated);
}

void Generator::Evaluate(PhaseCost& single_token_cost) {
  const size_t length = history_.size();
  if (cached_ == length && has_logits_) return;
  has_logits_ = false;
  cached_ = std::min(cached_, length - 1);  // Only a run gives logits.
  PhaseCost& cost = length - cached_ == 1 ? single_token_cost : costs_.prefill;
  while (cached_ < length) {
    const size_t count = NextChunk(length - cached_, description_.chunk);
    model_.Decode({&history_[cached_], count}, cached_, cost);
    cached_ += count;
  }
  has_logits_ = true;
}

void Generator::Append(Tokens tokens) {
  RequireEncoded();
  RequireRoom(tokens);
  AllOrNothing([&] {
    for (Token token : tokens) Push(token, false);
    if (tokens.size != 0) Evaluate(costs_.prefill);
  });
}

void Generator::Score(Tokens tokens, float* log_probabilities) {
  RequireHistory();
  RequireRoom(tokens);
  AllOrNothing([&] {
    for (Token token : tokens) {
      Evaluate(costs_.decode);
      sampler_.Load(model_.logits());
      *log_probabilities++ = sampler_.LogProbability(token);
      Push(token, false);
    }
  });
}

const float* Generator::Logits() {
  RequireHistory();
  AllOrNothing([&] { Evaluate(costs_.prefill); });
  return model_.logits();
}

Token Generator::ChooseNext(const GenerateOptions& options) {
  RequireNotCancelled();
  const bool is_first = !is_generated_.back();
  Evaluate(is_first ? costs_.prefill : costs_.decode);
  const Stopwatch stopwatch;
  if (options.allowed_tokens) {
    sampler_.LoadOnly(model_.logits(), *options.allowed_tokens);
  } else {
    sampler_.Load(model_.logits());
    sampler_.Suppress(description_.suppressed_tokens);
    if (is_first) sampler_.Suppress(description_.suppressed_first_tokens);
  }
  const Token token = sampler_.Choose(options.sampling.value_or(description_.sampling));
  (is_first ? costs_.prefill : costs_.decode).ms += stopwatch.ElapsedMs();
  return token;
}

Ending Generator::Generate(const GenerateOptions& options, const TokenHook& on_token) {
  const Tokens stops = options.stop_tokens.value_or(description_.stop_tokens);
  RequireInVocabulary(stops);
  RequireInVocabulary(options.allowed_tokens.value_or(Tokens()));
  if (options.sampling) options.sampling->Check();
  RequireHistory();
  // A cancel during the last token was meant for this call, whatever else ends it.
  const auto end_with = [&](Ending ending) {
    SetCancelled(false);
    return ending;
  };
  for (size_t count = 0; count < options.max_tokens; ++count) {
    if (history_.size() == description_.context) return end_with(Ending::kContextFull);
    try {
      Push(ChooseNext(options), true);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInterrupted) throw;
      return end_with(Ending::kCancelled);
    }
    const Token token = history_.back();
    const bool goes_on = on_token(token);
    if (std::count(stops.begin(), stops.end(), token) != 0) return end_with(Ending::kStopToken);
    if (!goes_on) return end_with(Ending::kCancelled);
  }
  return end_with(Ending::kMaxTokens);
}

void Generator::Rewind(size_t length) {
  if (length > history_.size()) {
    Fail(ErrorKind::kBadInput, "Cannot keep ", length, " tokens of a history of ", history_.size(),
         ". Rewind to at most that length.");
  }
  history_.resize(length);
  is_generated_.resize(length);
  has_logits_ &= cached_ <= length;
  cached_ = std::min(cached_, length);
}

void Generator::Reset() {
  Rewind(0);
  is_encoded_ = false;
}

}  // namespace tvmdeploy
