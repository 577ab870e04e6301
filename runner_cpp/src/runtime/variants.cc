#include "runtime/variants.h"

#include "base/text.h"
#include "runtime/cpu_features.h"

namespace tvmdeploy {
namespace {

size_t FindMethod(const Manifest& manifest, const std::string& name, const std::string& package) {
  for (size_t method = 0; method < manifest.methods.size(); ++method) {
    if (name.empty() || manifest.methods[method] == name) return method;
  }
  Fail(ErrorKind::kBadInput, "The package ", Quote(package), " has no method ", Quote(name),
       ". It has ", QuoteAll(manifest.methods), ".");
}

}  // namespace

std::vector<size_t> CandidateVariants(const Manifest& manifest, const SessionOptions& options,
                                      const std::string& package) {
  const size_t method = FindMethod(manifest, options.method, package);
  std::vector<size_t> candidates;
  std::vector<std::string> others;
  const auto add = [&](std::string Variant::* field, std::string_view wanted) {
    for (size_t index = 0; index < manifest.variants.size(); ++index) {
      const Variant& variant = manifest.variants[index];
      if (variant.method != method) continue;
      if (variant.*field == wanted) {
        candidates.push_back(index);
      } else if (!Contains(others, variant.*field)) {
        others.push_back(variant.*field);
      }
    }
    return !candidates.empty();
  };

  const std::string subject =
      manifest.methods.size() == 1
          ? Concat("The package ", Quote(package))
          : Concat("The method ", Quote(manifest.methods[method]), " of ", Quote(package));
  const char* device = DeviceName(options.device);
  if (!options.variant.empty()) {
    if (add(&Variant::name, options.variant)) return candidates;
    Fail(ErrorKind::kBadInput, subject, " has no variant ", Quote(options.variant), ". It has ",
         QuoteAll(others), ".");
  }
  if (!add(&Variant::device, device)) {
    Fail(ErrorKind::kBadInput, subject, " has no plan for ", device, ", only for ",
         QuoteAll(others),
         ". Choose that with --device or by its variant's name, or compile the model for ", device,
         options.device == Device::kCpu ? " or with --cpu-fallback." : ".");
  }
  if (options.device != Device::kCpu) add(&Variant::device, DeviceName(Device::kCpu));
  return candidates;
}

std::string UnmetRequirements(const Variant& variant) {
  std::vector<std::string> unknown;
  for (const std::string& feature : variant.requirements.runner_features) {
    if (feature != kSymbolsFeature && feature != kStateFeature && feature != kDerivedFeature) {
      unknown.push_back(feature);
    }
  }
  if (variant.device != DeviceName(Device::kCpu) && variant.device != DeviceName(Device::kOpenCl)) {
    unknown.push_back(variant.device);
  }
  if (!unknown.empty()) {
    return Concat("It needs a runner that supports ", QuoteAll(unknown), ". Upgrade tvmdeploy.");
  }
  const std::string missing = MissingCpuFeatures(variant.requirements.cpu_features);
  return missing.empty() ? missing : Concat("It ", missing);
}

}  // namespace tvmdeploy
