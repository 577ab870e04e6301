#ifndef TVMDEPLOY_BASE_BYTE_READER_H_
#define TVMDEPLOY_BASE_BYTE_READER_H_

#include <cstring>

#include "base/text.h"
#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The file formats are read in place");

template <class T>
T LoadUnaligned(const uint8_t* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

// Reads little-endian fields in order. Throws FormatError rather than pass the end.
class ByteReader {
 public:
  explicit ByteReader(ByteSpan bytes, uint64_t start = 0) : rest_(bytes) { Skip(start); }

  size_t remaining() const { return rest_.size; }

  ByteSpan Take(uint64_t count) {
    if (count > rest_.size) Malformed("it is truncated");
    const ByteSpan taken{rest_.data, static_cast<size_t>(count)};
    rest_ = {rest_.data + taken.size, rest_.size - taken.size};
    return taken;
  }

  void Skip(uint64_t count) { Take(count); }

  template <class T>
  T Read() {
    return LoadUnaligned<T>(Take(sizeof(T)).data);
  }

 private:
  ByteSpan rest_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_BYTE_READER_H_
