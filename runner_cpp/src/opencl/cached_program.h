#ifndef TVMDEPLOY_OPENCL_CACHED_PROGRAM_H_
#define TVMDEPLOY_OPENCL_CACHED_PROGRAM_H_

#include <string>

#include "opencl/cache_format.h"
#include "opencl/context.h"
#include "package/manifest.h"

namespace tvmdeploy::cl {

// A package's program, built from the first of these that is valid: the binary in the package, the
// one in the cache file, the source. Trouble with a cache is only ever a note in `status`.
class CachedProgram {
 public:
  // `path` may be empty. `context`, `package` and `status` must outlive this.
  CachedProgram(const Context& context, const Manifest& manifest, const Package& package,
                std::string path, SessionStatus& status);

  ProgramId get() const { return program_.get(); }

  // Writes the cache file, if the program came from source and has not been saved yet.
  void Save();

 private:
  // Each returns what is wrong with the cache, or nothing once the program is built.
  std::string LoadBytes(ByteSpan cache);
  std::string LoadFile();

  const Context& context_;
  SessionStatus& status_;
  const Cipher* const cipher_;  // For the cache file of a sealed package.
  const CacheKey key_;
  const std::string path_;
  bool needs_saving_ = false;
  Owned<ProgramId> program_;
};

}  // namespace tvmdeploy::cl

#endif  // TVMDEPLOY_OPENCL_CACHED_PROGRAM_H_
