#ifndef TVMDEPLOY_PACKAGE_JSON_H_
#define TVMDEPLOY_PACKAGE_JSON_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tvmdeploy {

// A value of a JsonDocument. The parser and the accessors throw FormatError.
class Json {
 public:
  class List {
   public:
    List(const Json* first, size_t size) : first_(first), size_(size) {}

    const Json* begin() const { return first_; }
    const Json* end() const { return first_ + size_; }
    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    const Json& operator[](size_t index) const { return first_[index]; }

   private:
    const Json* first_;
    size_t size_;
  };

  static constexpr size_t kMaxBytes = 64 << 20;
  static constexpr size_t kMaxValues = 4 << 20;
  static constexpr int kMaxDepth = 32;

  bool IsInteger() const { return type_ == Type::kInteger; }
  bool IsString() const { return type_ == Type::kString; }
  bool IsNull() const { return type_ == Type::kOther && text() == "null"; }

  int64_t AsInteger() const;
  uint64_t AsUnsigned() const;
  double AsNumber() const;
  bool AsBool() const;
  std::string_view AsString() const;
  List AsArray() const;
  // An array that must have `size` items.
  List AsArray(size_t size) const;
  std::vector<std::string> AsStrings() const;
  // An integer in [0, limit). `what` names it in the error.
  size_t AsIndex(size_t limit, const char* what) const;

  // Null if the object has no such key.
  const Json* Find(std::string_view key) const;
  const Json& operator[](std::string_view key) const;
  // The items of a list or the members of an object, and a member's key.
  List children() const {
    return type_ >= Type::kArray ? List(children_, size_) : List(nullptr, 0);
  }
  std::string_view key() const { return {key_, key_size_}; }

  // Appends the value as Python's `json.dumps` writes it with sorted keys, no spaces and no
  // needless escapes. A number that is no int64 keeps its spelling.
  void AppendCanonical(std::string& out) const;

 private:
  friend class JsonDocument;
  class Parser;
  // kOther is true, false, null or a number that is no int64.
  enum class Type { kOther, kInteger, kString, kArray, kObject };

  void Expect(Type type, const char* description) const;
  // Of a string, or the spelling of a kOther.
  std::string_view text() const { return {text_, size_}; }

  // They have no defaults, so that a document's spare room is never touched.
  Type type_;
  uint32_t position_;
  uint32_t size_;  // Of the text or the children.
  uint32_t key_size_;
  const char* key_;  // For the members of an object.
  union {
    int64_t integer_;
    const char* text_;
    const Json* children_;
  };
};

// The top value, which owns the others. They point into the text, which must outlive it.
class JsonDocument : public Json {
 public:
  explicit JsonDocument(std::string_view text);
  JsonDocument(const JsonDocument&) = delete;

 private:
  friend class Json::Parser;

  // One block goes back to the system when it is freed, which many small ones would not.
  std::unique_ptr<Json[]> values_;
  std::string unescaped_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_JSON_H_
