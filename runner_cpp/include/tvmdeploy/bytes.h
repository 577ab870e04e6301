// Internal. Applications use tvm_runner.h.
#ifndef TVMDEPLOY_BYTES_H_
#define TVMDEPLOY_BYTES_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tvmdeploy {

// A view of bytes that someone else owns.
struct ByteSpan {
  const uint8_t* data = nullptr;
  size_t size = 0;

  std::string_view text() const { return {reinterpret_cast<const char*>(data), size}; }
};

inline ByteSpan AsBytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BYTES_H_
