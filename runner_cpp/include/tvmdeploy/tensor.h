// Internal. Applications use tvm_runner.h.
#ifndef TVMDEPLOY_TENSOR_H_
#define TVMDEPLOY_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tvmdeploy {

// Kernels assume that every block of memory starts on a multiple of this.
inline constexpr size_t kAlignment = 64;
inline constexpr size_t kMaxRank = 64;
// 1 TiB, or 1 GiB on a 32-bit device. It keeps sums of sizes and offsets from overflowing.
inline constexpr size_t kMaxTensorBytes = size_t{1} << (sizeof(size_t) == 8 ? 40 : 30);

struct DType {
  // The values are DLPack's type codes.
  enum Kind : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

  // Knows only the types that a package may use.
  static std::optional<DType> FromName(std::string_view name);

  std::string name() const;
  bool operator==(DType other) const { return kind == other.kind && bytes == other.bytes; }
  bool operator!=(DType other) const { return !(*this == other); }

  Kind kind;
  uint8_t bytes;
};

using Shape = std::vector<int64_t>;

// A dense, row-major tensor, without its data.
struct TensorType {
  // False if a dimension is negative or a limit above is passed. The sizes below need it true.
  bool IsValid() const;
  size_t element_count() const;
  size_t byte_count() const { return element_count() * dtype.bytes; }
  // As in "float32 [1, 3]".
  std::string text() const;
  bool operator==(const TensorType& other) const {
    return dtype == other.dtype && shape == other.shape;
  }
  bool operator!=(const TensorType& other) const { return !(*this == other); }

  DType dtype;
  Shape shape;
};

// A model's input or output.
struct TensorInfo {
  std::string name;
  TensorType type;
};

// As in "[1, 3]".
std::string ShapeText(const Shape& shape);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TENSOR_H_
