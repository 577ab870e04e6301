#include <algorithm>
#include <cmath>
#include <thread>

#include "api_support.h"
#include "generation/sampler.h"

namespace tvmdeploy {
namespace {

constexpr int32_t kEndless = 69;  // Evaluating it ends only with a cancel.

tvmr::Generator GeneratorOf(const char* name) {
  return tvmr::Generator(OpenFixture(EnvOf(2), name));
}

tvmr::Tokens Continue(tvmr::Generator& generator, size_t count) {
  tvmr::GenerateOptions options;
  options.max_tokens = count;
  options.ignore_stop_tokens = 1;
  tvmr::Tokens tokens;
  const auto keep = [&](int32_t token) { return tokens.push_back(token), true; };
  CHECK(generator.Generate(options, keep) == TVMR_END_MAX_TOKENS);
  return tokens;
}

TEST(SessionsHaveStateOfTheirOwn) {
  tvmr::Session first = OpenFixture(EnvOf(1), "accumulator.tar");
  tvmr::Session second = first.Share();
  CHECK(RunOn(first, Floats(4, 1)) == Floats(4, 1) && RunOn(first, Floats(4, 2)) == Floats(4, 3));
  CHECK(RunOn(second, Floats(4, 5)) == Floats(4, 5));
}

TEST(AGeneratorDescribesItsPackage) {
  const tvmr::Generator generator = GeneratorOf("language.tar");
  const tvmr::GeneratorInfo info = generator.Info();
  CHECK(info.context == 100 && info.vocabulary == 70 && info.source == TVMR_SOURCE_NONE);
  CHECK(info.stop_token_count == 1 && info.stop_tokens[0] == 68 && info.sampling.top_p == 0.95);
  CHECK(info.file_count == 1 && generator.File(info.files[0]) == R"({"model": "none"})");
  CHECK(Throws("no file 'a'. It has 'tokenizer.json'", [&] { generator.File("a"); }));
  CHECK(Throws("does not generate", [] { GeneratorOf("add_bias.tar"); }));
  CHECK(tvmr_generator_append(generator.get(), nullptr, 1) == TVMR_ERROR_USAGE);
  CHECK(tvmr_generator_reset(nullptr) == TVMR_ERROR_USAGE);
}

TEST(GeneratorsOfOnePackageRunSideBySide) {
  const tvmr::Session session = OpenFixture(EnvOf(2), "speech.tar");
  tvmr::Generator generators[] = {tvmr::Generator(session), tvmr::Generator(session)};
  tvmr::Tokens results[2];
  const auto transcribe = [&](int index) {
    generators[index].EncodeAudio(Floats(4, static_cast<float>(index)).data(), 4);
    results[index] = Continue(generators[index], 50);
  };
  std::thread other(transcribe, 1);
  transcribe(0);
  other.join();
  tvmr::Generator plain = GeneratorOf("language.tar");
  for (int index : {0, 1}) {
    plain.Reset();
    plain.Append({index, index, index, index, 3});
    CHECK(Continue(plain, 50) == results[index]);
  }
}

TEST(ATokenAllocatesNothing) {
  tvmr::Generator generator = GeneratorOf("language.tar");
  generator.Append({1, 2, 3});
  Continue(generator, 2);
  const tvmr_sampling sampling = {0.8, 20, 0.9};
  tvmr::GenerateOptions options;
  options.sampling = &sampling;
  options.ignore_stop_tokens = 1;
  const size_t before = AllocationCount();
  CHECK(generator.Generate(options, [](int32_t) { return true; }) == TVMR_END_CONTEXT_FULL);
  CHECK(AllocationCount() == before);
}

TEST(ACancelEndsExactlyOneCall) {
  tvmr::Generator generator = GeneratorOf("language.tar");
  generator.Append({1, 2});
  const Floats logits = generator.Logits();
  std::thread other([&] { generator.Cancel(); });
  tvmr::Tokens prompt(40, 3);
  prompt.push_back(kEndless);
  const bool was_cancelled = Throws("cancelled", [&] { generator.Append(prompt); });
  other.join();
  CHECK(was_cancelled && generator.History().size() == 2 && generator.Logits() == logits);

  generator.Cancel();
  CHECK(generator.Generate({}, [](int32_t) { return true; }) == TVMR_END_CANCELLED);
  CHECK(generator.Generate({}, [&](int32_t) { return generator.Cancel(), true; }) ==
        TVMR_END_CANCELLED);
  CHECK(generator.History().size() == 3);
  generator.Cancel();
  generator.WithdrawCancel();
  CHECK(Continue(generator, 3).size() == 3);
}

TEST(ACallbackMayThrowButNotChangeItsGenerator) {
  tvmr::Generator generator = GeneratorOf("language.tar");
  generator.Append({1});
  const auto reset = [&](int32_t) { return generator.Reset(), true; };
  CHECK(Throws("may not change", [&] { generator.Generate({}, reset); }));
  CHECK(generator.History().size() == 2 && Continue(generator, 1).size() == 1);
}

TEST(TheSamplerAgreesWithASortOnALargeVocabulary) {
  RandomBits random;
  random.Seed(0);
  Floats logits(150001);
  for (float& logit : logits) logit = static_cast<float>(random.Next() % 20000) / 1000;
  Floats sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  double total = 0;
  for (float logit : logits) total += std::exp(double{logit});
  Sampler sampler(logits.size());
  sampler.Seed(1);
  sampler.Load(logits.data());
  CHECK(sampler.Choose({}) == std::max_element(logits.begin(), logits.end()) - logits.begin());
  CHECK(sampler.Choose({1, 0, 0}) == sampler.Choose({}));
  CHECK(std::abs(sampler.LogProbability(150000) - (logits.back() - std::log(total))) < 1e-5);
  for (const int64_t k : {1, 50, 2344, 2345}) {
    float lowest = sorted[0];
    for (int draw = 0; draw < 6; ++draw)
      lowest = std::min(lowest, logits[sampler.Choose({9, k, 1})]);
    CHECK(lowest >= sorted[k - 1] && lowest <= sorted[k / 4]);
  }
}

}  // namespace
}  // namespace tvmdeploy
