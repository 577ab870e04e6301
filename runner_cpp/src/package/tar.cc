#include "package/tar.h"

#include <algorithm>
#include <optional>

#include "base/byte_reader.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

constexpr size_t kBlockSize = 512;

struct Field {
  size_t offset;
  size_t size;
};
constexpr Field kName{0, 100}, kSize{124, 12}, kChecksum{148, 8}, kMagic{257, 6}, kPrefix{345, 155};
constexpr size_t kTypeOffset = 156;

// What an extended header says about the entry after it.
struct Overrides {
  std::optional<std::string> path;
  std::optional<uint64_t> size;
};

std::string_view UpToNul(std::string_view text) { return text.substr(0, text.find('\0')); }

std::string_view TextField(ByteSpan header, Field field) {
  return UpToNul(header.text().substr(field.offset, field.size));
}

// Octal digits, or big-endian binary after a 0x80 byte.
uint64_t NumberField(ByteSpan header, Field field) {
  const uint8_t* digit = header.data + field.offset;
  const uint8_t* end = digit + field.size;
  uint64_t value = 0;
  if (*digit == 0x80) {
    while (++digit != end) {
      if (value >> 56 != 0) Malformed("an entry is too large");
      value = value << 8 | *digit;
    }
    return value;
  }
  while (digit != end && *digit == ' ') ++digit;
  for (; digit != end && *digit >= '0' && *digit <= '7'; ++digit) value = value * 8 + *digit - '0';
  return value;
}

bool HasValidChecksum(ByteSpan header) {
  uint64_t sum = 0;
  for (size_t i = 0; i < kBlockSize; ++i) {
    const bool in_checksum = i >= kChecksum.offset && i < kChecksum.offset + kChecksum.size;
    sum += in_checksum ? ' ' : header.data[i];
  }
  return sum == NumberField(header, kChecksum);
}

// Each record is "<length> <key>=<value>\n", and its length counts all of it.
void ReadPaxRecords(std::string_view records, Overrides& overrides) {
  while (!records.empty()) {
    const size_t space = records.find(' ');
    const auto length = static_cast<uint64_t>(ParseInteger(records.substr(0, space)).value_or(0));
    if (space == std::string_view::npos || length < space + 2 || length > records.size()) {
      Malformed("an extended header is damaged");
    }
    const auto record = records.substr(space + 1, static_cast<size_t>(length) - space - 2);
    if (StartsWith(record, "path=")) overrides.path = record.substr(5);
    if (StartsWith(record, "size=")) overrides.size = ParseInteger(record.substr(5)).value_or(-1);
    records.remove_prefix(static_cast<size_t>(length));
  }
}

std::string SafePath(ByteSpan header, const Overrides& overrides) {
  std::string path(TextField(header, kName));
  // GNU's format, whose magic is "ustar ", keeps other things where the prefix would be.
  if (TextField(header, kMagic) == "ustar" && !TextField(header, kPrefix).empty()) {
    path = Concat(TextField(header, kPrefix), "/", path);
  }
  if (overrides.path) path = *overrides.path;
  if (StartsWith(path, "/") || Concat("/", path, "/").find("/../") != std::string::npos) {
    Malformed("its entry ", Quote(path), " escapes the archive's folder");
  }
  size_t start = 0;
  while (path.compare(start, 2, "./") == 0) start += 2;
  return path.substr(start);
}

}  // namespace

std::map<std::string, ByteSpan> ReadTar(ByteSpan tar) {
  if (tar.size < kBlockSize || !HasValidChecksum({tar.data, kBlockSize})) {
    Malformed(StartsWith(tar.text(), "\x1f\x8b") ? "it is compressed, and a package is a plain tar"
                                                 : "it is not a tar archive");
  }
  std::map<std::string, ByteSpan> files;
  ByteReader reader(tar);
  Overrides overrides;
  for (size_t entries = 0;; ++entries) {
    const ByteSpan header = reader.Take(kBlockSize);
    if (std::all_of(header.data, header.data + kBlockSize, [](uint8_t b) { return b == 0; })) break;
    if (entries == kMaxTarEntries) Malformed("it has more than ", kMaxTarEntries, " entries");
    if (!HasValidChecksum(header)) Malformed("the header of entry ", entries + 1, " is damaged");
    const ByteSpan content = reader.Take(overrides.size.value_or(NumberField(header, kSize)));
    reader.Skip((kBlockSize - content.size % kBlockSize) % kBlockSize);

    const uint8_t type = header.data[kTypeOffset];
    if (type == 'x') {
      ReadPaxRecords(content.text(), overrides);
    } else if (type == 'L') {  // A GNU long name.
      overrides.path = UpToNul(content.text());
    } else if (type != 'g') {  // Global pax records say nothing that matters here.
      const std::string path = SafePath(header, overrides);
      overrides = {};
      if (type == '5') continue;  // A folder.
      if (type != '0' && type != '\0') {
        Malformed("its entry ", Quote(path), " is a link or a special file");
      }
      if (!files.emplace(path, content).second) Malformed("it holds ", Quote(path), " twice");
    }
  }
  return files;
}

}  // namespace tvmdeploy
