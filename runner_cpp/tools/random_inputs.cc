#include "random_inputs.h"

#include <algorithm>

#include "npz/convert.h"

namespace tvmdeploy {

std::vector<Buffer> RandomInputs(const std::vector<TensorInfo>& inputs) {
  constexpr size_t kBatch = 1024;
  uint64_t state = 0;
  std::vector<Buffer> buffers;
  for (const TensorInfo& input : inputs) {
    const DType dtype = input.type.dtype;
    const bool is_real = dtype.kind == DType::kFloat || dtype.kind == DType::kBFloat;
    uint8_t* destination = buffers.emplace_back(input.type.byte_count()).data();
    for (size_t left = input.type.element_count(); left > 0;) {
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
  return buffers;
}

}  // namespace tvmdeploy
