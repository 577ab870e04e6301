#ifndef TVMDEPLOY_PACKAGE_JSON_H_
#define TVMDEPLOY_PACKAGE_JSON_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tvmdeploy {

// A parsed JSON value. The parser and the accessors throw FormatError.
class Json {
 public:
  static constexpr size_t kMaxBytes = 64 << 20;
  static constexpr size_t kMaxValues = 4 << 20;
  static constexpr int kMaxDepth = 32;

  static Json Parse(std::string_view text);

  bool IsInteger() const { return type_ == Type::kInteger; }
  bool IsString() const { return type_ == Type::kString; }
  bool IsNull() const { return type_ == Type::kOther && string_ == "null"; }

  int64_t AsInteger() const;
  uint64_t AsUnsigned() const;
  double AsNumber() const;
  bool AsBool() const;
  const std::string& AsString() const;
  const std::vector<Json>& AsArray() const;
  // An array that must have `size` items.
  const std::vector<Json>& AsArray(size_t size) const;
  std::vector<std::string> AsStrings() const;
  // An integer in [0, limit). `what` names it in the error.
  size_t AsIndex(size_t limit, const char* what) const;

  // Null if the object has no such key.
  const Json* Find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;
  // The items of a list or the members of an object, and a member's key.
  const std::vector<Json>& children() const { return children_; }
  const std::string& key() const { return key_; }

  // Appends the value as Python's `json.dumps` writes it with sorted keys, no spaces and no
  // needless escapes. A number that is no int64 keeps its spelling.
  void AppendCanonical(std::string& out) const;

 private:
  class Parser;
  // kOther is true, false, null or a number that is no int64.
  enum class Type { kOther, kInteger, kString, kArray, kObject };

  void Expect(Type type, const char* description) const;

  Type type_ = Type::kOther;
  uint32_t position_ = 0;
  int64_t integer_ = 0;
  std::string key_;     // Set on the members of an object.
  std::string string_;  // Also the spelling of a kOther.
  std::vector<Json> children_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_JSON_H_
