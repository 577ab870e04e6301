// metadata.generation, the requests of `rtvm --generate`, and the sampler. The samples of a request
// are the logits for the requests after it.
#include <algorithm>
#include <cmath>

#include "harness.h"
#include "requests.h"

namespace tvmdeploy::fuzz {
namespace {

void CheckDescription(const GenerationDescription& found) {
  Require(0 < found.chunk && found.chunk <= found.context, "a chunk fits the context");
  for (const auto* tokens : {&found.stop_tokens, &found.start_tokens, &found.suppressed_tokens,
                             &found.suppressed_first_tokens}) {
    for (Token token : *tokens) {
      Require(static_cast<size_t>(token) < found.vocabulary, "a token is within the vocabulary");
    }
  }
}

void CheckSample(const std::vector<float>& logits, const Request& request) {
  request.sampling.Check();
  Sampler sampler(logits.size());
  sampler.Seed(request.seed.value_or(0));
  sampler.Load(logits.data());
  const Token token = sampler.Choose(request.sampling);
  const float chosen = logits.at(token);
  const auto better =
      std::count_if(logits.begin(), logits.end(), [&](float x) { return x > chosen; });
  Require(std::isfinite(chosen) && sampler.LogProbability(token) <= 0, "a sample is possible");
  Require(request.sampling.top_k == 0 || better < request.sampling.top_k, "it is among the top k");
}

}  // namespace

void Fuzz(ByteSpan input) {
  std::string_view unread = input.text();
  Attempt([&] { CheckDescription(ReadGeneration(JsonDocument(unread))); });
  const auto read_a_little = [&](char* buffer, size_t) {
    const size_t size = unread.copy(buffer, 7);
    unread.remove_prefix(size);
    return size;
  };
  RequestReader reader(read_a_little, {}, 500);
  std::vector<float> logits = {0};
  while (const std::optional<Request> request = reader.Next()) {
    Attempt([&] {
      if (request->refusal) throw *request->refusal;
      if (!request->samples.empty()) logits = request->samples;
      if (request->op == Request::Op::kGenerate) CheckSample(logits, *request);
    });
  }
}

}  // namespace tvmdeploy::fuzz
