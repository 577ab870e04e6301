// Nothing is sorted. The vocabulary is cut into blocks, whose maxima and sums let most passes skip
// most of it, and top-p is done by rejection.

// A fused multiply-add rounds differently, and only some CPUs have one.
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "generation/sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/memory.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr size_t kLanes = 4, kBlock = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Floats Splat(float value) { return Floats{value, value, value, value}; }

Floats LoadAt(const float* address) {
  Floats values;
  std::memcpy(&values, address, sizeof(values));
  return values;
}

void StoreAt(float* address, Floats values) { std::memcpy(address, &values, sizeof(values)); }

Floats Where(Ints mask, Floats values) {
  return reinterpret_cast<Floats>(mask & reinterpret_cast<Ints>(values));
}

Floats Larger(Floats a, Floats b) { return a > b ? a : b; }
float Sum(Floats values) { return (values[0] + values[1]) + (values[2] + values[3]); }

// Smaller powers of two count as 0, which also keeps denormals out.
constexpr float kLowestPower = -100;

// 2 ** x for x from kLowestPower to 0, to 2 parts in 10 million.
Floats Exp2(Floats x) {
  constexpr float kRounder = 12582912;  // Adding 1.5 * 2 ** 23 leaves an integer in the low bits.
  const Floats shifted = x + kRounder;
  const Floats r = (x - (shifted - kRounder)) * 0.69314718f;
  const Floats square = r * r;
  const Floats high = (1.f / 24 + r * (1.f / 120)) + square * (1.f / 720);
  const Floats series = (1.f + r) + square * ((0.5f + r * (1.f / 6)) + square * high);
  const Ints power = reinterpret_cast<Ints>(shifted) - reinterpret_cast<Ints>(Splat(kRounder));
  return series * reinterpret_cast<Floats>((power + 127) << 23);
}

// The position at which the running sum passes `target`, which is left with the remainder.
size_t Locate(const float* weights, size_t count, double& target) {
  size_t last = 0;
  for (size_t index = 0; index < count; ++index) {
    if (weights[index] == 0) continue;
    if (target < weights[index]) return index;
    target -= weights[index];
    last = index;
  }
  return last;  // Only by rounding.
}

float SelectKthLargest(float* values, size_t count, size_t k) {
  std::nth_element(values, values + (count - k), values + count);
  return values[count - k];
}

}  // namespace

void Sampling::Check() const {
  const char* rule = !(temperature >= 0 && temperature < kInfinity) ? "temperature of 0 or more"
                     : top_k < 0                                    ? "top_k of 0 or more"
                     : !(top_p >= 0 && top_p <= 1)                  ? "top_p from 0 to 1"
                                                                    : nullptr;
  if (rule != nullptr) Fail(ErrorKind::kUsage, "Sampling needs a ", rule, ".");
}

Sampler::Sampler(size_t vocabulary)
    : vocabulary_(vocabulary),
      edited_(RoundUp(vocabulary, kBlock), -kInfinity),
      weights_(edited_.size()),
      maxima_(edited_.size() / kBlock),
      sums_(maxima_.size()) {}

void Sampler::CopyScores() {
  if (scores_ != edited_.data()) std::copy_n(scores_, vocabulary_, edited_.begin());
  scores_ = edited_.data();
}

void Sampler::Load(const float* logits) {
  scores_ = logits;
  if (vocabulary_ % kBlock != 0) CopyScores();
}

void Sampler::LoadOnly(const float* logits, Tokens allowed) {
  std::fill(edited_.begin(), edited_.end(), -kInfinity);
  for (Token token : allowed) edited_[token] = logits[token];
  scores_ = edited_.data();
}

void Sampler::Suppress(Tokens tokens) {
  if (tokens.size != 0) CopyScores();
  for (Token token : tokens) edited_[token] = -kInfinity;
}

float Sampler::FindMaxima() {
  Ints is_sound = ~Ints{};
  float largest = -kInfinity;
  for (size_t block = 0; block < maxima_.size(); ++block) {
    const float* scores = &scores_[block * kBlock];
    Floats most = Splat(-kInfinity);
    for (size_t at = 0; at < kBlock; at += 2 * kLanes) {
      const Floats a = LoadAt(scores + at), b = LoadAt(scores + at + kLanes);
      is_sound &= (a < kInfinity) & (b < kInfinity);
      most = Larger(most, Larger(a, b));
    }
    maxima_[block] = std::max(std::max(most[0], most[1]), std::max(most[2], most[3]));
    largest = std::max(largest, maxima_[block]);
  }
  if ((is_sound[0] & is_sound[1] & is_sound[2] & is_sound[3]) == 0) {
    Fail(ErrorKind::kBadInput,
         "The model's logits are NaN or infinite. Find the cause with `tvmdeploy verify`, or "
         "compile it at a higher precision.");
  }
  if (largest == -kInfinity) {
    Fail(ErrorKind::kBadInput,
         "Every token is suppressed or has a logit of minus infinity. Allow other tokens.");
  }
  return largest;
}

