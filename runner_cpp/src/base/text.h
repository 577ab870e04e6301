// Builds messages without iostreams, which would double the size of a static runner.
#ifndef TVMDEPLOY_BASE_TEXT_H_
#define TVMDEPLOY_BASE_TEXT_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tvmdeploy/error.h"

namespace tvmdeploy {

// An argument of Concat: text or an integer. It only points to its text, since hundreds of calls
// would otherwise each hold the code that finds a string's bytes and length.
class TextPiece {
 public:
  TextPiece(const std::string_view& text) : kind_(kView), view_(&text) {}
  TextPiece(const std::string& text) : kind_(kString), string_(&text) {}
  TextPiece(const char* text) : kind_(kCharacters), characters_(text) {}
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  TextPiece(Integer value)
      : kind_(std::is_signed_v<Integer> ? kSigned : kUnsigned),
        number_(static_cast<uint64_t>(value)) {}

  void AppendTo(std::string& out) const;

 private:
  enum Kind : size_t { kCharacters, kString, kView, kSigned, kUnsigned } kind_;
  union {
    const char* characters_;
    const std::string* string_;
    const std::string_view* view_;
    uint64_t number_;
  };
};

std::string ConcatPieces(std::initializer_list<TextPiece> pieces);
[[noreturn]] void ThrowError(ErrorKind kind, std::initializer_list<TextPiece> pieces);

template <class... Pieces>
std::string Concat(const Pieces&... pieces) {
  return ConcatPieces({TextPiece(pieces)...});
}

template <class... Pieces>
[[noreturn]] void Fail(ErrorKind kind, const Pieces&... pieces) {
  ThrowError(kind, {TextPiece(pieces)...});
}

// What a parser throws: only the reason. Its caller knows the file and the remedy, and turns this
// into an Error.
class FormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[noreturn]] void ThrowFormatError(std::initializer_list<TextPiece> pieces);

template <class... Pieces>
[[noreturn]] void Malformed(const Pieces&... pieces) {
  ThrowFormatError({TextPiece(pieces)...});
}

// Joins `describe(item)` for each item with ", ".
template <class Items, class Describe>
std::string Join(const Items& items, Describe describe) {
  std::string joined;
  const char* separator = "";
  for (const auto& item : items) {
    joined += separator;
    joined += describe(item);
    separator = ", ";
  }
  return joined;
}

// Escapes control characters and invalid UTF-8, so that a name from a file is safe to print.
std::string Printable(std::string_view text);
// Printable, cut to a readable length, in single quotes.
std::string Quote(std::string_view text);
// As in "'a', 'b'".
std::string QuoteAll(const std::vector<std::string>& names);

bool Contains(const std::vector<std::string>& names, std::string_view name);

// The length of the UTF-8 character that `text` starts with, or 0 if there is no valid one.
size_t Utf8Length(std::string_view text);

// Accepts only a whole decimal number that fits.
std::optional<int64_t> ParseInteger(std::string_view text);

inline bool StartsWith(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

inline bool EndsWith(std::string_view text, std::string_view suffix) {
  return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_TEXT_H_
