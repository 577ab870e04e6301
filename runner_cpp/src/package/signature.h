#ifndef TVMDEPLOY_PACKAGE_SIGNATURE_H_
#define TVMDEPLOY_PACKAGE_SIGNATURE_H_

#include "package/sizes.h"

namespace tvmdeploy {

// Throws FormatError for a name that no package may use.
DType ReadDType(const Json& name);

// Decodes a method's `inputs` or `outputs`. Throws FormatError.
std::vector<TensorInfo> ReadInterface(const Json& list, const SizeReader& sizes,
                                      const SizeTable& table);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_SIGNATURE_H_
