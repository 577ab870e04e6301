#include "requests.h"

#include <algorithm>
#include <new>

#include "base/text.h"

namespace tvmdeploy {
namespace {

using Op = Request::Op;

// In the order of Op. Each key stands between spaces.
constexpr struct {
  std::string_view name, keys;
} kOps[] = {
    {"encode", " tokens samples file "},
    {"append", " tokens "},
    {"generate",
     " max_tokens temperature top_k top_p seed stop_tokens ignore_stop_tokens allowed_tokens "},
    {"score", " tokens "},
    {"logits", ""},
    {"rewind", " length "},
    {"reset", ""},
    {"report", " clear "},
    {"cancel", ""},
};

Op ReadOp(const Json& entry) {
  const std::string_view name = entry["op"].AsString();
  for (const auto& op : kOps) {
    if (op.name != name) continue;
    for (const Json& member : entry.children()) {
      const std::string_view key = member.key();
      if (key == "op" ||
          (key.find(' ') == key.npos && op.keys.find(Concat(" ", key, " ")) != key.npos))
        continue;
      Malformed(Quote(name), " has no key ", Quote(key));
    }
    return static_cast<Op>(&op - kOps);
  }
  Malformed("there is no op ", Quote(name));
}

std::optional<std::vector<Token>> ReadTokens(const Json* list) {
  if (list == nullptr) return std::nullopt;
  std::vector<Token> tokens;
  for (const Json& item : list->AsArray()) {
    tokens.push_back(static_cast<Token>(item.AsInteger()));
    if (tokens.back() == item.AsInteger()) continue;
    Fail(ErrorKind::kBadInput, "The token ", item.AsInteger(),
         " is outside the vocabulary. Use the tokenizer that the package carries.");
  }
  return tokens;
}

size_t ReadSize(const Json& value) {
  return static_cast<size_t>(std::min<uint64_t>(value.AsUnsigned(), SIZE_MAX));
}

void ReadGenerate(const Json& entry, Request& request) {
  ReadSampling(entry, request.sampling);
  if (const Json* most = FindValue(entry, "max_tokens")) request.max_tokens = ReadSize(*most);
  if (const Json* seed = FindValue(entry, "seed")) request.seed = seed->AsUnsigned();
  request.stop_tokens = ReadTokens(FindValue(entry, "stop_tokens"));
  request.allowed_tokens = ReadTokens(FindValue(entry, "allowed_tokens"));
  const Json* ignores = FindValue(entry, "ignore_stop_tokens");
  if (ignores != nullptr && ignores->AsBool()) request.stop_tokens = std::vector<Token>();
}

}  // namespace

bool RequestReader::Fill() {
  if (unread_.empty()) unread_ = {buffer_, input_(buffer_, sizeof(buffer_))};
  return !unread_.empty();
}

bool RequestReader::ReadLine(std::string& line) {
  line.clear();
  while (Fill()) {
    const size_t end = unread_.find('\n');
    line += unread_.substr(0, std::min(end, Json::kMaxBytes + 1 - line.size()));
    unread_.remove_prefix(end == unread_.npos ? unread_.size() : end + 1);
    if (end != unread_.npos) return true;
  }
  return !line.empty();
}

void RequestReader::ReadSamples(uint64_t count, Request& request) {
  const bool fits = count <= max_samples_;
  const uint64_t bytes = std::min(count, UINT64_MAX / sizeof(float)) * sizeof(float);
  for (uint64_t done = 0; done < bytes;) {
    if (!Fill()) Malformed("the input ends within its samples");
    const auto size = static_cast<size_t>(std::min<uint64_t>(unread_.size(), bytes - done));
    if (fits) {
      // It grows as they arrive, since the count may be wrong.
      request.samples.resize(static_cast<size_t>(done + size + sizeof(float) - 1) / sizeof(float));
      unread_.copy(reinterpret_cast<char*>(request.samples.data()) + done, size);
    }
    unread_.remove_prefix(size);
    done += size;
  }
  if (fits) return;
  if (max_samples_ == 0) Fail(ErrorKind::kUsage, "The model takes no audio. Give it tokens.");
  Fail(ErrorKind::kBadInput, "The source has ", count, " samples, and the encoder takes at most ",
       max_samples_, ". Give it a part of that length.");
}

void RequestReader::Parse(const Json& entry, Request& request) {
  // First, so that the next request is found whatever else is wrong with this one.
  const Json* samples = FindValue(entry, "samples");
  if (samples != nullptr) ReadSamples(samples->AsUnsigned(), request);
  request.op = ReadOp(entry);
  request.tokens = ReadTokens(FindValue(entry, "tokens"));
  if (request.op == Op::kEncode) {
    if (const Json* file = FindValue(entry, "file")) request.file = file->AsString();
    if (request.tokens.has_value() + (samples != nullptr) + !request.file.empty() != 1) {
      Malformed("'encode' takes one of 'tokens', 'samples' and 'file'");
    }
  } else if (request.op == Op::kAppend || request.op == Op::kScore) {
    if (!request.tokens) Malformed("it has no 'tokens'");
  } else if (request.op == Op::kGenerate) {
    request.sampling = defaults_;
    ReadGenerate(entry, request);
  } else if (request.op == Op::kRewind) {
    request.length = ReadSize(entry["length"]);
  } else if (const Json* clear = FindValue(entry, "clear")) {
    request.clear = clear->AsBool();
  }
}

std::optional<Request> RequestReader::Next() {
  Request request;
  try {
    std::string line;
    do {
      if (!ReadLine(line)) return std::nullopt;
    } while (line.find_first_not_of(" \t\r") == line.npos);
    Parse(JsonDocument(line), request);
  } catch (const FormatError& error) {
    request.refusal.emplace(ErrorKind::kUsage, Concat("The request is malformed: ", error.what(),
                                                      ". See \"Generating\" in docs/rtvm.md."));
  } catch (const Error& error) {
    request.refusal = error;
  } catch (const std::bad_alloc&) {
    request.refusal.emplace(ErrorKind::kDevice, "The request does not fit in memory. Shorten it.");
  }
  return request;
}

}  // namespace tvmdeploy
