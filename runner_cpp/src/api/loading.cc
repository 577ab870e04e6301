// The C API's ways to open a session.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "api/app_session.h"
#include "api/boundary.h"
#include "base/file.h"
#include "base/text.h"
#include "runtime/program.h"
#include "seal/seal.h"

namespace tvmdeploy {
namespace {

static_assert(TVMR_KEY_SIZE == kSealKeyBytes && TVMR_ALIGNMENT == kAlignment);

// Below this size, listing an app's thousands of mappings takes longer than checking the package.
constexpr size_t kMinBytesToRelease = 16 << 20;

// Whether the pages can be dropped and read again, as those of Java's FileChannel.map can.
bool IsSharedFileMapping(ByteSpan bytes) {
  const FileDescriptor file(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
  std::string maps;
  char part[4096];
  for (ssize_t size; (size = read(file.get(), part, sizeof(part))) > 0;) maps.append(part, size);
  const auto first = reinterpret_cast<uintptr_t>(bytes.data);
  // A line is "start-end permissions offset device inode path".
  for (size_t at = 0, next; (next = maps.find('\n', at)) != std::string::npos; at = next + 1) {
    maps[next] = '\0';
    // std::from_chars would add 2 KB to the minimal library.
    char* rest = nullptr;
    const auto start = static_cast<uintptr_t>(std::strtoll(&maps[at], &rest, 16));
    const auto end = static_cast<uintptr_t>(*rest == '-' ? std::strtoll(rest + 1, &rest, 16) : 0);
    if (first < start || first + bytes.size > end) continue;
    const std::string_view fields = rest;
    const size_t path = fields.find('/');
    struct stat status;
    return StartsWith(fields, " r--s") && path != std::string_view::npos &&
           stat(rest + path, &status) == 0 && S_ISREG(status.st_mode);
  }
  return false;
}

Package ReadPackage(ByteSpan bytes, const std::string& name, ByteSpan key, ThreadPool& pool) {
  return key.size != 0 ? OpenSealedPackage(bytes, name, key, pool) : Package::FromTar(bytes, name);
}

Package MapPackage(int descriptor, int64_t offset, int64_t size, ByteSpan key, ThreadPool& pool) {
  const std::string name = Concat("descriptor ", descriptor);
  const auto fail = [&](const std::string& reason) {
    Fail(ErrorKind::kBadInput, "Cannot map a package from ", name, ": ", reason,
         ". Give a readable regular file, and the offset and size of an uncompressed tar in it.");
  };
  struct stat status = {};
  if (fstat(descriptor, &status) != 0) fail(std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
  if (offset < 0 || size < 0 || offset >= status.st_size || size > status.st_size - offset) {
    fail(Concat(size, " bytes at offset ", offset, " are not within its ", status.st_size));
  }
  if (size == 0) size = status.st_size - offset;
  if (static_cast<uint64_t>(size) > SIZE_MAX / 2) fail("it is too large for this process");

  const auto lead = static_cast<size_t>(offset % sysconf(_SC_PAGESIZE));
  const size_t mapped = lead + static_cast<size_t>(size);
  void* address = mmap(nullptr, mapped, PROT_READ, MAP_PRIVATE, descriptor, offset - lead);
  if (address == MAP_FAILED) fail(std::strerror(errno));
  const std::shared_ptr<const void> owner = Mapping(address, Unmapper{mapped});
  Package package =
      ReadPackage({static_cast<uint8_t*>(address) + lead, mapped - lead}, name, key, pool);
  if (package.owner) return package;  // Decrypted into memory of its own.
  package.owner = owner;
  package.is_mapped_file = true;
  return package;
}

const char* OrEmpty(const char* text) { return text != nullptr ? text : ""; }

SessionOptions SessionOptionsOf(const tvmr_session_options& options) {
  if (options.device != TVMR_DEVICE_CPU && options.device != TVMR_DEVICE_OPENCL) {
    Fail(ErrorKind::kUsage, "There is no device ", options.device,
         ". Use TVMR_DEVICE_CPU or TVMR_DEVICE_OPENCL.");
  }
  if (options.reserved != 0) RefuseNewerOption();
  return {options.device == TVMR_DEVICE_CPU ? Device::kCpu : Device::kOpenCl,
          OrEmpty(options.method), OrEmpty(options.variant),
          static_cast<size_t>(std::min<uint64_t>(options.memory_limit, SIZE_MAX))};
}

ProgramOptions ProgramOptionsOf(const tvmr_session_options& options) {
  return {options.verify_weights != 0 || options.skip_weight_check == 0,
          {OrEmpty(options.opencl_library), OrEmpty(options.opencl_device),
           OrEmpty(options.program_cache)},
          LoadWithOwnLoader};
}

ByteSpan KeyOf(const tvmr_session_options& options) {
  if (options.key_size != (options.key != nullptr ? TVMR_KEY_SIZE : 0)) {
    Fail(ErrorKind::kUsage, "key_size is ", options.key_size, ". Give a key of ", TVMR_KEY_SIZE,
         " bytes, or neither a key nor a size.");
  }
  return {options.key, options.key_size};
}

std::vector<std::string> DTypeNames(const std::vector<TensorInfo>& infos) {
  std::vector<std::string> names;
  for (const TensorInfo& info : infos) names.push_back(info.type.dtype.name());
  return names;
}

tvmr_session* NewSession(const std::shared_ptr<const Environment>& environment,
                         const std::shared_ptr<const Program>& program,
                         const SessionOptions& options) {
  const ScopedAllocator allocator(environment->allocator());
  auto session = std::make_unique<tvmr_session>(environment, program, options);
  for (const std::string& name : program->manifest().methods) {
    session->methods.push_back(name.c_str());
  }
  session->memory_limit = options.memory_limit;
  session->input_dtypes = DTypeNames(session->core().inputs());
  session->output_dtypes = DTypeNames(session->core().outputs());
  return session.release();
}

// The checked arguments that the three ways to open a package have in common.
class OpenRequest {
 public:
  OpenRequest(tvmr_env* env, const tvmr_session_options* options, tvmr_session** result)
      : result_(Need(result, "session") = nullptr),
        environment_(Need(env, "env").shared),
        options_(ReadOptions(options)),
        session_options_(SessionOptionsOf(options_)),
        key_(KeyOf(options_)) {}

  ByteSpan key() const { return key_; }
  ThreadPool& pool() const { return environment_->pool(); }

  void Load(Package&& package) const {
    const std::shared_ptr<const Program> program =
        std::make_shared<Program>(std::move(package), pool(), ProgramOptionsOf(options_));
    result_ = NewSession(environment_, program, session_options_);
  }

 private:
  tvmr_session*& result_;
  const std::shared_ptr<const Environment>& environment_;
  const tvmr_session_options options_;
  const SessionOptions session_options_;
  const ByteSpan key_;
};

}  // namespace
}  // namespace tvmdeploy

using namespace tvmdeploy;

tvmr_status tvmr_session_open(tvmr_env* env, const char* path, const tvmr_session_options* options,
                              tvmr_session** session) {
  return Guard([&] {
    const OpenRequest request(env, options, session);
    RequireNonNull(path, "path");
    const std::string name = path;
    request.Load(request.key().size != 0 ? OpenSealedPackage(name, request.key(), request.pool())
                                         : Package::Open(name));
  });
}

tvmr_status tvmr_session_open_memory(tvmr_env* env, const void* tar, size_t size,
                                     const tvmr_session_options* options, tvmr_session** session) {
  return Guard([&] {
    const OpenRequest request(env, options, session);
    RequireNonNull(tar, "tar");
    const ByteSpan bytes{static_cast<const uint8_t*>(tar), size};
    Package package = ReadPackage(bytes, "memory", request.key(), request.pool());
    package.is_mapped_file =
        !package.owner && size >= kMinBytesToRelease && IsSharedFileMapping(bytes);
    request.Load(std::move(package));
  });
}

tvmr_status tvmr_session_open_fd(tvmr_env* env, int fd, int64_t offset, int64_t size,
                                 const tvmr_session_options* options, tvmr_session** session) {
  return Guard([&] {
    const OpenRequest request(env, options, session);
    request.Load(MapPackage(fd, offset, size, request.key(), request.pool()));
  });
}

tvmr_status tvmr_session_share(const tvmr_session* loaded, const char* method, const char* variant,
                               tvmr_session** session) {
  return Guard([&] {
    Need(session, "session") = nullptr;
    const Session& core = Need(loaded, "loaded").core();
    const SessionStatus& status = core.status();
    SessionOptions options{status.device, OrEmpty(method), OrEmpty(variant), loaded->memory_limit};
    if (options.method.empty()) options.method = status.method;
    if (options.variant.empty() && options.method == status.method) {
      options.variant = status.variant;
    }
    *session = NewSession(loaded->environment(), core.program(), options);
  });
}

void tvmr_session_release(tvmr_session* session) { delete session; }
