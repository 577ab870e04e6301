#include "secrecy.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "base/file.h"
#include "base/text.h"
#include "opencl/private_driver.h"

namespace tvmdeploy {
namespace {

bool ParseKey(std::string_view text, seal::Key& key) {
  constexpr char kSpace[] = " \t\n\r\f\v";
  if (StartsWith(text, "\xef\xbb\xbf")) text.remove_prefix(3);
  const size_t first = text.find_first_not_of(kSpace);
  if (first == text.npos || text.find_last_not_of(kSpace) + 1 - first != 2 * kSealKeyBytes) {
    return false;
  }
  for (size_t i = 0; i < kSealKeyBytes; ++i) {
    const char* pair = text.data() + first + 2 * i;
    if (std::from_chars(pair, pair + 2, key.bytes[i], 16).ptr != pair + 2) return false;
  }
  return true;
}

// With `is_one_line`, what follows the first newline is left unread.
void ReadKey(const std::string& path, bool is_one_line, seal::Key& key) {
  const FileDescriptor file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY));
  char text[1025];
  size_t size = 0;
  ssize_t count = file.is_open() ? 1 : -1;
  while (count > 0 && size < sizeof(text)) {
    // No signal has a handler yet.
    count = read(file.get(), text + size, is_one_line ? 1 : sizeof(text) - size);
    if (count > 0) size += count;
    if (count > 0 && is_one_line && text[size - 1] == '\n') break;
  }
  const int cause = errno;
  const bool is_key = size < sizeof(text) && ParseKey({text, size}, key);
  const bool is_wide = size >= 4 * kSealKeyBytes && std::memchr(text, 0, size) != nullptr;
  seal::Wipe(text, sizeof(text));
  // The path is not repeated, because it may be a key that was given in its place.
  if (count < 0) {
    Fail(ErrorKind::kBadInput, "Cannot read the file that --key-file names: ", std::strerror(cause),
         ". Give the path of a file with the key, or - for standard input.");
  }
  if (!is_key) {
    Fail(ErrorKind::kBadInput, "The key file must hold 64 hex digits and nothing else. ",
         is_wide ? "If it is UTF-16, as PowerShell writes, save it as UTF-8."
                 : "Give the one that the package was compiled with.");
  }
}

void DisableCoreDumps() {
  // The limit does not apply to a dump that is piped to a program, and the flag ends at an exec.
  const rlimit none = {0, 0};
  setrlimit(RLIMIT_CORE, &none);
  prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
}

}  // namespace

PackageOpener::PackageOpener(const Options& options) : options_(options) {
  if (options.key_file.empty()) return;
  DisableCoreDumps();
  ReadKey(options.key_file, options.generate && options.key_file == "-", key_);
  if (!options.may_use_opencl()) return;
  cl::DisableDriverCaches();
  // For what any driver's compiler may put there.
  if (!cl::FolderInMemory().empty()) setenv("TMPDIR", cl::FolderInMemory().c_str(), 1);
}

Package PackageOpener::Open(ThreadPool& pool) const {
  if (options_.key_file.empty()) return Package::Open(options_.model);
  return OpenSealedPackage(options_.model, {key_.bytes, kSealKeyBytes}, pool);
}

}  // namespace tvmdeploy
