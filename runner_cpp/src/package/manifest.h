// The typed schema of mod.json, apart from the plans (plan.h). docs/formats.md specifies it.
#ifndef TVMDEPLOY_PACKAGE_MANIFEST_H_
#define TVMDEPLOY_PACKAGE_MANIFEST_H_

#include <string>
#include <vector>

#include "package/json.h"
#include "package/plan.h"
#include "tvmdeploy/package.h"

namespace tvmdeploy {

inline constexpr int kFormatVersion = 2;
inline constexpr char kSymbolsFeature[] = "symbols";
inline constexpr char kStateFeature[] = "state";
inline constexpr char kDerivedFeature[] = "derived_weights";

struct Checksum {
  // These throw FormatError on a mismatch.
  void CheckSize(ByteSpan file) const;
  void CheckCrc(uint32_t actual) const;

  int64_t bytes;
  std::string crc32;
};

// What a variant needs, in addition to Manifest::cpu_features.
struct Requirements {
  std::vector<std::string> cpu_features;
  std::vector<std::string> opencl_extensions;
  std::vector<std::string> runner_features;
};

// One build of a method: as much of its entry in `plans` as it takes to choose between builds.
struct Variant {
  size_t method = 0;  // A position in Manifest::methods.
  std::string name;
  std::string device;  // A later compiler may name one that Device lacks.
  Requirements requirements;
};

struct Manifest {
  std::string arch;
  std::vector<std::string> cpu_features;
  Checksum library;
  Checksum params;
  // What the kernels assume of a weight's address, besides that its elements are aligned.
  size_t weight_alignment = kAlignment;
  // The names of the entry points, the default one first. Each has at least one variant.
  std::vector<std::string> methods;
  std::vector<Variant> variants;  // In order of preference.
  std::string generation;         // The text of metadata.generation, or empty.
};

// The parsed mod.json of a package, which must outlive it. It is several times the size of the
// text, so drop it once a plan is decoded. Failures are thrown as Error.
class ManifestReader {
 public:
  // Checks the format version and the file's own checksum.
  explicit ManifestReader(const Package& package);

  Manifest ReadManifest() const;
  // Decodes `manifest.variants[index]`. Check the variant's requirements first: one that needs a
  // later runner may hold steps that are malformed to this one.
  Plan ReadPlan(const Manifest& manifest, size_t index) const;

 private:
  const Package& package_;
  const JsonDocument root_;
};

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_PACKAGE_MANIFEST_H_
