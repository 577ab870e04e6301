#include "package/json.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "base/text.h"

namespace tvmdeploy {
namespace {

void AppendUtf8(uint32_t code, std::string& out) {
  const int continuations = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr uint32_t kLeadBits[] = {0, 0xc0, 0xe0, 0xf0};
  out += static_cast<char>(kLeadBits[continuations] | code >> (6 * continuations));
  for (int i = continuations - 1; i >= 0; --i) {
    out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
  }
}

void AppendString(std::string_view text, std::string& out) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  out += '"';
  for (const char c : text) {
    if (static_cast<uint8_t>(c) >= 0x20 && c != '"' && c != '\\') {
      out += c;
    } else if (const size_t index = kEscaped.find(c); index != std::string_view::npos) {
      out += {'\\', "\"\\bfnrt"[index]};
    } else {
      out += {'\\', 'u', '0', '0', "01"[c >> 4], "0123456789abcdef"[c & 15]};
    }
  }
  out += '"';
}

}  // namespace

class Json::Parser {
 public:
  Parser(std::string_view text, JsonDocument& document) : text_(text), document_(document) {}

  void ParseDocument() {
    if (text_.size() > kMaxBytes) Malformed("it is larger than ", kMaxBytes, " bytes");
    // Every value but the top one comes after one of these characters.
    size_t most = 0;
    for (const char c : text_) most += c == ',' || c == '[' || c == '{';
    most = std::min(most, kMaxValues);
    document_.values_.reset(new Json[most]);
    open_end_ = document_.values_.get();
    closed_ = open_end_ + most;
    ParseValue(document_, 1);
    if (position_ != text_.size()) Reject("the end of the text");
  }

 private:
  [[noreturn]] void Reject(const char* expected) const {
    if (position_ == text_.size()) Malformed("it is truncated");
    Malformed("it is not JSON: expected ", expected, " at byte ", position_);
  }

  char Peek() const { return position_ < text_.size() ? text_[position_] : '\0'; }

  bool Accept(std::string_view token) {
    if (Peek() != token[0] || !StartsWith(text_.substr(position_), token)) return false;
    position_ += token.size();
    return true;
  }

  void SkipSpace() {
    while (Peek() == ' ' || Peek() == '\n' || Peek() == '\r' || Peek() == '\t') ++position_;
  }

  static void SetText(Json& value, std::string_view text) {
    value.text_ = text.data();
    value.size_ = static_cast<uint32_t>(text.size());
  }

  // Also skips the space on both sides.
  void ParseValue(Json& value, int depth) {
    if (++value_count_ > kMaxValues) Malformed("it has more than ", kMaxValues, " values");
    SkipSpace();
    value.type_ = Type::kOther;
    value.position_ = static_cast<uint32_t>(position_);
    if (Accept("{")) {
      value.type_ = Type::kObject;
      ParseChildren(value, "}", depth);
    } else if (Accept("[")) {
      value.type_ = Type::kArray;
      ParseChildren(value, "]", depth);
    } else if (Peek() == '"') {
      value.type_ = Type::kString;
      SetText(value, ParseString());
    } else if (!Accept("true") && !Accept("false") && !Accept("null")) {
      ParseNumber(value);
    }
    if (value.type_ == Type::kOther) {
      SetText(value, text_.substr(value.position_, position_ - value.position_));
    }
    SkipSpace();
  }

  void ParseChildren(Json& parent, const char* closer, int depth) {
    if (depth > kMaxDepth) Malformed("it is nested more than ", kMaxDepth, " deep");
    SkipSpace();
    if (Accept(closer)) return;
    Json* const first = open_end_;
    do {
      Json& child = *open_end_++ = {};
      if (parent.type_ == Type::kObject) {
        SkipSpace();
        const std::string_view key = ParseString();
        child.key_ = key.data();
        child.key_size_ = static_cast<uint32_t>(key.size());
        SkipSpace();
        if (!Accept(":")) Reject("a colon");
      }
      ParseValue(child, depth + 1);
    } while (Accept(","));
    if (!Accept(closer)) Reject("a comma or a closing bracket");
    parent.size_ = static_cast<uint32_t>(open_end_ - first);
    parent.children_ = closed_ -= parent.size_;
    std::memmove(closed_, first, parent.size_ * sizeof(Json));
    open_end_ = first;
  }

  void SkipDigits() {
    const size_t start = position_;
    while (Peek() >= '0' && Peek() <= '9') ++position_;
    if (position_ == start) Reject("a value");
  }

  void ParseNumber(Json& value) {
    const size_t start = position_;
    Accept("-");
    if (!Accept("0")) SkipDigits();
    if (Accept(".")) SkipDigits();
    if (Accept("e") || Accept("E")) {
      if (!Accept("+")) Accept("-");
      SkipDigits();
    }
    if (const auto integer = ParseInteger(text_.substr(start, position_ - start))) {
      value.type_ = Type::kInteger;
      value.integer_ = *integer;
    }
  }

  // Up to a quote or a backslash.
  std::string_view ParsePlainText() {
    const size_t start = position_;
    while (Peek() != '"' && Peek() != '\\') {
      const auto first = static_cast<uint8_t>(Peek());
      const size_t length = first < 0x80 ? first >= 0x20 : Utf8Length(text_.substr(position_));
      if (length == 0) Reject("UTF-8 text");
      position_ += length;
    }
    return {text_.data() + start, position_ - start};
  }

  std::string_view ParseString() {
    if (!Accept("\"")) Reject("a string");
    const std::string_view plain = ParsePlainText();
    if (Accept("\"")) return plain;
    std::string& all = document_.unescaped_;
    // No string is longer than its spelling, so the earlier ones never move.
    if (all.empty()) all.reserve(text_.size());
    const size_t start = all.size();
    all += plain;
    while (Accept("\\")) {
      AppendUtf8(ParseEscape(), all);
      all += ParsePlainText();
    }
    ++position_;
    return {all.data() + start, all.size() - start};
  }

