// mod.params.
#include "harness.h"
#include "package/params.h"

namespace tvmdeploy::fuzz {

void Fuzz(ByteSpan input) {
  for (const auto& [name, param] : ReadParams(input)) {
    RequireWithin(AsBytes(name), input);
    RequireWithin(param.data, input);
    Require(param.type.IsValid() && param.data.size == param.type.byte_count(),
            "a tensor has the bytes that its type needs");
  }
}

}  // namespace tvmdeploy::fuzz
