#ifndef TVMDEPLOY_PACKAGE_TAR_H_
#define TVMDEPLOY_PACKAGE_TAR_H_

#include <map>
#include <string>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

inline constexpr size_t kMaxTarEntries = 4096;

// Finds the regular files of a ustar, pax or GNU tar, by path. Throws FormatError for damage,
// links, special files, repeated paths and paths that would leave the folder they are unpacked in.
std::map<std::string, ByteSpan> ReadTar(ByteSpan tar);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_TAR_H_
