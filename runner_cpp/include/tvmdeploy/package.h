// Not yet a stable API.
#ifndef TVMDEPLOY_PACKAGE_H_
#define TVMDEPLOY_PACKAGE_H_

#include <memory>
#include <string>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

class Cipher;

// The bytes of a package's files. Copies are cheap and share them.
struct Package {
  // Maps a package folder or tar. The files must not be changed in place while a copy lives.
  static Package Open(const std::string& path);
  // Points into `tar`, which must outlive every copy. `name` appears in error messages.
  static Package FromTar(ByteSpan tar, const std::string& name);

  // Says that `part` of a span is not needed soon. A mapped file's pages then leave memory.
  void ReleasePages(ByteSpan part) const;

  std::string name;
  ByteSpan library;   // mod.so
  ByteSpan manifest;  // mod.json
  ByteSpan params;    // mod.params
  ByteSpan programs;  // mod.programs, or empty
  bool is_mapped_file = false;
  // Keeps the spans valid. Null when the caller does that.
  std::shared_ptr<const void> owner;
  // Null unless the package was sealed.
  std::shared_ptr<const Cipher> cipher = nullptr;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_H_
