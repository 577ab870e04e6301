// Most changes to the bytes of JSON break its syntax, and then no plan is read. These keep it.
#include <algorithm>
#include <cctype>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

struct Span {
  size_t start;
  size_t size;
};

// Where the strings, integers, arrays and objects are. Keys are left out.
std::vector<Span> FindValues(const std::string& text) {
  std::vector<Span> values;
  std::vector<size_t> open;
  for (size_t start = 0, end; start < text.size(); start = end) {
    const unsigned char first = text[start];
    end = start + 1;
    if (first == '[' || first == '{') {
      open.push_back(start);
    } else if ((first == ']' || first == '}') && !open.empty()) {
      values.push_back({open.back(), end - open.back()});
      open.pop_back();
    } else if (first == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      if (++end < text.size() && text[end] != ':') values.push_back({start, end - start});
    } else if (first == '-' || std::isdigit(first)) {
      while (std::isdigit(static_cast<unsigned char>(text[end]))) ++end;
      values.push_back({start, end - start});
    }
  }
  return values;
}

std::string NearALimit(std::minstd_rand& random) {
  constexpr int kPowers[] = {0, 0, 0, 1, 2, 3, 6, 20, 30, 31, 32, 38, 40, 62, 63};
  const uint64_t power = uint64_t{1} << kPowers[random() % std::size(kPowers)];
  return std::to_string(static_cast<int64_t>(power + random() % 4 - 2));
}

void ChangeAValue(std::string& text, const std::vector<Span>& values, std::minstd_rand& random) {
  const auto pick = [&] { return values[random() % values.size()]; };
  const Span span = pick();
  const std::string old = text.substr(span.start, span.size);
  const unsigned kind = random() % 8;
  if (kind == 0) {
    text.insert(span.start, old + ",");
  } else if (kind == 1) {
    text.erase(span.start, span.size + (text[span.start + span.size] == ','));
  } else if (kind == 7 && old.size() < 8) {
    // A size is a number, a name or a list, so each may stand for the others.
    const Span other = pick();
    text.replace(span.start, span.size, text.substr(other.start, other.size));
  } else if (old[0] != '"' && old[0] != '[' && old[0] != '{') {
    text.replace(span.start, span.size, NearALimit(random));
  } else {
    Span other = pick();
    for (int tries = 0; tries < 8 && text[other.start] != old[0]; ++tries) other = pick();
    const std::string fresh = text.substr(other.start, other.size);
    // A shape or a name is stated in several places, which must agree.
    const bool everywhere = kind < 4;
    size_t start = everywhere ? text.find(old) : span.start;
    do {
      text.replace(start, old.size(), fresh);
    } while (everywhere && (start = text.find(old, start + fresh.size())) != text.npos);
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  const std::vector<Span> values = FindValues(text);
  if (!values.empty() && random() % 4 != 0) {
    ChangeAValue(text, values, random);
    if (text.size() <= max_size) return std::copy(text.begin(), text.end(), data) - data;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
