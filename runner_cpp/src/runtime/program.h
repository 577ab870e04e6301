#ifndef TVMDEPLOY_RUNTIME_PROGRAM_H_
#define TVMDEPLOY_RUNTIME_PROGRAM_H_

#include <pthread.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/memory.h"
#include "package/manifest.h"
#include "package/params.h"
#include "runtime/accelerator.h"
#include "runtime/kernel_context.h"
#include "runtime/library.h"
#include "tvmdeploy/session.h"

namespace tvmdeploy {

class Deriver;

struct ProgramOptions {
  // Checks the CRC-32 of mod.params, which means reading all of it.
  bool verify_weights = true;
  // The program cache serves the first OpenCL variant that is loaded.
  OpenClOptions opencl = {};
  // Loads mod.so. A pointer and not a flag, so that libtvm_runner links only the loader it uses.
  std::unique_ptr<Library> (*load_library)(ByteSpan image) = LoadLibrary;
};

// A variant that is ready to run. It never changes, and its Program must outlive it.
struct LoadedVariant {
  explicit LoadedVariant(Plan decoded) : plan(std::move(decoded)) {}

  const Plan plan;
  std::vector<KernelFunction> kernels;      // By step. Null unless the step calls into mod.so.
  std::vector<const uint8_t*> weights;      // Parallel to plan.weights. Null for those on OpenCL.
  std::unique_ptr<DevicePlan> device_plan;  // Null for a CPU variant.
};

// A package that is checked and loaded: its bytes, its weights and the code of mod.so. It holds
// nothing that a run changes, so any number of sessions may share it, on any threads. Each session
// keeps its program alive. Failures are thrown as Error.
class Program {
 public:
  // `pool` only speeds up the check of the weights, and is not kept.
  Program(Package package, ThreadPool& pool, const ProgramOptions& options = {});
  Program(const Program&) = delete;
  ~Program();

  const Package& package() const { return package_; }
  const Manifest& manifest() const { return manifest_; }
  const Params& params() const { return params_; }
  const LoadTimes& load_times() const { return times_; }

  // Throws FormatError if mod.params lacks it.
  const Param& FindParam(const std::string& name) const;
  // mod.params aligns its weights, but a caller may hand the package over at any address.
  bool IsUsableInPlace(const Param& param) const;

  // Shares `manifest().variants[index]` if a session still holds it. Otherwise it decodes and loads
  // the variant, adds the time to `times`, and reports on the program cache in `status`. Weights
  // that no earlier variant has derived are derived on `pool`, and last as long as the program.
  std::shared_ptr<const LoadedVariant> Load(size_t index, ThreadPool& pool, SessionStatus& status,
                                            LoadTimes& times) const;

 private:
  void LoadCode();
  void IndexWeights(ThreadPool& pool);

  Plan ReadPlan(size_t index) const;
  void FindKernels(LoadedVariant& variant) const;
  void FindWeights(LoadedVariant& variant) const;
  const uint8_t* AlignedData(const Param& param) const;
  void DeriveWeights(LoadedVariant& variant, Deriver& deriver, Buffer& memory) const;
  std::unique_ptr<DevicePlan> BuildOnDevice(const Plan& plan, SessionStatus& status) const;
  void UploadWeights(const LoadedVariant& variant, Deriver& deriver) const;

  const Package package_;
  const ProgramOptions options_;
  Manifest manifest_;
  std::unique_ptr<Library> library_;
  Params params_;
  LoadTimes times_;

  // Guards the members below. std::mutex would add std::system_error to the minimal library.
  mutable pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  mutable std::unique_ptr<ManifestReader> reader_;  // Saves the first Load a second parse.
  mutable std::vector<std::weak_ptr<const LoadedVariant>> variants_;
  mutable std::vector<Buffer> aligned_copies_;  // By Param::index. Most stay empty.
  mutable std::vector<Buffer> derived_memory_;  // By the variant that first needed the weights.
  mutable std::map<std::string, ByteSpan> derived_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_RUNTIME_PROGRAM_H_
