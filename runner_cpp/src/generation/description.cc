#include "generation/description.h"

#include "base/text.h"

namespace tvmdeploy {
namespace {

// Far above any model's, and low enough that a generator can reserve room for either.
constexpr size_t kMaxCount = 1 << 24;

size_t ReadCount(const Json& entry, const char* key, size_t most) {
  const int64_t count = entry[key].AsInteger();
  if (count < 1 || count > static_cast<int64_t>(most)) {
    Malformed("its ", key, " of ", count, " is not from 1 to ", most);
  }
  return static_cast<size_t>(count);
}

}  // namespace

const Json* FindValue(const Json& entry, std::string_view key) {
  const Json* value = entry.Find(key);
  return value != nullptr && !value->IsNull() ? value : nullptr;
}

void ReadSampling(const Json& entry, Sampling& sampling) {
  if (const Json* value = FindValue(entry, "temperature")) sampling.temperature = value->AsNumber();
  if (const Json* value = FindValue(entry, "top_k")) sampling.top_k = value->AsInteger();
  if (const Json* value = FindValue(entry, "top_p")) sampling.top_p = value->AsNumber();
}

GenerationDescription ReadGeneration(const Json& entry) {
  GenerationDescription result;
  result.context = ReadCount(entry, "context", kMaxCount);
  result.chunk = ReadCount(entry, "chunk", result.context);
  result.vocabulary = ReadCount(entry, "vocabulary", kMaxCount);
  const auto read_tokens = [&](const char* key, std::vector<Token>& tokens) {
    const Json* list = FindValue(entry, key);
    if (list == nullptr) return;
    for (const Json& token : list->AsArray()) {
      tokens.push_back(static_cast<Token>(token.AsIndex(result.vocabulary, "token")));
    }
  };
  read_tokens("stop_tokens", result.stop_tokens);
  read_tokens("start_tokens", result.start_tokens);
  read_tokens("suppressed_tokens", result.suppressed_tokens);
  read_tokens("suppressed_first_tokens", result.suppressed_first_tokens);
  if (result.start_tokens.size() > result.context) Malformed("its start tokens pass the context");
  if (const Json* sampling = FindValue(entry, "sampling")) ReadSampling(*sampling, result.sampling);
  try {
    result.sampling.Check();
  } catch (const Error&) {
    Malformed("its sampling is out of range");
  }
  if (const Json* source = FindValue(entry, "source")) {
    const std::string_view name = source->AsString();
    if (name != "tokens" && name != "audio") Malformed("the source ", Quote(name), " is unknown");
    result.source = name == "audio" ? Source::kAudio : Source::kTokens;
  }
  if (const Json* files = FindValue(entry, "files")) {
    for (const Json& file : files->children()) {
      result.files.push_back({std::string(file.key()), std::string(file.AsString())});
    }
  }
  return result;
}

}  // namespace tvmdeploy
