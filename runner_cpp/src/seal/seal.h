// Opening sealed packages (docs/sealing.md). The rest of src/ knows this folder only by this
// header, so that a build can leave the folder out.
#ifndef TVMDEPLOY_SEAL_SEAL_H_
#define TVMDEPLOY_SEAL_SEAL_H_

#include <string>

#include "tvmdeploy/package.h"

namespace tvmdeploy {

inline constexpr size_t kSealKeyBytes = 32;

// Decrypts into memory that the result owns, so neither `sealed` nor `key` need outlive the call.
// `name` appears in error messages. Throws Error: kBadInput for a wrong key, a changed byte or a
// package that is not sealed, and kDevice if the system's libcrypto cannot be opened.
Package OpenSealedPackage(ByteSpan sealed, const std::string& name, ByteSpan key);
Package OpenSealedPackage(const std::string& path, ByteSpan key);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_SEAL_SEAL_H_
