// What the harnesses share. docs/fuzzing.md describes them.
#ifndef TVMDEPLOY_FUZZ_HARNESS_H_
#define TVMDEPLOY_FUZZ_HARNESS_H_

#include <cstdio>
#include <cstdlib>

#include "base/text.h"
#include "tvmdeploy/bytes.h"

namespace tvmdeploy::fuzz {

// Each harness defines this. A FormatError or Error is a refusal; any other exception is a finding.
void Fuzz(ByteSpan input);

inline void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "Broken promise: %s\n", promise);
  std::abort();
}

inline void RequireWithin(ByteSpan part, ByteSpan whole) {
  const auto offset = static_cast<size_t>(part.data - whole.data);
  Require(offset <= whole.size && part.size <= whole.size - offset, "a span lies within its file");
}

// Stops unless ASan allows every byte to be read.
void RequireReadable(ByteSpan bytes);

// Runs one parser, which may refuse.
template <class Parse>
void Attempt(Parse parse) {
  const auto check = [](std::string_view message) {
    Require(!message.empty() && message.find_first_of("\n\r\x1b") == message.npos,
            "a refusal is one printable line");
  };
  try {
    parse();
  } catch (const FormatError& error) {
    check(error.what());
  } catch (const Error& error) {
    check(error.what());
  }
}

}  // namespace tvmdeploy::fuzz

#endif  // TVMDEPLOY_FUZZ_HARNESS_H_
