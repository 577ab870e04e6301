#ifndef TVMDEPLOY_RUNTIME_GENERATOR_H_
#define TVMDEPLOY_RUNTIME_GENERATOR_H_

#include <cstdint>
#include <optional>

namespace tvmdeploy {

// SplitMix64, for __random steps. Without a seed, it takes one from the system when first used.
class Generator {
 public:
  void Seed(uint64_t seed) { state_ = seed; }
  // Throws Error.
  uint64_t Next();

 private:
  std::optional<uint64_t> state_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_GENERATOR_H_
