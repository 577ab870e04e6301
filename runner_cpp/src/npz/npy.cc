#include "npz/npy.h"

#include "base/byte_reader.h"
#include "base/memory.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

constexpr struct {
  char letter;
  DType::Kind kind;
} kKindLetters[] = {
    {'b', DType::kBool},    {'i', DType::kInt},    {'u', DType::kUInt}, {'f', DType::kFloat},
    {'c', DType::kComplex}, {'V', DType::kBFloat},  // numpy saves the bfloat16 of ml_dtypes as two
                                                    // raw bytes.
};

bool IsFloatSize(int64_t bytes) { return bytes == 4 || bytes == 8 || bytes == sizeof(long double); }

bool IsReadable(DType::Kind kind, int64_t bytes) {
  switch (kind) {
    case DType::kBool:
      return bytes == 1;
    case DType::kBFloat:
      return bytes == 2;
    case DType::kFloat:
      return bytes == 2 || IsFloatSize(bytes);
    case DType::kComplex:
      return bytes % 2 == 0 && IsFloatSize(bytes / 2);
    default:
      return bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8;
  }
}

// As in "<f4": byte order, kind, size.
DType ParseDescription(std::string_view text) {
  if (text.size() >= 3 && text.find_first_of("<>|=") == 0) {
    const int64_t bytes = ParseInteger(text.substr(2)).value_or(0);
    for (const auto& known : kKindLetters) {
      if (known.letter == text[1] && IsReadable(known.kind, bytes)) {
        return {known.kind, static_cast<uint8_t>(bytes)};
      }
    }
  }
  Malformed("its dtype ", Quote(text), " is not a numeric type that this device has");
}

// Parses the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class DictionaryParser {
 public:
  explicit DictionaryParser(std::string_view text) : rest_(text) {}

  NpyHeader Parse() {
    NpyHeader header{};
    bool has_dtype = false, has_order = false, has_shape = false;
    Expect("{");
    ParseItems("}", [&] {
      const std::string_view key = ParseString();
      Expect(":");
      if (key == "descr") {
        if (Accept("[")) Malformed("it is a structured array, not a numeric one");
        const std::string_view description = ParseString();
        header.type.dtype = ParseDescription(description);
        header.is_big_endian = description[0] == '>';
        has_dtype = true;
      } else if (key == "fortran_order") {
        header.is_fortran_order = Accept("True");
        if (!header.is_fortran_order) Expect("False");
        has_order = true;
      } else if (key == "shape" && !has_shape) {
        Expect("(");
        ParseItems(")", [&] { header.type.shape.push_back(ParseExtent()); });
        has_shape = true;
      } else {
        Reject();
      }
    });
    if (!has_dtype || !has_order || !has_shape) Reject();
    if (!header.type.IsValid()) Malformed("its shape is too large");
    return header;
  }

 private:
  [[noreturn]] static void Reject() { Malformed("its npy header is damaged"); }

  bool Accept(std::string_view token) {
    while (StartsWith(rest_, " ")) rest_.remove_prefix(1);
    if (!StartsWith(rest_, token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Reject();
  }

  template <class ParseItem>
  void ParseItems(std::string_view closer, ParseItem parse_item) {
    while (!Accept(closer)) {
      parse_item();
      if (!Accept(",")) return Expect(closer);
    }
  }

  std::string_view TakeUpTo(size_t end) {
    if (end == std::string_view::npos) Reject();
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(end);
    return taken;
  }

  std::string_view ParseString() {
    const char* quote = Accept("\"") ? "\"" : "'";
    if (*quote == '\'') Expect(quote);
    const std::string_view text = TakeUpTo(rest_.find(quote));
    Expect(quote);
    return text;
  }

  int64_t ParseExtent() {
    const auto extent = ParseInteger(TakeUpTo(rest_.find_first_not_of("0123456789")));
    if (!extent) Reject();
    Accept("L");  // Python 2 wrote long integers so.
    return *extent;
  }

  std::string_view rest_;
};

}  // namespace

NpyHeader ReadNpyHeader(ByteSpan start_of_file) {
  if (!StartsWith(start_of_file.text(), kMagic)) Malformed("it is not a numpy array");
  ByteReader reader(start_of_file, kMagic.size());
  const auto version = reader.Read<uint8_t>();
  reader.Skip(1);
  if (version < 1 || version > 3) Malformed("its npy version ", version, " is unknown");
  const uint64_t length = version == 1 ? reader.Read<uint16_t>() : reader.Read<uint32_t>();
  const uint64_t size = start_of_file.size - reader.remaining() + length;
  if (size > kMaxNpyHeaderBytes) Malformed("its npy header is over ", kMaxNpyHeaderBytes, " bytes");
  NpyHeader header = DictionaryParser(reader.Take(length).text()).Parse();
  header.size = static_cast<size_t>(size);
  return header;
}

std::string WriteNpyHeader(const TensorType& type) {
  std::string description = type.dtype.bytes == 1 ? "|" : "<";
  for (const auto& known : kKindLetters) {
    if (known.kind == type.dtype.kind) description += known.letter;
  }
  std::string dictionary =
      Concat("{'descr': '", description, type.dtype.bytes, "', 'fortran_order': False, 'shape': (",
             Join(type.shape, [](int64_t extent) { return Concat(extent); }),
             type.shape.size() == 1 ? ",), }" : "), }");
  constexpr size_t kPrefixSize = kMagic.size() + 4;
  const size_t length = RoundUp(kPrefixSize + dictionary.size() + 1, kAlignment) - kPrefixSize;
  dictionary.resize(length - 1, ' ');
  const char version_and_length[] = {1, 0, static_cast<char>(length & 0xff),
                                     static_cast<char>(length >> 8)};
  return Concat(kMagic, std::string_view(version_and_length, 4), dictionary, "\n");
}

}  // namespace tvmdeploy
