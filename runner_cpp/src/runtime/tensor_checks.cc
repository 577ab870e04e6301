#include "runtime/tensor_checks.h"

#include "base/memory.h"
#include "base/text.h"

namespace tvmdeploy {

void RequireIndex(const char* kind, size_t index, size_t count) {
  if (index < count) return;
  Fail(ErrorKind::kUsage, "There is no ", kind, " number ", index, ". Use one below ", count, ".");
}

void RequireAligned(const TensorInfo& info, const uint8_t* memory) {
  if (!IsAligned(memory)) {
    Fail(ErrorKind::kBadInput, "The memory for ", Quote(info.name),
         " is misaligned. Start it on a ", kAlignment, "-byte boundary.");
  }
}

const TensorInfo& InfoAt(const std::vector<TensorInfo>& infos, size_t index) {
  RequireIndex("tensor", index, infos.size());
  return infos[index];
}

void RequireSize(const TensorInfo& info, size_t size, const Shape* shape) {
  if (shape == nullptr) shape = &info.type.shape;
  const size_t bytes = *ByteCount(info.type.dtype, *shape);
  if (size == bytes) return;
  Fail(ErrorKind::kBadInput, Quote(info.name), " is ", info.type.dtype.name(), " ",
       ShapeText(*shape), ". Give it ", bytes, " bytes, not ", size, ".");
}

void InferShape(const TensorInfo& input, size_t size, Shape& shape) {
  shape.clear();
  size_t open_axes = 0, open_axis = 0;
  for (const Dimension& axis : input.axes) {
    if (axis.min != axis.max) {
      open_axis = shape.size();
      ++open_axes;
    }
    shape.push_back(axis.min != axis.max ? 1 : axis.min);
  }
  if (open_axes == 0) return;
  const size_t slice = ByteCount(input.type.dtype, shape).value_or(0);
  if (open_axes > 1 || slice == 0 || size % slice != 0) {
    Fail(ErrorKind::kBadInput, Quote(input.name), " is ", input.text(), ", so ", size,
         " bytes do not tell its shape. Give the shape too.");
  }
  shape[open_axis] = static_cast<int64_t>(size / slice);
}

}  // namespace tvmdeploy
