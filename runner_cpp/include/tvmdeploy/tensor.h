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

// None if a dimension is negative or a limit above is passed.
std::optional<size_t> ByteCount(DType dtype, const Shape& shape);

// A dense, row-major tensor, without its data.
struct TensorType {
  // The sizes below need it true.
  bool IsValid() const { return ByteCount(dtype, shape).has_value(); }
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

// A size that is decided at run time, or an axis of an input or output. The bounds are inclusive.
struct Dimension {
  static constexpr int64_t kUnbounded = INT64_MAX;

  bool Allows(int64_t value) const { return min <= value && value <= max; }
  // As in "1 to 512" or "at least 1".
  std::string range_text() const;

  std::string name;  // Empty for an axis that is a number or a formula.
  int64_t min = 0;
  int64_t max = kUnbounded;
  int64_t typical = 0;
};

// A model's input or output.
struct TensorInfo {
  bool is_open() const { return !axes.empty(); }
  // As in "float32 [batch, 3]".
  std::string text() const;

  std::string name;
  TensorType type;                   // An open axis has its upper bound here, or -1.
  std::vector<Dimension> axes = {};  // Empty unless one is open.
};

// Throws Error unless the input can take this shape.
void RequireShape(const TensorInfo& input, const Shape& shape);

// As in "[1, 3]".
std::string ShapeText(const Shape& shape);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_TENSOR_H_
