// Loads a library with the system's dlopen, from a file that exists only in memory.
#if !defined(TVMDEPLOY_STATIC) && !defined(__ANDROID__)

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/file.h"
#include "base/text.h"
#include "runtime/library.h"

namespace tvmdeploy {
namespace {

[[noreturn]] void FailToStage() {
  const char* cause = std::strerror(errno);
  Fail(ErrorKind::kDevice, "Cannot put mod.so in a memory file: ", cause,
       ". The runner needs Linux 3.17 or later, with /proc mounted.");
}

class SystemLibrary final : public Library {
 public:
  explicit SystemLibrary(ByteSpan image) {
    // glibc before 2.27 has neither the wrapper nor the flag's name.
    constexpr unsigned kCloseOnExec = 1;
    file_.Reset(static_cast<int>(syscall(SYS_memfd_create, "mod.so", kCloseOnExec)));
    if (!file_.is_open() || !file_.WriteAll(image)) FailToStage();

    // dlopen matches by path first, and a library that dlclose did not unload keeps its path after
    // the descriptor's number is free again. Move to a number that no library goes by.
    while (void* earlier = dlopen(Path().c_str(), RTLD_NOW | RTLD_NOLOAD)) {
      dlclose(earlier);
      file_.Reset(fcntl(file_.get(), F_DUPFD_CLOEXEC, file_.get() + 1));
      if (!file_.is_open()) FailToStage();
    }
    if (access(Path().c_str(), R_OK) != 0) FailToStage();
    handle_ = dlopen(Path().c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr) {
      std::string_view reason = dlerror();
      if (StartsWith(reason, Path() + ": ")) reason.remove_prefix(Path().size() + 2);
      Malformed(Printable(reason));
    }
  }

  ~SystemLibrary() override { dlclose(handle_); }

  void* Find(const std::string& symbol) const override { return dlsym(handle_, symbol.c_str()); }

 private:
  std::string Path() const { return Concat("/proc/self/fd/", file_.get()); }

  FileDescriptor file_;  // Kept open, so that no other library takes this path.
  void* handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Library> LoadLibrary(ByteSpan image) {
  return std::make_unique<SystemLibrary>(image);
}

}  // namespace tvmdeploy

#endif
