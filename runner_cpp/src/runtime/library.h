#ifndef TVMDEPLOY_RUNTIME_LIBRARY_H_
#define TVMDEPLOY_RUNTIME_LIBRARY_H_

#include <memory>
#include <string>

#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

// A shared library in memory. It is unloaded when this is destroyed.
class Library {
 public:
  virtual ~Library() = default;

  // Null if there is no such symbol.
  virtual void* Find(const std::string& symbol) const = 0;
};

// Loads a private copy of an ELF image, which need not outlive the call. Throws FormatError if the
// image is at fault and Error if the device is.
std::unique_ptr<Library> LoadLibrary(ByteSpan image);

// The same without dlopen, which would look for libm among the application's global symbols only.
std::unique_ptr<Library> LoadWithOwnLoader(ByteSpan image);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_LIBRARY_H_
