#ifndef TVMDEPLOY_RUNTIME_RANDOM_BITS_H_
#define TVMDEPLOY_RUNTIME_RANDOM_BITS_H_

#include <cstdint>
#include <optional>

namespace tvmdeploy {

// SplitMix64. Without a seed, it takes one from the system when first used.
class RandomBits {
 public:
  void Seed(uint64_t seed) { state_ = seed; }
  // Throws Error.
  uint64_t Next();

 private:
  std::optional<uint64_t> state_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_RANDOM_BITS_H_
