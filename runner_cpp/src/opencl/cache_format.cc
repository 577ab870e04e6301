#include "opencl/cache_format.h"

#include "base/byte_reader.h"
#include "base/crc32.h"
#include "base/text.h"

namespace tvmdeploy::cl {
namespace {

constexpr std::string_view kMagic = "TVMDPROG";
constexpr uint32_t kVersion = 1;
constexpr size_t kChecksumOffset = kMagic.size() + sizeof(kVersion);
constexpr size_t kHeaderBytes = kChecksumOffset + sizeof(uint32_t);

constexpr struct {
  std::string CacheKey::* value;
  const char* mismatch;
} kFields[] = {
    {&CacheKey::device, "another device"},
    {&CacheKey::driver, "another driver"},
    {&CacheKey::options, "other build options"},
    {&CacheKey::source, "other kernels"},
    {&CacheKey::launches, "other work-group shapes"},
};

template <class Number>
void AppendNumber(std::string& out, Number number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void AppendField(std::string& out, std::string_view field) {
  AppendNumber<uint64_t>(out, field.size());
  out += field;
}

ByteSpan TakeField(ByteReader& reader) {
  if (reader.remaining() >= sizeof(uint64_t)) {
    const auto size = reader.Read<uint64_t>();
    if (size <= reader.remaining()) return reader.Take(size);
  }
  Malformed("is damaged");
}

}  // namespace

std::string EncodeCache(const CacheKey& key, ByteSpan binary) {
  std::string body;
  for (const auto& field : kFields) AppendField(body, key.*field.value);
  AppendField(body, binary.text());
  std::string header(kMagic);
  AppendNumber(header, kVersion);
  AppendNumber(header, Crc32(AsBytes(body)));
  return header + body;
}

ByteSpan DecodeCache(const CacheKey& key, ByteSpan file) {
  if (file.size < kHeaderBytes) Malformed("is damaged");
  if (!StartsWith(file.text(), kMagic) ||
      LoadUnaligned<uint32_t>(file.data + kMagic.size()) != kVersion) {
    Malformed("is in another format");
  }
  const ByteSpan body{file.data + kHeaderBytes, file.size - kHeaderBytes};
  if (Crc32(body) != LoadUnaligned<uint32_t>(file.data + kChecksumOffset)) Malformed("is damaged");
  ByteReader reader(body);
  for (const auto& field : kFields) {
    if (TakeField(reader).text() != key.*field.value) Malformed("was made for ", field.mismatch);
  }
  const ByteSpan binary = TakeField(reader);
  if (binary.size == 0 || reader.remaining() != 0) Malformed("is damaged");
  return binary;
}

}  // namespace tvmdeploy::cl
