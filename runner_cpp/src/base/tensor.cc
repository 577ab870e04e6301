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

std::optional<size_t> ByteCount(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxRank) return std::nullopt;
  uint64_t bytes = dtype.bytes;
  bool is_empty = false;
  for (int64_t extent : shape) {
    if (extent < 0 || static_cast<uint64_t>(extent) > kMaxTensorBytes / bytes) return std::nullopt;
    // Skipping zeros also bounds every partial product of an empty tensor's shape.
    if (extent != 0) bytes *= extent;
    is_empty |= extent == 0;
  }
  return is_empty ? 0 : static_cast<size_t>(bytes);
}

size_t TensorType::element_count() const {
  size_t count = 1;
  for (int64_t extent : shape) count *= static_cast<size_t>(extent);
  return count;
}

std::string TensorType::text() const { return Concat(dtype.name(), " ", ShapeText(shape)); }

std::string Dimension::range_text() const {
  if (max == kUnbounded) return Concat("at least ", min);
  return min == max ? Concat(min) : Concat(min, " to ", max);
}

std::string TensorInfo::text() const {
  if (!is_open()) return type.text();
  const auto describe = [](const Dimension& axis) {
    if (!axis.name.empty()) return Printable(axis.name);
    return axis.min == axis.max ? Concat(axis.min) : Concat("?");
  };
  return Concat(type.dtype.name(), " [", Join(axes, describe), "]");
}

void RequireShape(const TensorInfo& input, const Shape& shape) {
  const auto refuse = [&](const std::string& remedy) {
    Fail(ErrorKind::kBadInput, "The input ", Quote(input.name), " has the shape ", ShapeText(shape),
         ", and the model takes ", input.text(), ". ", remedy, ".");
  };
  const size_t rank = input.type.shape.size();
  if (shape.size() != rank) refuse(Concat("Give it ", rank, " axes, not ", shape.size()));
  for (size_t axis = 0; axis < rank; ++axis) {
    if (!input.is_open() || input.axes[axis].name.empty()) {
      if (shape[axis] == input.type.shape[axis]) continue;
      refuse(Concat("Axis ", axis, " must be ", input.type.shape[axis],
                    ". Reshape it, or compile the model with other --input-shapes"));
    } else if (const Dimension& open = input.axes[axis]; !open.Allows(shape[axis])) {
      refuse(Concat("Axis ", axis, " is the dimension ", Quote(open.name), ", which must be ",
                    open.range_text(), ", not ", shape[axis],
                    ". Resize it, or compile the model again with --dim ", Printable(open.name),
                    "=LOW..HIGH"));
    }
  }
  if (!ByteCount(input.type.dtype, shape)) refuse("No tensor can have that size");
}

std::string ShapeText(const Shape& shape) {
  return "[" + Join(shape, [](int64_t extent) { return Concat(extent); }) + "]";
}

}  // namespace tvmdeploy
