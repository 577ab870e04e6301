#include "tvmdeploy/tensor.h"

#include "base/text.h"

namespace tvmdeploy {

std::optional<DType> DType::FromName(std::string_view name) {
  static constexpr struct {
    std::string_view name;
    DType dtype;
  } kKnown[] = {
      {"float32", {kFloat, 4}},   {"float16", {kFloat, 2}}, {"float64", {kFloat, 8}},
      {"bfloat16", {kBFloat, 2}}, {"bool", {kBool, 1}},     {"int8", {kInt, 1}},
      {"int16", {kInt, 2}},       {"int32", {kInt, 4}},     {"int64", {kInt, 8}},
      {"uint8", {kUInt, 1}},      {"uint16", {kUInt, 2}},   {"uint32", {kUInt, 4}},
      {"uint64", {kUInt, 8}},
  };
  for (const auto& known : kKnown) {
    if (known.name == name) return known.dtype;
  }
  return std::nullopt;
}

std::string DType::name() const {
  const int bits = bytes * 8;
  switch (kind) {
    case kInt:
      return Concat("int", bits);
    case kUInt:
      return Concat("uint", bits);
    case kFloat:
      return Concat("float", bits);
    case kBFloat:
      return Concat("bfloat", bits);
    case kComplex:
      return Concat("complex", bits);
    case kBool:
      break;
  }
  return "bool";
}

bool TensorType::IsValid() const {
  if (shape.size() > kMaxRank) return false;
  uint64_t bytes = dtype.bytes;
  for (int64_t extent : shape) {
    if (extent < 0 || static_cast<uint64_t>(extent) > kMaxTensorBytes / bytes) return false;
    // Skipping zeros also bounds every partial product of an empty tensor's shape.
    if (extent != 0) bytes *= extent;
  }
  return true;
}

size_t TensorType::element_count() const {
  size_t count = 1;
  for (int64_t extent : shape) count *= static_cast<size_t>(extent);
  return count;
}

std::string TensorType::text() const { return Concat(dtype.name(), " ", ShapeText(shape)); }

std::string ShapeText(const Shape& shape) {
  return "[" + Join(shape, [](int64_t extent) { return Concat(extent); }) + "]";
}

}  // namespace tvmdeploy
