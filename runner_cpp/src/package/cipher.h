#ifndef TVMDEPLOY_PACKAGE_CIPHER_H_
#define TVMDEPLOY_PACKAGE_CIPHER_H_

#include <string_view>

#include "base/memory.h"

namespace tvmdeploy {

inline constexpr std::string_view kSealMagic = "TVMDSEAL";

// A sealed package's key, for the files that are derived from the package.
class Cipher {
 public:
  virtual ~Cipher() = default;

  virtual Buffer Seal(ByteSpan plain) const = 0;
  // Throws FormatError, with a predicate such as "is truncated".
  virtual Buffer Unseal(ByteSpan sealed) const = 0;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_CIPHER_H_
