#include "package/manifest.h"

#include "base/crc32.h"
#include "base/text.h"
#include "package/package_error.h"

namespace tvmdeploy {
namespace {

constexpr size_t kMaxCheckedKeys = 64;
// Names are compared pair by pair, which this keeps quick.
constexpr size_t kMaxVariants = 1024;

void CheckVersion(const Json& root, const std::string& package) {
  const Json* metadata = root.Find("metadata");
  const bool is_versioned = metadata != nullptr && metadata->Find("format_version") != nullptr;
  if (!is_versioned && root.Find("nodes") != nullptr) RefuseOldArchive(package);
  const int64_t version = root["metadata"]["format_version"].AsInteger();
  if (version < 1) Malformed("there is no format version ", version);
  if (version > kFormatVersion) {
    Fail(ErrorKind::kBadInput, "The package ", Quote(package), " has format version ", version,
         ", and this runner reads up to version ", kFormatVersion, ". Upgrade tvmdeploy.");
  }
}

// The checksum covers values, not their spelling, so users may reformat mod.json and add keys.
void CheckOwnChecksum(const Json& root) {
  const Json& metadata = root["metadata"];
  const Json* entry = metadata["checksums"].Find("mod.json");
  if (entry == nullptr) {
    // The checksum is optional, so a damaged key must not be mistaken for an absent one.
    for (const Json& other : metadata["checksums"].children()) {
      for (const Json& field : other.children()) {
        if (field.key() == "metadata_keys") Malformed("its checksum is named ", Quote(other.key()));
      }
    }
    return;
  }
  uint32_t crc = 0;
  std::string text;
  const auto add = [&](const Json* value) {
    text.clear();
    if (value != nullptr) value->AppendCanonical(text);
    crc = Crc32(AsBytes(text += '\n'), crc);
  };
  for (const char* key : {"nodes", "arg_nodes", "heads", "node_row_ptr", "attrs"}) {
    add(root.Find(key));
  }
  const Json::List keys = (*entry)["metadata_keys"].AsArray();
  if (keys.size() > kMaxCheckedKeys) Malformed("its checksum has over ", kMaxCheckedKeys, " keys");
  for (const Json& key : keys) add(metadata.Find(key.AsString()));
  if (Crc32Text(crc) != (*entry)["crc32"].AsString()) {
    Malformed(
        "it does not match its checksum (after an edit of your own, delete \"mod.json\" from "
        "its \"checksums\")");
  }
}

Checksum ReadChecksum(const Json& entry) {
  return {entry["bytes"].AsInteger(), std::string(entry["crc32"].AsString())};
}

size_t ReadAlignment(const Json& entry) {
  const int64_t bytes = entry.AsInteger();
  if (bytes < 1 || int64_t{kAlignment} % bytes != 0) {
    Malformed("weight_alignment ", bytes, " does not divide ", kAlignment);
  }
  return static_cast<size_t>(bytes);
}

Requirements ReadRequirements(const Json& entry) {
  Requirements requirements;
  const Json* lists = entry.Find("requires");
  if (lists == nullptr) return requirements;
  const auto read = [&](const char* key) {
    const Json* list = lists->Find(key);
    return list != nullptr ? list->AsStrings() : std::vector<std::string>();
  };
  requirements.cpu_features = read("cpu_features");
  requirements.opencl_extensions = read("opencl_extensions");
  requirements.runner_features = read("runner_features");
  // A kind of requirement that this runner cannot check must not count as met.
  for (const Json& list : lists->children()) {
    const std::string_view key = list.key();
    if (key == "cpu_features" || key == "opencl_extensions" || key == "runner_features") continue;
    requirements.runner_features.emplace_back(key);
  }
  return requirements;
}

void ReadMethods(const Json& metadata, Manifest& manifest) {
  std::vector<std::string>& methods = manifest.methods;
  const Json::List entries = metadata["plans"].AsArray();
  for (const Json& method : metadata["methods"].AsArray()) {
    const std::string_view name = method["name"].AsString();
    if (name.empty() || Contains(methods, name)) {
      Malformed("the method name ", Quote(name), " is empty or listed twice");
    }
    std::vector<std::string> names;
    for (size_t index = 0; index < entries.size(); ++index) {
      if (entries[index]["method"].AsString() != name) continue;
      Variant& variant = manifest.variants[index];
      variant.method = methods.size();
      variant.name = entries[index]["variant"].AsString();
      variant.requirements = ReadRequirements(entries[index]);
      if (variant.name.empty() || Contains(names, variant.name)) {
        Malformed("the variant name ", Quote(variant.name), " is empty or listed twice");
      }
      names.push_back(variant.name);
    }
    if (names.empty()) Malformed("the method ", Quote(name), " has no variant");
    methods.emplace_back(name);
  }
  for (const Json& entry : entries) {
    const std::string_view name = entry["method"].AsString();
    if (!Contains(methods, name)) Malformed("a plan is for the unlisted method ", Quote(name));
  }
}

// Format 1 has one method, whose variants differ only in their device.
void LiftFormat1(Manifest& manifest) {
  manifest.methods.push_back("main");
  for (Variant& variant : manifest.variants) variant.name = variant.device;
}

Plan::OpenClProgram ReadOpenClProgram(const Json& entry, const Requirements& requirements) {
  Plan::OpenClProgram program;
  program.source = entry["source"].AsString();
  program.options = entry["options"].AsString();
  if (const Json* extensions = entry.Find("extensions"))
    program.extensions = extensions->AsStrings();
  for (const std::string& name : requirements.opencl_extensions) program.extensions.push_back(name);
  if (Crc32Text(AsBytes(program.source)) != entry["crc32"].AsString()) {
    Malformed("the OpenCL source does not match its checksum");
  }
  return program;
}

// Gives each step whose entry of `kernels` is `like` another the sources of that one.
void RepeatSources(Json::List plans, const Json& entry, const Json& graph, Plan& plan) {
  auto step = plan.step_infos.begin();
  for (const Json& kernel : entry["kernels"].AsArray()) {
    const Json* like = kernel.Find("like");
    if (like == nullptr) continue;
    const Json::List place = like->AsArray(2);
    const Json::List originals = plans[place[0].AsIndex(plans.size(), "plan")]["kernels"].AsArray();
    const Json& original = originals[place[1].AsIndex(originals.size(), "kernel")];
    const Json::List nodes = graph["nodes"].AsArray();
    const Json& node = nodes[kernel["node"].AsIndex(nodes.size(), "node")];
    while (step != plan.step_infos.end() && step->name != node["name"].AsString()) ++step;
    if (step == plan.step_infos.end()) Malformed("its kernels are not in the order of their nodes");
    step->sources = original["sources"].AsStrings();
  }
}

}  // namespace

void Checksum::CheckSize(ByteSpan file) const {
  if (static_cast<int64_t>(file.size) != bytes) {
    Malformed("it has ", file.size, " bytes, and mod.json expects ", bytes);
  }
}

void Checksum::CheckCrc(uint32_t actual) const {
  if (Crc32Text(actual) != crc32) Malformed("its checksum is not the one in mod.json");
}

ManifestReader::ManifestReader(const Package& package) try
    : package_(package), root_(package.manifest.text()) {
  CheckVersion(root_, package.name);
  CheckOwnChecksum(root_);
} catch (const FormatError& error) {
  RefuseDamaged(package.name, "mod.json", error);
}

Manifest ManifestReader::ReadManifest() const {
  Manifest manifest;
  ReadPackageFile(package_.name, "mod.json", [&] {
    const Json& metadata = root_["metadata"];
    manifest.arch = metadata["target"]["arch"].AsString();
    manifest.cpu_features = metadata["target"]["cpu_features"].AsStrings();
    manifest.library = ReadChecksum(metadata["checksums"]["mod.so"]);
    manifest.params = ReadChecksum(metadata["checksums"]["mod.params"]);
    if (const Json* alignment = metadata.Find("weight_alignment")) {
      manifest.weight_alignment = ReadAlignment(*alignment);
    }
    const Json::List entries = metadata["plans"].AsArray();
    if (entries.empty()) Malformed("it has no plans");
    if (entries.size() > kMaxVariants) Malformed("it has over ", kMaxVariants, " plans");
    manifest.variants = std::vector<Variant>(entries.size());
    for (size_t index = 0; index < entries.size(); ++index) {
      manifest.variants[index].device = entries[index]["device"].AsString();
    }
    if (metadata["format_version"].AsInteger() == 1) {
      LiftFormat1(manifest);
    } else {
      ReadMethods(metadata, manifest);
      if (const Json* entry = metadata.Find("generation"))
        entry->AppendCanonical(manifest.generation);
    }
  });
  return manifest;
}

Plan ManifestReader::ReadPlan(const Manifest& manifest, size_t index) const {
  return ReadPackageFile(package_.name, "mod.json", [&] {
    const Variant& variant = manifest.variants[index];
    const Json& metadata = root_["metadata"];
    const Json& entry = metadata["plans"].AsArray(manifest.variants.size())[index];
    const Json& signature =
        variant.method == 0 ? metadata
                            : metadata["methods"].AsArray(manifest.methods.size())[variant.method];
    const Json* method = Contains(variant.requirements.runner_features, kSymbolsFeature)
                             ? &metadata["methods"].AsArray(manifest.methods.size())[variant.method]
                             : nullptr;
    const Json* state = Contains(variant.requirements.runner_features, kStateFeature)
                            ? metadata.Find("state")
                            : nullptr;
    const Json& graph = index == 0 ? root_ : entry["graph"];
    Plan plan = DecodePlan(signature, method, state, entry, graph);
    RepeatSources(metadata["plans"].AsArray(), entry, graph, plan);
    for (const Plan::Named& weight : plan.weights) {
      if (!weight.derivations.empty() &&
          !Contains(variant.requirements.runner_features, kDerivedFeature)) {
        Malformed("a plan that derives ", Quote(weight.name), " must require the runner feature ",
                  kDerivedFeature);
      }
    }
    if (plan.device == Device::kOpenCl) {
      const Json* own = entry.Find("opencl");
      plan.opencl = ReadOpenClProgram(own ? *own : metadata["opencl"], variant.requirements);
    }
    return plan;
  });
}

}  // namespace tvmdeploy
