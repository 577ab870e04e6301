#include "package/steps.h"

#include "base/crc32.h"
#include "base/text.h"

namespace tvmdeploy {
namespace {

using Kind = Plan::Step::Kind;

// Kernels trust their arguments, so this is all that keeps them inside their tensors.
void RequireSignature(std::string_view name, const std::string& kernel, std::string signature,
                      size_t sizes) {
  if (sizes != 0) signature += Concat(signature.empty() ? "" : ",", "int32:", sizes);
  if (!EndsWith(kernel, Concat("_", Crc32Text(AsBytes(signature))))) {
    Malformed("step ", Quote(name), " passes ", Quote(signature),
              ", which is not the signature of kernel ", Quote(kernel));
  }
}

class StepReader {
 public:
  StepReader(const Plan& plan, const SizeReader& sizes) : plan_(plan), sizes_(sizes) {}

  StepInfo Complete(std::string_view name, const Json* description, Plan::Step& step) const {
    if (plan_.is_open) ReadOpenParts(step, description);
    if (step.kind == Kind::kKernel) {
      CheckSignature(step, name);
    } else if (step.input_count != 1 || step.arguments.size() != 2 ||
               (!step.is_open && plan_.tensors[step.arguments[0]].type.byte_count() !=
                                     plan_.tensors[step.arguments[1]].type.byte_count())) {
      Malformed("the copy ", Quote(name), " needs one input and one output of equal size");
    }

    StepInfo info{std::string(name), step.kind == Kind::kCopy ? "copy" : "", {}, 0};
    if (description != nullptr) {
      info.template_name = (*description)["template"].AsString();
      step.flops = sizes_.Read((*description)["flops"]);
      info.flops = step.flops.number;
      info.sources = (*description)["sources"].AsStrings();
    }
    if (plan_.IsQueued(step)) {
      info.device = Device::kOpenCl;
      CheckQueuedStep(step, name);
      if (step.kind == Kind::kKernel) ReadLaunches(step, description, name);
    }
    return info;
  }

 private:
  // Reads a size that the step's preparation depends on.
  Size ReadSizeOf(Plan::Step& step, const Json& entry) const {
    const Size size = sizes_.Read(entry);
    step.mask |= plan_.sizes.MaskOf(size);
    step.is_open |= !size.is_number();
    return size;
  }

  void ReadOpenParts(Plan::Step& step, const Json* description) const {
    for (size_t id : step.arguments) {
      const Plan::Tensor& tensor = plan_.tensors[id];
      step.is_open |= tensor.is_open() || plan_.blocks[tensor.block].is_open;
      for (const Size size : tensor.sizes) step.mask |= plan_.sizes.MaskOf(size);
    }
    if (description == nullptr) return;
    if (const Json* sizes = description->Find("sizes")) {
      step.sizes = sizes_.ReadAll(*sizes);
      for (const Size size : step.sizes) step.mask |= plan_.sizes.MaskOf(size);
      step.is_open |= !step.sizes.empty();
    }
    if (const Json* results = description->Find("results")) {
      step.results = ReadSizeOf(step, *results);
      step.is_open = true;
    }
    if (const Json* bytes = description->Find("workspace_bytes")) {
      step.workspace_bytes = ReadSizeOf(step, *bytes);
      step.is_open = true;
    }
  }

  void CheckQueuedStep(const Plan::Step& step, std::string_view name) const {
    if (step.kind == Kind::kCopy) {
      if (!step.is_open && plan_.Overlap(step.arguments[0], step.arguments[1])) {
        Malformed("the copy ", Quote(name), " overwrites its own input");
      }
      return;
    }
    for (size_t id : step.arguments) {
      if (!plan_.IsOnOpenCl(id)) Malformed("step ", Quote(name), " has tensors on two devices");
      const Plan::Tensor& tensor = plan_.tensors[id];
      if (tensor.offset / tensor.type.dtype.bytes + tensor.type.element_count() > INT32_MAX) {
        Malformed("step ", Quote(name), " has a tensor that an int cannot index");
      }
    }
  }

