#include "package/json.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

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
  explicit Parser(std::string_view text) : text_(text) {}

  Json ParseDocument() {
    if (text_.size() > kMaxBytes) Malformed("it is larger than ", kMaxBytes, " bytes");
    Json root;
    ParseValue(root, 1);
    if (position_ != text_.size()) Reject("the end of the text");
    return root;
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

  // Also skips the space on both sides.
  void ParseValue(Json& value, int depth) {
    if (++value_count_ > kMaxValues) Malformed("it has more than ", kMaxValues, " values");
    SkipSpace();
    value.position_ = static_cast<uint32_t>(position_);
    if (Accept("{")) {
      value.type_ = Type::kObject;
      ParseChildren(value, "}", depth);
    } else if (Accept("[")) {
      value.type_ = Type::kArray;
      ParseChildren(value, "]", depth);
    } else if (Peek() == '"') {
      value.type_ = Type::kString;
      value.string_ = ParseString();
    } else if (!Accept("true") && !Accept("false") && !Accept("null")) {
      ParseNumber(value);
    }
    if (value.type_ == Type::kOther) {
      value.string_ = text_.substr(value.position_, position_ - value.position_);
    }
    SkipSpace();
  }

  void ParseChildren(Json& parent, const char* closer, int depth) {
    if (depth > kMaxDepth) Malformed("it is nested more than ", kMaxDepth, " deep");
    SkipSpace();
    if (Accept(closer)) return;
    parent.children_.reserve(4);  // Most containers in a plan are this small.
    do {
      Json& child = parent.children_.emplace_back();
      if (parent.type_ == Type::kObject) {
        SkipSpace();
        child.key_ = ParseString();
        SkipSpace();
        if (!Accept(":")) Reject("a colon");
      }
      ParseValue(child, depth + 1);
    } while (Accept(","));
    if (!Accept(closer)) Reject("a comma or a closing bracket");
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

  std::string ParseString() {
    if (!Accept("\"")) Reject("a string");
    std::string result;
    while (!Accept("\"")) {
      if (Accept("\\")) {
        AppendUtf8(ParseEscape(), result);
        continue;
      }
      const size_t length = Utf8Length(text_.substr(position_));
      if (length == 0 || static_cast<uint8_t>(Peek()) < 0x20) Reject("UTF-8 text");
      result += text_.substr(position_, length);
      position_ += length;
    }
    return result;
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
    const std::string_view digits = text_.substr(position_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) Reject("four hex digits");
    position_ += 4;
    return unit;
  }

  std::string_view text_;
  size_t position_ = 0;
  size_t value_count_ = 0;
};

Json Json::Parse(std::string_view text) { return Parser(text).ParseDocument(); }

void Json::Expect(Type type, const char* description) const {
  if (type_ != type) Malformed("expected ", description, " at byte ", position_);
}

int64_t Json::AsInteger() const {
  Expect(Type::kInteger, "an integer");
  return integer_;
}

uint64_t Json::AsUnsigned() const {
  if (IsInteger() && integer_ >= 0) return integer_;
  uint64_t value = 0;
  const char* end = string_.data() + string_.size();
  const auto result = std::from_chars(string_.data(), end, value);
  if (type_ != Type::kOther || result.ec != std::errc() || result.ptr != end) {
    Malformed("expected an integer from 0 to ", UINT64_MAX, " at byte ", position_);
  }
  return value;
}

double Json::AsNumber() const {
  if (IsInteger()) return static_cast<double>(integer_);
  if (type_ != Type::kOther || string_[0] > '9') Malformed("expected a number at byte ", position_);
  // atof takes the decimal point from the application's locale, so it gets a number without one.
  const size_t mark = std::min(string_.find_first_of("eE"), string_.size());
  const size_t point = std::min(string_.find('.'), mark);
  const std::string fraction = point < mark ? string_.substr(point + 1, mark - point - 1) : "";
  const int64_t exponent =
      mark < string_.size() ? std::strtoll(&string_[mark + 1], nullptr, 10) : 0;
  const int64_t shifted =
      std::max<int64_t>(exponent, INT32_MIN) - static_cast<int64_t>(fraction.size());
  return std::atof(Concat(string_.substr(0, point), fraction, "e", shifted).c_str());
}

bool Json::AsBool() const {
  if (type_ != Type::kOther || (string_ != "true" && string_ != "false")) {
    Malformed("expected true or false at byte ", position_);
  }
  return string_ == "true";
}

const std::string& Json::AsString() const {
  Expect(Type::kString, "a string");
  return string_;
}

const std::vector<Json>& Json::AsArray() const {
  Expect(Type::kArray, "a list");
  return children_;
}

const std::vector<Json>& Json::AsArray(size_t size) const {
  if (AsArray().size() != size) {
    Malformed("the list at byte ", position_, " has ", children_.size(), " items, not ", size);
  }
  return children_;
}

std::vector<std::string> Json::AsStrings() const {
  std::vector<std::string> strings;
  for (const Json& item : AsArray()) strings.push_back(item.AsString());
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
  for (const Json& child : children_) {
    if (child.key_ == key) return &child;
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
    out += string_;
  } else if (type_ == Type::kString) {
    AppendString(string_, out);
  } else if (type_ == Type::kInteger) {
    char digits[20];
    out.append(digits, std::to_chars(digits, digits + sizeof(digits), integer_).ptr - digits);
  } else if (type_ == Type::kArray) {
    out += '[';
    for (const Json& item : children_) {
      if (&item != children_.data()) out += ',';
      item.AppendCanonical(out);
    }
    out += ']';
  } else {
    std::vector<const Json*> members;
    members.reserve(children_.size());
    for (const Json& member : children_) members.push_back(&member);
    const auto precedes = [](const Json* a, const Json* b) { return a->key_ < b->key_; };
    // Less code than std::sort.
    std::make_heap(members.begin(), members.end(), precedes);
    std::sort_heap(members.begin(), members.end(), precedes);
    out += '{';
    for (const Json* member : members) {
      if (member != members[0]) out += ',';
      AppendString(member->key_, out);
      out += ':';
      member->AppendCanonical(out);
    }
    out += '}';
  }
}

}  // namespace tvmdeploy
