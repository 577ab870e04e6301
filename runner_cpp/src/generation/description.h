// The typed schema of metadata.generation. docs/formats.md specifies it.
#ifndef TVMDEPLOY_GENERATION_DESCRIPTION_H_
#define TVMDEPLOY_GENERATION_DESCRIPTION_H_

#include <string>
#include <vector>

#include "generation/sampler.h"
#include "package/json.h"

namespace tvmdeploy {

// The values are those of TVMR_SOURCE.
enum class Source { kNone, kTokens, kAudio };

// Every token here is within the vocabulary, and the start tokens fit the context.
struct GenerationDescription {
  struct File {
    std::string name;
    std::string tensor;  // Of mod.params.
  };

  size_t context = 0;
  size_t chunk = 0;
  size_t vocabulary = 0;
  Sampling sampling;
  Source source = Source::kNone;
  std::vector<Token> stop_tokens, start_tokens, suppressed_tokens, suppressed_first_tokens;
  std::vector<File> files;
};

// These throw FormatError.
GenerationDescription ReadGeneration(const Json& entry);
// Replaces the values that `entry` has a key for.
void ReadSampling(const Json& entry, Sampling& sampling);
// Null if the key is absent or its value is null.
const Json* FindValue(const Json& entry, std::string_view key);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_GENERATION_DESCRIPTION_H_
