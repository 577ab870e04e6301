// The parsers under the sanitizers. What they accept and say is tested through rtvm, from Python.
#include <random>

#include "base/crc32.h"
#include "base/text.h"
#include "harness.h"
#include "npz/convert.h"
#include "npz/inflate.h"
#include "npz/npy.h"
#include "npz/zip.h"
#include "package/json.h"
#include "package/params.h"
#include "package/plan.h"
#include "package/tar.h"
#include "tvmdeploy/package.h"

namespace tvmdeploy {
namespace {

// Parses `original`, then seeded damaged copies, which may fail only with FormatError. Bytes are
// changed among the first `span`.
template <class Parse>
void CheckSurvivesDamage(ByteSpan original, Parse parse, size_t span = SIZE_MAX) {
  constexpr int kRounds = 3000;
  constexpr std::string_view kTelling(
      "\0\xff\x80"
      "0129-,[]{}()'\"\\",
      18);
  parse(original);
  std::mt19937 random(0);
  int refusals = 0;
  for (int round = 0; round < kRounds; ++round) {
    const size_t size = round % 4 == 0 ? 1 + random() % original.size : original.size;
    std::vector<uint8_t> damaged = HeapCopy({original.data, size});
    for (int change = 0; change < round % 4; ++change) {
      damaged[random() % std::min(span, size)] =
          static_cast<uint8_t>(random() % 2 ? random() : kTelling[random() % kTelling.size()]);
    }
    try {
      parse(SpanOf(damaged));
    } catch (const FormatError&) {
      ++refusals;
    }
  }
  CHECK(refusals > kRounds / 5);
}

TEST(Crc32MatchesTheStandardValues) {
  CHECK(Crc32Text(AsBytes("123456789")) == "cbf43926");
  const std::string_view text = "The quick brown fox jumps over the lazy dog";
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    CHECK(Crc32(AsBytes(text.substr(cut)), Crc32(AsBytes(text.substr(0, cut)))) == 0x414fa339);
  }
}

TEST(Crc32IsTheSameByInstructionsByTableAndInShares) {
  std::string text;
  for (uint32_t state = 1; text.size() < 700; state = state * 1664525 + 1013904223) {
    text += static_cast<char>(state >> 24);
  }
  const uint32_t whole = Crc32ByTable(AsBytes(text));
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    const ByteSpan head = AsBytes(std::string_view(text).substr(0, cut));
    const ByteSpan tail = AsBytes(std::string_view(text).substr(cut));
    CHECK(Crc32(head) == Crc32ByTable(head));
    CHECK(Crc32(tail, Crc32(head)) == whole);
    CHECK((Crc32Share(Crc32(head), tail.size) ^ Crc32(tail)) == whole);
  }
}

TEST(JsonValues) {
  const JsonDocument root(
      R"( {"a": [-9223372036854775808, 1.5e+3, null], "\u0062": "\u00e9\ud83d\ude00\n\/"} )");
  CHECK(root["a"].AsArray(3)[0].AsInteger() == INT64_MIN);
  CHECK(root["b"].AsString() == "\xc3\xa9\xf0\x9f\x98\x80\n/");
  CHECK(root.Find("c") == nullptr);
  CHECK(Throws("an integer at byte 30", [&] { root["a"].AsArray()[1].AsInteger(); }));
  CHECK(Throws("an integer", [] { JsonDocument("9223372036854775808").AsInteger(); }));
}

TEST(JsonNumbersAndEscapes) {
  const JsonDocument root(R"([0.95, -12.5E-1, 3, 1e999, 18446744073709551615, "\\", [], "a\tb"])");
  const Json::List items = root.AsArray(8);
  CHECK(items[0].AsNumber() == 0.95 && items[1].AsNumber() == -1.25 && items[2].AsNumber() == 3);
  CHECK(items[3].AsNumber() > 1e308 && items[4].AsUnsigned() == UINT64_MAX);
  CHECK(items[5].AsString() == "\\" && items[6].AsArray().empty() && items[7].AsString() == "a\tb");
  CHECK(Throws("an integer from 0", [&] { items[0].AsUnsigned(); }));
  CHECK(Throws("a number", [] { JsonDocument("null").AsNumber(); }));
}

TEST(JsonSyntaxAndLimits) {
  for (const char* text :
       {"", "[1,]", "{\"a\"}", "{a:1}", "01", "1.", "-", "tru", "\"\\x\"", "\"\\u12\"",
        "\"\\udc00\"", "\"\n\"", "\"\xc0\x80\"", "\"\xed\xa0\x80\"", "NaN"}) {
    CHECK(Throws("it is", [&] { JsonDocument{text}; }));
  }
  const auto nested = [](size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  CHECK(JsonDocument(nested(Json::kMaxDepth)).AsArray().size() == 1);
  CHECK(Throws("nested", [&] { JsonDocument(nested(Json::kMaxDepth + 1)); }));
  CHECK(Throws("larger", [] { JsonDocument(std::string(Json::kMaxBytes + 1, ' ')); }));
}

TEST(DamagedPackages) {
  const std::vector<uint8_t> tar = ReadFixture("add_bias.tar");
  const Package package = Package::FromTar(SpanOf(tar), "add_bias");
  CheckSurvivesDamage(SpanOf(tar), ReadTar, 3 * 512);
  CheckSurvivesDamage(package.params, ReadParams, 256);
  CheckSurvivesDamage(package.manifest, [](ByteSpan bytes) {
    const JsonDocument root(bytes.text());
    const Plan plan = DecodePlan(root["metadata"], nullptr, nullptr,
                                 root["metadata"]["plans"].AsArray(1)[0], root);
    for (const Plan::Step& step : plan.steps) {
      for (size_t argument : step.arguments) {
        const Plan::Tensor& tensor = plan.tensors.at(argument);
        CHECK(tensor.offset + tensor.type.byte_count() <= plan.blocks.at(tensor.block).size);
      }
    }
  });
}

TEST(DamagedZipArchives) {
  for (const char* name : {"stored.npz", "deflated.npz"}) {
    CheckSurvivesDamage(SpanOf(ReadFixture(name)), [](ByteSpan bytes) {
      Buffer storage;
      for (const ZipMember& member : ReadZip(bytes)) member.Read(kMaxNpyHeaderBytes, storage);
    });
  }
}

TEST(DamagedDeflateStreams) {
  const std::vector<uint8_t> archive = ReadFixture("deflated.npz");
  for (const ZipMember& member : ReadZip(SpanOf(archive))) {
    std::vector<uint8_t> content(static_cast<size_t>(member.size));
    CheckSurvivesDamage(member.stored,
                        [&](ByteSpan bytes) { Inflate(bytes, content.data(), content.size()); });
  }
}

// The archive's checksum hides these from a test of whole files.
TEST(DamagedArrays) {
  const std::vector<uint8_t> archive = ReadFixture("stored.npz");
  const auto convert = [](ByteSpan bytes) {
    const NpyHeader header = ReadNpyHeader(bytes);
    if (header.size + header.type.byte_count() != bytes.size) Malformed("its size is wrong");
    for (DType target : {DType{DType::kFloat, 2}, DType{DType::kInt, 8}}) {
      std::vector<uint8_t> converted(header.type.element_count() * target.bytes);
      ConvertArray(header, bytes.data + header.size, target, converted.data());
    }
  };
  for (const ZipMember& member : ReadZip(SpanOf(archive)))
    CheckSurvivesDamage(member.stored, convert, 136);
}

}  // namespace
}  // namespace tvmdeploy
