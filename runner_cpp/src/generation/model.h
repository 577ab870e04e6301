#ifndef TVMDEPLOY_GENERATION_MODEL_H_
#define TVMDEPLOY_GENERATION_MODEL_H_

#include <memory>
#include <vector>

#include "generation/description.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

// What some runs of one method took.
struct PhaseCost {
  int64_t runs = 0;
  int64_t tokens = 0;  // Or samples of audio.
  double ms = 0;
  std::vector<StepCost> steps;  // Empty unless the runs are profiled.
};

// The methods `encode` and `decode` of a package, over one state. It checks that the package is
// what its description says, and leaves the checks of arguments to its caller. Throws Error.
class GenerativeModel {
 public:
  // The options' method is ignored.
  GenerativeModel(const std::shared_ptr<const Program>& program, ThreadPool& pool,
                  SessionOptions options);

  const GenerationDescription& description() const { return description_; }
  const Session& decoder() const { return *decoder_; }
  // Null if there is none.
  const Session* encoder() const { return encoder_.get(); }
  // The lengths that the encoder takes.
  const Dimension& source_range() const { return source_range_; }
  ByteSpan File(std::string_view name) const;

  // `source` holds `count` values of the encoder's input type.
  void Encode(ByteSpan source, size_t count, PhaseCost& cost);
  // Writes at most a chunk of tokens to the cache, from `position` on.
  void Decode(Tokens tokens, size_t position, PhaseCost& cost);
  // For the token after the last Decode's.
  const float* logits() const;

 private:
  void CheckPackage();
  void Run(Session& session, size_t tokens, PhaseCost& cost);

  const GenerationDescription description_;
  std::unique_ptr<Session> encoder_;  // First, because it owns the state that both use.
  std::unique_ptr<Session> decoder_;
  size_t tokens_input_ = 0, position_input_ = 0, source_length_input_ = 0;
  Dimension source_range_ = {"", 0, 0, 0};
  std::vector<int64_t> chunk_;
  std::vector<StepCost> step_costs_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_GENERATION_MODEL_H_
