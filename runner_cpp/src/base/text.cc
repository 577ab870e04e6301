#include "base/text.h"

#include <charconv>
#include <cstdio>

namespace tvmdeploy {

void TextPiece::AppendTo(std::string& out) const {
  if (kind_ == kCharacters) {
    out += characters_;
  } else if (kind_ == kString) {
    out += *string_;
  } else if (kind_ == kView) {
    out += *view_;
  } else {
    out +=
        kind_ == kSigned ? std::to_string(static_cast<int64_t>(number_)) : std::to_string(number_);
  }
}

std::string ConcatPieces(std::initializer_list<TextPiece> pieces) {
  std::string text;
  for (const TextPiece& piece : pieces) piece.AppendTo(text);
  return text;
}

void ThrowError(ErrorKind kind, std::initializer_list<TextPiece> pieces) {
  throw Error(kind, ConcatPieces(pieces));
}

void ThrowFormatError(std::initializer_list<TextPiece> pieces) {
  throw FormatError(ConcatPieces(pieces));
}

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    size_t length = Utf8Length(text);
    if (length == 0 || first < 0x20 || first == 0x7f) {
      char escape[5];
      std::snprintf(escape, sizeof(escape), "\\x%02x", first);
      printable += escape;
      length = 1;
    } else {
      printable += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return printable;
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxLength = 512;
  return Concat("'", Printable(text.substr(0, kMaxLength)),
                text.size() > kMaxLength ? "...'" : "'");
}

size_t Utf8Length(std::string_view text) {
  if (text.empty()) return 0;
  const auto first = static_cast<uint8_t>(text[0]);
  if (first < 0x80) return 1;
  if (first < 0xc0 || first >= 0xf8) return 0;
  const size_t length = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t code = first & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr uint32_t kSmallestOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kSmallestOfLength[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}

std::optional<int64_t> ParseInteger(std::string_view text) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

std::string QuoteAll(const std::vector<std::string>& names) { return Join(names, Quote); }

bool Contains(const std::vector<std::string>& names, std::string_view name) {
  for (const std::string& each : names) {
    if (each == name) return true;
  }
  return false;
}

}  // namespace tvmdeploy
