#include "random_inputs.h"

#include <algorithm>

#include "base/text.h"
#include "npz/convert.h"

namespace tvmdeploy {
namespace {

void RequireDimensions(const std::vector<TensorInfo>& inputs,
                       const std::map<std::string, int64_t>& dims) {
  std::vector<std::string> names;
  for (const TensorInfo& input : inputs) {
    for (const Dimension& axis : input.axes) {
      if (!axis.name.empty() && !Contains(names, axis.name)) names.push_back(axis.name);
    }
  }
  for (const auto& [name, value] : dims) {
    if (Contains(names, name)) continue;
    Fail(ErrorKind::kBadInput, "The model's inputs have no open dimension ", Quote(name), ". ",
         names.empty() ? "Drop --dim" : "Give --dim one of " + QuoteAll(names), ".");
  }
}

TensorType ChooseType(const TensorInfo& input, const std::map<std::string, int64_t>& dims,
                      size_t open_limit) {
  TensorType type = input.type;
  for (size_t axis = 0; axis < input.axes.size(); ++axis) {
    const auto given = dims.find(input.axes[axis].name);
    type.shape[axis] = given != dims.end() ? given->second : input.axes[axis].typical;
  }
  RequireShape(input, type.shape);
  if (input.is_open() && type.byte_count() > open_limit) {
    Fail(ErrorKind::kBadInput, "At ", type.byte_count(), " bytes, the input ", Quote(input.name),
         " passes the memory limit of ", open_limit,
         ". Use a smaller --dim, or raise the limit (--memory-limit).");
  }
  return type;
}

}  // namespace

std::vector<Array> RandomInputs(const std::vector<TensorInfo>& inputs,
                                const std::map<std::string, int64_t>& dims, size_t open_limit) {
  RequireDimensions(inputs, dims);
  constexpr size_t kBatch = 1024;
  uint64_t state = 0;
  std::vector<Array> arrays;
  for (const TensorInfo& input : inputs) {
    const DType dtype = input.type.dtype;
    const bool is_real = dtype.kind == DType::kFloat || dtype.kind == DType::kBFloat;
    const TensorType type = ChooseType(input, dims, open_limit);
    uint8_t* destination =
        arrays.emplace_back(Array{type.shape, Buffer(type.byte_count())}).data.data();
    for (size_t left = type.element_count(); left > 0;) {
      const size_t count = std::min(left, kBatch);
      float values[kBatch];
      for (size_t i = 0; i < count; ++i) {
        // Knuth's linear congruential generator. Only its high bits are good.
        state = state * 6364136223846793005u + 1442695040888963407u;
        const auto bits = static_cast<int32_t>(state >> 40);
        values[i] =
            is_real ? static_cast<float>(bits) * 0x1p-23f - 1 : static_cast<float>(bits >> 23);
      }
      const NpyHeader batch{{{DType::kFloat, 4}, {static_cast<int64_t>(count)}}};
      ConvertArray(batch, reinterpret_cast<const uint8_t*>(values), dtype, destination);
      destination += count * dtype.bytes;
      left -= count;
    }
  }
  return arrays;
}

}  // namespace tvmdeploy
