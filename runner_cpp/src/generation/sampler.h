#ifndef TVMDEPLOY_GENERATION_SAMPLER_H_
#define TVMDEPLOY_GENERATION_SAMPLER_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/random_bits.h"

namespace tvmdeploy {

using Token = int32_t;

// A view of tokens that someone else owns.
struct Tokens {
  Tokens() = default;
  Tokens(const Token* first, size_t count) : data(first), size(count) {}
  Tokens(const std::vector<Token>& all) : data(all.data()), size(all.size()) {}

  const Token* begin() const { return data; }
  const Token* end() const { return data + size; }

  const Token* data = nullptr;
  size_t size = 0;
};

// Applied in this order, as Hugging Face's transformers does.
struct Sampling {
  // Throws Error if a value is out of range.
  void Check() const;

  double temperature = 0;  // 0 is greedy.
  int64_t top_k = 0;       // 0 is no limit.
  double top_p = 1;
};

// Chooses tokens from logits. It allocates only when it is made, and its arithmetic gives the same
// bits on every CPU. Tokens must be within the vocabulary. Failures are thrown as Error.
class Sampler {
 public:
  explicit Sampler(size_t vocabulary);

  void Seed(uint64_t seed) { random_.Seed(seed); }

  // Each choice starts with one of these, whose logits must stay as they are until it ends.
  void Load(const float* logits);
  void LoadOnly(const float* logits, Tokens allowed);
  void Suppress(Tokens tokens);

  Token Choose(const Sampling& sampling);
  float LogProbability(Token token);

 private:
  void CopyScores();
  // Fills `maxima_` and returns the largest.
  float FindMaxima();
  Token FirstWith(float score) const;
  float KthLargest(size_t k);
  // These fill `weights_` and `sums_`, and return the total.
  double Weigh(float largest, double temperature, float floor);
  double KeepBefore(Token token);
  Token Draw(double total);

  const size_t vocabulary_;
  // These are padded to whole blocks. A block whose sum is 0 has undefined weights.
  const float* scores_ = nullptr;  // The logits themselves, or else `edited_`.
  std::vector<float> edited_, weights_;
  std::vector<float> maxima_, sums_;  // By block.
  RandomBits random_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_GENERATION_SAMPLER_H_