  void ReadLaunches(Plan::Step& step, const Json* description, std::string_view name) const {
    constexpr size_t kMaxLocal = 1 << 20;  // Keeps the product of three from overflowing.
    const Json* entries = description != nullptr ? description->Find("launches") : nullptr;
    if (entries == nullptr) Malformed("the OpenCL step ", Quote(name), " lists no launches");
    step.launches = std::vector<Plan::Launch>(entries->AsArray().size());
    for (size_t index = 0; index < step.launches.size(); ++index) {
      const Json& entry = entries->children()[index];
      Plan::Launch& launch = step.launches[index];
      launch.function = entry["function"].AsString();
      for (size_t axis = 0; axis < 3; ++axis) {
        const Json& items = entry["global"].AsArray(3)[axis];
        launch.global[axis] = ReadSizeOf(step, items);
        const size_t global = items.IsInteger() ? items.AsIndex(INT32_MAX, "global size") : 0;
        const size_t local = entry["local"].AsArray(3)[axis].AsIndex(kMaxLocal, "local size");
        if ((global == 0 && !plan_.is_open) || local == 0 || global % local != 0) {
          Malformed(Quote(launch.function), " cannot cut ", global, " work items into groups of ",
                    local);
        }
        launch.local[axis] = local;
      }
    }
  }

  void CheckSignature(const Plan::Step& step, std::string_view name) const {
    std::string signature;
    for (size_t id : step.arguments) {
      const Plan::Tensor& tensor = plan_.tensors[id];
      bool has_open_axis = false;
      for (size_t axis = 0; axis + 1 < tensor.sizes.size(); ++axis) {
        has_open_axis |= !tensor.sizes[axis].is_number();
      }
      signature += Concat(signature.empty() ? "" : ",", tensor.type.dtype.name(), ":",
                          has_open_axis ? TextPiece("?") : tensor.type.element_count());
    }
    RequireSignature(name, step.kernel, std::move(signature), step.sizes.size());
  }

  const Plan& plan_;
  const SizeReader& sizes_;
};

}  // namespace

StepInfo CompleteStep(const Plan& plan, const SizeReader& sizes, std::string_view name,
                      const Json* description, Plan::Step& step) {
  return StepReader(plan, sizes).Complete(name, description, step);
}

[[gnu::cold]] std::vector<Plan::Derivation> ReadDerivations(const Json& node) {
  const Json* list = node.Find("derive");
  if (list == nullptr) return {};
  const std::string_view name = node["name"].AsString();
  std::vector<Plan::Derivation> steps(list->AsArray().size());
  bool is_scratch_filled = false, is_valid = !steps.empty();
  for (size_t index = 0; index < steps.size(); ++index) {
    const Json& entry = list->children()[index];
    Plan::Derivation& step = steps[index];
    step.kernel = entry["func_name"].AsString();
    step.inputs = entry["inputs"].AsStrings();
    const Json::List sizes = entry["sizes"].AsArray();
    step.sizes = std::vector<int32_t>(sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      step.sizes[i] = static_cast<int32_t>(sizes[i].AsIndex(size_t{INT32_MAX} + 1, "size"));
    }
    if (const Json* bytes = entry.Find("scratch_bytes")) {
      step.scratch_bytes = bytes->AsIndex(kMaxTensorBytes, "scratch_bytes");
    }
    const bool writes_scratch = step.scratch_bytes != 0;
    is_valid &= step.inputs.size() <= Plan::Derivation::kMaxInputs &&
                Contains(step.inputs, "") == is_scratch_filled &&
                !(writes_scratch && is_scratch_filled);
    is_scratch_filled = writes_scratch;
    std::string signature = "uint8:?";
    for (size_t i = 0; i < step.inputs.size(); ++i) signature += ",uint8:?";
    RequireSignature(name, step.kernel, std::move(signature), sizes.size());
  }
  if (!is_valid || is_scratch_filled) Malformed("the steps of ", Quote(name), " do not derive it");
  return steps;
}

}  // namespace tvmdeploy