  uint32_t ParseEscape() {
    if (!Accept("u")) {
      const size_t index = std::string_view("\"\\/bfnrt").find(Peek());
      if (index == std::string_view::npos) Reject("an escape");
      ++position_;
      return "\"\\/\b\f\n\r\t"[index];
    }
    const uint32_t first = ParseCodeUnit();
    if (first < 0xd800 || first >= 0xe000) return first;
    const uint32_t second = first < 0xdc00 && Accept("\\u") ? ParseCodeUnit() : 0;
    if (second < 0xdc00 || second >= 0xe000) Reject("a surrogate pair");
    return 0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00);
  }

  uint32_t ParseCodeUnit() {
    uint32_t unit = 0;
    for (int count = 0; count < 4; ++count, ++position_) {
      const size_t index = std::string_view("0123456789abcdefABCDEF").find(Peek());
      if (index == std::string_view::npos) Reject("four hex digits");
      unit = unit << 4 | static_cast<uint32_t>(index < 16 ? index : index - 6);
    }
    return unit;
  }

  std::string_view text_;
  JsonDocument& document_;
  // The children of unclosed lists fill the block from its start, and the others from its end.
  Json* open_end_ = nullptr;
  Json* closed_ = nullptr;
  size_t position_ = 0;
  size_t value_count_ = 0;
};

JsonDocument::JsonDocument(std::string_view text) : Json() { Parser(text, *this).ParseDocument(); }

void Json::Expect(Type type, const char* description) const {
  if (type_ != type) Malformed("expected ", description, " at byte ", position_);
}

int64_t Json::AsInteger() const {
  Expect(Type::kInteger, "an integer");
  return integer_;
}

uint64_t Json::AsUnsigned() const {
  if (IsInteger() && integer_ >= 0) return integer_;
  if (type_ == Type::kOther) {
    uint64_t value = 0;
    const auto result = std::from_chars(text_, text_ + size_, value);
    if (result.ec == std::errc() && result.ptr == text_ + size_) return value;
  }
  Malformed("expected an integer from 0 to ", UINT64_MAX, " at byte ", position_);
}

double Json::AsNumber() const {
  if (IsInteger()) return static_cast<double>(integer_);
  if (type_ != Type::kOther || text_[0] > '9') Malformed("expected a number at byte ", position_);
  // atof takes the decimal point from the application's locale, so it gets a number without one.
  const std::string all(text());
  const size_t mark = std::min(all.find_first_of("eE"), all.size());
  const size_t point = std::min(all.find('.'), mark);
  const std::string fraction = point < mark ? all.substr(point + 1, mark - point - 1) : "";
  const int64_t exponent = mark < all.size() ? std::strtoll(&all[mark + 1], nullptr, 10) : 0;
  const int64_t shifted =
      std::max<int64_t>(exponent, INT32_MIN) - static_cast<int64_t>(fraction.size());
  return std::atof(Concat(all.substr(0, point), fraction, "e", shifted).c_str());
}

bool Json::AsBool() const {
  if (type_ != Type::kOther || (text() != "true" && text() != "false")) {
    Malformed("expected true or false at byte ", position_);
  }
  return text() == "true";
}

std::string_view Json::AsString() const {
  Expect(Type::kString, "a string");
  return text();
}

Json::List Json::AsArray() const {
  Expect(Type::kArray, "a list");
  return children();
}

Json::List Json::AsArray(size_t size) const {
  if (AsArray().size() != size) {
    Malformed("the list at byte ", position_, " has ", size_, " items, not ", size);
  }
  return children();
}

std::vector<std::string> Json::AsStrings() const {
  std::vector<std::string> strings;
  for (const Json& item : AsArray()) strings.emplace_back(item.AsString());
  return strings;
}

size_t Json::AsIndex(size_t limit, const char* what) const {
  if (AsInteger() < 0 || static_cast<uint64_t>(integer_) >= limit) {
    Malformed(what, " ", integer_, " at byte ", position_, " is out of range");
  }
  return static_cast<size_t>(integer_);
}

const Json* Json::Find(std::string_view key) const {
  Expect(Type::kObject, "an object");
  for (const Json& child : children()) {
    if (child.key() == key) return &child;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* child = Find(key);
  if (child == nullptr) Malformed("the object at byte ", position_, " has no key ", Quote(key));
  return *child;
}

void Json::AppendCanonical(std::string& out) const {
  if (type_ == Type::kOther) {
    out += text();
  } else if (type_ == Type::kString) {
    AppendString(text(), out);
  } else if (type_ == Type::kInteger) {
    char digits[20];
    out.append(digits, std::to_chars(digits, digits + sizeof(digits), integer_).ptr - digits);
  } else if (type_ == Type::kArray) {
    out += '[';
    for (const Json& item : children()) {
      if (&item != children_) out += ',';
      item.AppendCanonical(out);
    }
    out += ']';
  } else {
    std::vector<const Json*> members;
    members.reserve(size_);
    for (const Json& member : children()) members.push_back(&member);
    const auto precedes = [](const Json* a, const Json* b) { return a->key() < b->key(); };
    // Less code than std::sort.
    std::make_heap(members.begin(), members.end(), precedes);
    std::sort_heap(members.begin(), members.end(), precedes);
    out += '{';
    for (const Json* member : members) {
      if (member != members[0]) out += ',';
      AppendString(member->key(), out);
      out += ':';
      member->AppendCanonical(out);
    }
    out += '}';
  }
}

}  // namespace tvmdeploy
