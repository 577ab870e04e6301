#include "base/crc32.h"

#include <cstdio>

#include "base/byte_reader.h"

namespace tvmdeploy {
namespace {

constexpr size_t kStride = 16;

// after[n][b] is the remainder of byte b followed by n zero bytes. With it, the bytes of a stride
// are looked up independently of each other. Built on first use, to keep it out of the file.
struct Tables {
  Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320 : 0);
      after[0][byte] = crc;
    }
    for (size_t zeros = 1; zeros < kStride; ++zeros) {
      for (size_t byte = 0; byte < 256; ++byte) {
        const uint32_t crc = after[zeros - 1][byte];
        after[zeros][byte] = (crc >> 8) ^ after[0][crc & 0xff];
      }
    }
  }

  uint32_t OfWord(uint32_t word, size_t zeros) const {
    return after[zeros + 3][word & 0xff] ^ after[zeros + 2][word >> 8 & 0xff] ^
           after[zeros + 1][word >> 16 & 0xff] ^ after[zeros][word >> 24];
  }

  uint32_t after[kStride][256];
};

}  // namespace

uint32_t Crc32(ByteSpan bytes, uint32_t crc) {
  static const Tables tables;
  crc = ~crc;
  size_t done = 0;
  for (; bytes.size - done >= kStride; done += kStride) {
    const auto word = [&](size_t i) { return LoadUnaligned<uint32_t>(bytes.data + done + 4 * i); };
    crc = tables.OfWord(word(3), 0) ^ tables.OfWord(word(2), 4) ^ tables.OfWord(word(1), 8) ^
          tables.OfWord(word(0) ^ crc, 12);
  }
  for (; done < bytes.size; ++done) {
    crc = (crc >> 8) ^ tables.after[0][(crc ^ bytes.data[done]) & 0xff];
  }
  return ~crc;
}

std::string Crc32Text(ByteSpan bytes) {
  char digits[9];
  std::snprintf(digits, sizeof(digits), "%08x", Crc32(bytes));
  return digits;
}

}  // namespace tvmdeploy
