#include "opencl/cached_program.h"

#include <sys/stat.h>

#include "base/file.h"
#include "package/cipher.h"

namespace tvmdeploy::cl {
namespace {

CacheKey MakeKey(const DeviceInfo& device, const Plan& plan) {
  // PoCL compiles a kernel anew for each launch shape, and its binary holds only those it has run.
  std::string launches;
  for (const Plan::Step& step : plan.steps) {
    for (const auto& [function, global, local] : step.launches) {
      launches += function;
      for (const Size size : global) launches += size.is_number() ? Concat(" ", size.number) : " ?";
      launches += Concat(" ", local[0], " ", local[1], " ", local[2], "\n");
    }
  }
  return {Concat(device.vendor, "\n", device.name),
          Concat(device.driver_version, "\n", device.device_version, "\n", device.platform_version,
                 "\n", sizeof(void*) * 8),
          plan.opencl.options, plan.opencl.source, launches};
}

}  // namespace

CachedProgram::CachedProgram(const Context& context, const Plan& plan, const Package& package,
                             std::string path, SessionStatus& status)
    : context_(context),
      cipher_(package.cipher.get()),
      key_(MakeKey(context.device(), plan)),
      path_(std::move(path)),
      program_(nullptr, context.api().ReleaseProgram) {
  const ByteSpan embedded = package.programs;
  const std::string embedded_fault = embedded.size != 0 ? LoadBytes(embedded) : "";
  struct stat file = {};
  const bool has_file = !path_.empty() && stat(path_.c_str(), &file) == 0;
  const std::string file_fault = !program_ && has_file && S_ISREG(file.st_mode) ? LoadFile() : "";
  if (program_) {
    status.program_cache = ProgramCacheState::kHit;
    return;
  }

  program_ = context.BuildSource(key_.source, key_.options);
  needs_saving_ = !path_.empty();
  if (needs_saving_ || embedded.size != 0) status.program_cache = ProgramCacheState::kMiss;
  if (!embedded_fault.empty()) {
    status.notes.push_back(Concat("The package's mod.programs ", embedded_fault,
                                  ", so the kernels were built from source."));
  }
  if (!file_fault.empty()) {
    status.program_cache = ProgramCacheState::kRebuilt;
    status.notes.push_back(Concat("The program cache ", Quote(path_), " ", file_fault,
                                  ", so the kernels were built again."));
  } else if (has_file) {
    // Writing to a pipe could wait for ever.
    needs_saving_ = false;
    status.notes.push_back(Concat("The program cache ", Quote(path_),
                                  " is not a regular file, so it is not used. Name a file."));
  }
}

std::string CachedProgram::LoadBytes(ByteSpan cache) {
  try {
    program_ = context_.BuildBinary(DecodeCache(key_, cache), key_.options);
  } catch (const FormatError& fault) {
    return fault.what();
  }
  return program_ ? "" : "was refused by the driver";
}

std::string CachedProgram::LoadFile() {
  try {
    const MappedFile file(path_, "program cache");
    return cipher_ ? LoadBytes(cipher_->Unseal(file.bytes()).bytes()) : LoadBytes(file.bytes());
  } catch (const FormatError& fault) {
    return fault.what();
  } catch (const Error&) {
    return "cannot be read";
  }
}

void CachedProgram::Save(SessionStatus& status) const {
  if (!needs_saving_.exchange(false)) return;
  try {
    // A driver may take long to produce the binary. An open file would be left behind by a kill.
    AtomicFile::CheckWritable(path_);
    const std::vector<uint8_t> binary = context_.ReadBinary(program_.get());
    const std::string cache = EncodeCache(key_, {binary.data(), binary.size()});
    AtomicFile file(path_);
    cipher_ ? file.Write(cipher_->Seal(AsBytes(cache)).bytes()) : file.Write(AsBytes(cache));
    file.Commit();
  } catch (const Error& error) {
    status.notes.push_back(
        Concat("The program cache was not saved, so the next start is slow too. ", error.what()));
  }
}

}  // namespace tvmdeploy::cl