Token Sampler::FirstWith(float score) const {
  const size_t block = std::find(maxima_.begin(), maxima_.end(), score) - maxima_.begin();
  const float* found = std::find(scores_ + block * kBlock, scores_ + vocabulary_, score);
  return static_cast<Token>(found - scores_);
}

float Sampler::KthLargest(size_t k) {
  // At least k scores reach the k-th largest of the blocks' maxima.
  float bound = -kInfinity;
  if (k <= maxima_.size()) {
    std::copy(maxima_.begin(), maxima_.end(), weights_.begin());
    bound = SelectKthLargest(weights_.data(), maxima_.size(), k);
  }
  size_t count = 0;
  for (size_t block = 0; block < maxima_.size(); ++block) {
    if (maxima_[block] < bound) continue;
    for (size_t at = block * kBlock; at < (block + 1) * kBlock; ++at) {
      weights_[count] = scores_[at];
      count += scores_[at] >= bound;
    }
  }
  return SelectKthLargest(weights_.data(), count, k);
}

double Sampler::Weigh(float largest, double temperature, float floor) {
  // The bounds keep 0 from meeting infinity.
  const auto scale = static_cast<float>(std::clamp(1.4426950408889634 / temperature, 1e-30, 1e30));
  double total = 0;
  for (size_t block = 0; block < sums_.size(); ++block) {
    sums_[block] = 0;
    if (maxima_[block] < floor) continue;
    const float* scores = &scores_[block * kBlock];
    float* weights = &weights_[block * kBlock];
    Floats sum = {};
    for (size_t at = 0; at < kBlock; at += kLanes) {
      const Floats score = LoadAt(scores + at);
      const Floats power = (score - largest) * scale;
      const Ints counts = (score >= floor) & (power >= kLowestPower);
      const Floats weight = Where(counts, Exp2(Where(counts, power)));
      StoreAt(weights + at, weight);
      sum += weight;
    }
    total += sums_[block] = Sum(sum);
  }
  return total;
}

// Keeps the tokens that have a higher score, or the same score and a lower id.
double Sampler::KeepBefore(Token token) {
  const float pivot = scores_[token];
  double total = 0;
  for (size_t block = 0; block < sums_.size(); ++block) {
    if (maxima_[block] < pivot) sums_[block] = 0;
    if (sums_[block] == 0) continue;
    Floats sum = {};
    for (size_t at = block * kBlock; at < (block + 1) * kBlock; at += kLanes) {
      const Floats score = LoadAt(&scores_[at]);
      const Ints is_earlier = Ints{0, 1, 2, 3} + static_cast<Token>(at) < token;
      const Floats weight =
          Where((score > pivot) | ((score == pivot) & is_earlier), LoadAt(&weights_[at]));
      StoreAt(&weights_[at], weight);
      sum += weight;
    }
    total += sums_[block] = Sum(sum);
  }
  return total;
}

Token Sampler::Draw(double total) {
  double target = static_cast<double>(random_.Next() >> 11) * 0x1p-53 * total;
  const size_t first = Locate(sums_.data(), sums_.size(), target) * kBlock;
  return static_cast<Token>(first + Locate(&weights_[first], kBlock, target));
}

Token Sampler::Choose(const Sampling& sampling) {
  const float largest = FindMaxima();
  if (sampling.temperature == 0) return FirstWith(largest);
  const bool is_limited = sampling.top_k > 0 && sampling.top_k < static_cast<int64_t>(vocabulary_);
  const float floor = is_limited ? KthLargest(static_cast<size_t>(sampling.top_k)) : -kInfinity;
  double total = Weigh(largest, sampling.temperature, floor);
  if (sampling.top_p == 1) return Draw(total);
  // A token is in the nucleus if those before it fall short of top_p. If it is not, they hold the
  // whole nucleus, in the same proportions, so the next draw is among them.
  const double nucleus = sampling.top_p * total;
  while (true) {
    const Token token = Draw(total);
    total = KeepBefore(token);
    if (total < nucleus || total == 0) return token;
  }
}

float Sampler::LogProbability(Token token) {
  const float largest = FindMaxima();
  const double total = Weigh(largest, 1, -kInfinity);
  return scores_[token] - largest - static_cast<float>(std::log(total));
}

}  // namespace tvmdeploy
