// Input files. The first byte chooses what the rest is: an npz, a bare npy or a bare DEFLATE
// stream. The second chooses the model's dtype, or how much to decompress.
#define ZLIB_CONST
#include <zlib.h>

#include <vector>

#include "base/byte_reader.h"
#include "harness.h"
#include "npz/convert.h"
#include "npz/inflate.h"
#include "npz/npz.h"
#include "npz/zip.h"

namespace tvmdeploy::fuzz {
namespace {

DType ChooseDType(uint8_t choice) {
  constexpr const char* kNames[] = {"float32", "float16", "float64", "bfloat16", "bool",
                                    "int8",    "int16",   "int32",   "int64",    "uint8",
                                    "uint16",  "uint32",  "uint64"};
  return *DType::FromName(kNames[choice % std::size(kNames)]);
}

void CheckNpz(ByteSpan file, DType dtype) {
  // The model takes whatever the file holds, or few files would get as far as their data.
  std::vector<TensorInfo> inputs;
  Attempt([&] {
    for (const ZipMember& member : ReadZip(file)) {
      RequireWithin(member.stored, file);
      TensorInfo& input = inputs.emplace_back();
      input = {std::string(member.name.substr(0, member.name.find('.'))), {dtype, {}}};
      Buffer storage;
      const Shape shape = ReadNpyHeader(member.Read(kMaxNpyHeaderBytes, storage)).type.shape;
      if (TensorType{dtype, shape}.IsValid()) input.type.shape = shape;
      if (input.type.shape.size() == 2) input.axes = {{"rows"}, {"columns", 1, 100}};
    }
  });
  Require(ReadNpzInputs(file, "fuzzed.npz", inputs, 1 << 16).size() == inputs.size(),
          "each input is read");
}

void CheckNpy(ByteSpan file, DType dtype) {
  const NpyHeader header = ReadNpyHeader(file);
  const ByteSpan data = ByteReader(file, header.size).Take(header.type.byte_count());
  const std::vector<uint8_t> exact(data.data, data.data + data.size);
  const TensorType type{dtype, header.type.shape};
  std::vector<uint8_t> converted(type.byte_count());
  ConvertArray(header, exact.data(), dtype, converted.data());
  if (!type.IsValid() || dtype.kind == DType::kBFloat) return;
  Require(ReadNpyHeader(AsBytes(WriteNpyHeader(type))).type == type, "a header reads back");
}

// The two may notice damage at different points, but must agree on content and on whole streams.
void CheckDeflate(ByteSpan compressed, size_t size) {
  std::vector<uint8_t> expected(size);
  z_stream stream{};
  stream.next_in = compressed.data;
  stream.avail_in = static_cast<uInt>(compressed.size);
  stream.next_out = expected.data();
  stream.avail_out = static_cast<uInt>(size);
  Require(inflateInit2(&stream, -MAX_WBITS) == Z_OK, "zlib starts");
  const bool is_whole = inflate(&stream, Z_SYNC_FLUSH) == Z_STREAM_END;
  inflateEnd(&stream);
  expected.resize(size - stream.avail_out);

  std::vector<uint8_t> actual(expected.size());
  try {
    Inflate(compressed, actual.data(), actual.size());
  } catch (const FormatError&) {
    Require(!is_whole, "a stream that zlib reads to its end is accepted");
    return;
  }
  Require(actual == expected, "the content is that which zlib finds");
  if (expected.size() < size) Inflate(compressed, std::vector<uint8_t>(size).data(), size);
}

}  // namespace

void Fuzz(ByteSpan input) {
  ByteReader reader(input);
  const auto layer = reader.Read<uint8_t>() % 3;
  const auto choice = reader.Read<uint8_t>();
  const ByteSpan file = reader.Take(reader.remaining());
  if (layer == 0) CheckNpz(file, ChooseDType(choice));
  if (layer == 1) CheckNpy(file, ChooseDType(choice));
  if (layer == 2) CheckDeflate(file, size_t{choice} * choice + 1);
}

}  // namespace tvmdeploy::fuzz
