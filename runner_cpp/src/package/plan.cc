#include "package/plan.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "package/controls.h"
#include "package/signature.h"
#include "package/steps.h"
#include "state/state.h"

namespace tvmdeploy {
namespace {

using Kind = Plan::Step::Kind;
using Role = Plan::Block::Role;

constexpr int64_t kCpuDeviceIndex = 1;
constexpr int64_t kOpenClDeviceIndex = 4;

constexpr int kMaxNesting = 64;

[[noreturn]] void RefuseStep(std::string_view function, const char* feature) {
  Malformed("a plan with a ", function, " step must require the runner feature ", feature);
}

class PlanReader {
 public:
  PlanReader(const Json& signature, const Json* method, const Json* state, const Json& entry,
             const Json& graph)
      : signature_(signature),
        state_(state),
        entry_(entry),
        graph_(graph),
        nodes_(graph["nodes"].AsArray()),
        sizes_(method, plan_.sizes),
        is_input_symbol_(plan_.sizes.symbols.size()) {}

  Plan Read() && {
    if (entry_["device"].AsString() == DeviceName(Device::kOpenCl)) plan_.device = Device::kOpenCl;
    plan_.workspace_bytes = entry_["workspace_bytes"].AsIndex(kMaxTensorBytes, "workspace_bytes");
    plan_.is_open = sizes_.has_symbols();
    plan_.input_infos = ReadInterface(signature_["inputs"], sizes_, plan_.sizes);
    plan_.output_infos = ReadInterface(signature_["outputs"], sizes_, plan_.sizes);
    ReadTensors();
    ReadRows();
    ReadInputsAndWeights();
    ReadOutputs();
    ReadReserved();
    ReadSteps();
    return std::move(plan_);
  }

 private:
  void ReadTensors() {
    const Json& attrs = graph_["attrs"];
    const size_t count = attrs["dltype"].AsArray(2)[1].AsArray().size();
    const auto column = [&](const char* name) {
      return attrs[name].AsArray(2)[1].AsArray(count).begin();
    };
    const Json* dtypes = column("dltype");
    const Json* shapes = column("shape");
    const Json* storage_ids = column("storage_id");
    const Json* offsets = column("storage_offset");
    const Json* devices = column("device_index");

    const bool may_use_opencl = plan_.device == Device::kOpenCl;
    plan_.tensors = std::vector<Plan::Tensor>(count);
    for (size_t i = 0; i < count; ++i) {
      const int64_t device_index = devices[i].AsInteger();
      const bool on_opencl = may_use_opencl && device_index == kOpenClDeviceIndex;
      if (!on_opencl && device_index != kCpuDeviceIndex) {
        Malformed("tensor ", i, " of the ", may_use_opencl ? "OpenCL" : "CPU",
                  " plan is on device type ", device_index);
      }
      const Device device = on_opencl ? Device::kOpenCl : Device::kCpu;
      Plan::Tensor& tensor = plan_.tensors[i];
      tensor.type.dtype = ReadDType(dtypes[i]);
      ReadExtent(shapes[i], offsets[i], tensor);
      if (tensor.offset % tensor.type.dtype.bytes != 0) {
        Malformed("tensor ", i, " has a misaligned offset");
      }
      const auto [found, is_new] =
          block_of_storage_.emplace(storage_ids[i].AsInteger(), plan_.blocks.size());
      if (is_new) plan_.blocks.push_back({Role::kIntermediate, 0, device});
      Plan::Block& block = plan_.blocks[found->second];
      if (block.device != device) Malformed("the block of tensor ", i, " is on two devices");
      tensor.block = found->second;
      block.is_open |= tensor.is_open();
      block.size = std::max(block.size, tensor.offset + tensor.type.byte_count());
    }
  }

  void ReadExtent(const Json& shape, const Json& offset, Plan::Tensor& tensor) const {
    const size_t rank = shape.AsArray().size();
    std::vector<Size> sizes(rank + 1);
    tensor.type.shape = Shape(rank);
    bool is_open = false;
    for (size_t axis = 0; axis <= rank; ++axis) {
      sizes[axis] = sizes_.Read(axis < rank ? shape.children()[axis] : offset);
      is_open |= !sizes[axis].is_number();
      if (axis < rank) tensor.type.shape[axis] = sizes[axis].number;
    }
    if (!tensor.type.IsValid()) {
      Malformed("the shape ", Quote(ShapeText(tensor.type.shape)), " is out of range");
    }
    if (is_open) {
      tensor.sizes = std::move(sizes);
    } else {
      tensor.offset = offset.AsIndex(kMaxTensorBytes, "storage_offset");
    }
  }

  void ReadReserved() {
    for (Plan::Block& block : plan_.blocks) {
      if (block.is_open) block.size = 0;
    }
    const Json* reserved = plan_.is_open ? entry_.Find("reserved") : nullptr;
    if (reserved == nullptr) return;
    for (const Json& entry : reserved->AsArray()) {
      const auto found = block_of_storage_.find(entry.AsArray(2)[0].AsInteger());
      const int64_t bytes = entry.children()[1].AsInteger();
      if (found == block_of_storage_.end() || bytes < 0) Malformed("a reserved block is wrong");
      Plan::Block& block = plan_.blocks[found->second];
      // A loose bound may be more than any device has. Such a block grows instead.
      if (block.is_open && bytes <= int64_t{kMaxTensorBytes}) {
        block.size = static_cast<size_t>(bytes);
      }
    }
  }

  void ReadRows() {
    for (const Json& row : graph_["node_row_ptr"].AsArray(nodes_.size() + 1)) {
      rows_.push_back(row.AsIndex(plan_.tensors.size() + 1, "node_row_ptr"));
    }
    if (rows_.front() != 0 || rows_.back() != plan_.tensors.size() ||
        !std::is_sorted(rows_.begin(), rows_.end())) {
      Malformed("node_row_ptr is not a running total of the tensors");
    }
  }

  size_t OutputCount(size_t node) const { return rows_[node + 1] - rows_[node]; }

  // Resolves [node, output, 0], where the node must come before `node_limit`.
  size_t TensorOf(const Json& reference, size_t node_limit) const {
    const Json::List parts = reference.AsArray(3);
    const size_t node = parts[0].AsIndex(node_limit, "node");
    return rows_[node] + parts[1].AsIndex(OutputCount(node), "output");
  }

  // An input, weight or head may lie in the caller's memory, which is exactly the tensor's size.
  void ClaimBlock(size_t tensor_id, Role role, std::string_view name, bool is_open = false) {
    const Plan::Tensor& tensor = plan_.tensors[tensor_id];
    Plan::Block& block = plan_.blocks[tensor.block];
    if (block.role != Role::kIntermediate || tensor.is_open() != is_open ||
        !(is_open ? tensor.sizes.back() == Size{} : block.size == tensor.type.byte_count())) {
      Malformed(Quote(name), " does not fill a block of its own");
    }
    block.role = role;
    block.is_open = is_open;
  }

  // `entry` is the one that `info` was read from.
  void RequireType(size_t tensor_id, const TensorInfo& info, const Json& entry) const {
    const Plan::Tensor& tensor = plan_.tensors[tensor_id];
    bool matches = tensor.type == info.type;
    if (info.is_open()) {
      matches = tensor.type.dtype == info.type.dtype && tensor.sizes.size() == info.axes.size() + 1;
      for (size_t axis = 0; matches && axis < info.axes.size(); ++axis) {
        matches = tensor.sizes[axis] == sizes_.Read(entry["dims"].children()[axis]);
      }
    }
    if (!matches) {
      Malformed(Quote(info.name), " is ", info.text(), " in the metadata but ",
                tensor.is_open() ? "of other sizes" : tensor.type.text(), " in the plan");
    }
  }

  void ReadInputsAndWeights() {
    std::map<std::string_view, size_t> null_nodes;
    for (size_t node = 0; node < nodes_.size(); ++node) {
      if (nodes_[node]["op"].AsString() != "null") continue;
      const std::string_view name = nodes_[node]["name"].AsString();
      if (OutputCount(node) != 1) Malformed("node ", Quote(name), " must have one output");
      if (!null_nodes.emplace(name, node).second) {
        Malformed("two inputs or weights are named ", Quote(name));
      }
    }
    std::vector<uint8_t> is_input(plan_.tensors.size());
    for (const TensorInfo& info : plan_.input_infos) {
      const auto found = null_nodes.find(info.name);
      if (found == null_nodes.end()) Malformed("the input ", Quote(info.name), " has no node");
      const size_t tensor = rows_[found->second];
      RequireType(tensor, info, signature_["inputs"].children()[plan_.inputs.size()]);
      ClaimBlock(tensor, Role::kInput, info.name, info.is_open());
      for (const Size size : plan_.tensors[tensor].sizes) {
        if (size.is_number()) continue;
        if (size.term >= is_input_symbol_.size()) {
          Malformed("the input ", Quote(info.name), " has a formula for an axis");
        }
        is_input_symbol_[size.term] = true;
      }
      plan_.inputs.push_back(tensor);
      is_input[tensor] = true;
    }
    for (const auto& [name, node] : null_nodes) {
      const size_t tensor = rows_[node];
      if (is_input[tensor]) continue;
      const bool is_state = state_ != nullptr && IsState(*state_, name, plan_, tensor);
      std::vector<Plan::Named>& list = is_state ? plan_.states : plan_.weights;
      list.push_back({std::string(name), tensor});
      ClaimBlock(tensor, is_state ? Role::kState : Role::kWeight, list.back().name);
      if (!is_state) list.back().derivations = ReadDerivations(nodes_[node]);
    }
  }

  void ReadOutputs() {
    std::vector<size_t>& heads = plan_.heads;
    for (const Json& head : graph_["heads"].AsArray()) {
      const size_t index = heads.size();
      heads.push_back(TensorOf(head, nodes_.size()));
      ClaimBlock(heads.back(), Role::kHead, Concat("head ", index),
                 index < plan_.output_infos.size() && plan_.output_infos[index].is_open());
    }
    if (heads.size() < plan_.output_infos.size()) Malformed("there are fewer heads than outputs");
    for (size_t i = 0; i < plan_.output_infos.size(); ++i) {
      const TensorInfo& info = plan_.output_infos[i];
      const Json& entry = signature_["outputs"].children()[i];
      RequireType(heads[i], info, entry);
      Plan::Output output{heads[i], std::nullopt};
      if (const Json* length = entry.Find("length")) {
        output.length = {heads[(*length)["head"].AsIndex(heads.size(), "head")],
                         (*length)["axis"].AsIndex(info.type.shape.size(), "axis")};
        if (info.is_open() || !IsOneInt64(output.length->tensor)) {
          Malformed("the length of ", Quote(info.name), " is not one int64");
        }
      }
      plan_.outputs.push_back(output);
    }
  }

  bool IsOneInt64(size_t tensor) const {
    const TensorType& type = plan_.tensors[tensor].type;
    return type.dtype == DType{DType::kInt, 8} && type.element_count() == 1;
  }

  void ReadSteps() {
    descriptions_ = std::vector<const Json*>(nodes_.size());
    for (const Json& kernel : entry_["kernels"].AsArray()) {
      descriptions_[kernel["node"].AsIndex(nodes_.size(), "node")] = &kernel;
    }
    ReadBody(0, nodes_.size(), 0);
  }

  void ReadBody(size_t node, size_t end, int depth) {
    if (depth > kMaxNesting) Malformed("its bodies are nested more than ", kMaxNesting, " deep");
    for (; node < end; ++node) {
      const std::string_view op = nodes_[node]["op"].AsString();
      if (op == "null") continue;
      if (op != "tvm_op") Malformed("the op ", Quote(op), " is unknown");
      const std::string_view function = nodes_[node]["attrs"]["func_name"].AsString();
      if (function == "__delegate") RefuseStep(function, "delegates");
      if (!IsControl(function)) {
        ReadStep(node, descriptions_[node]);
        continue;
      }
      if (!plan_.is_open) RefuseStep(function, "symbols");
      if (OutputCount(node) != 0) Malformed("a ", function, " step has outputs");
      if (function == "__branch" || function == "__loop") {
        node = ReadBodies(node, end, depth, function == "__loop");
      } else {
        ReadSimpleControl(node, function);
      }
    }
  }

  Plan::Position Here() const { return {plan_.steps.size(), plan_.controls.size()}; }

  // It starts as a jump that is always taken.
  Plan::Control& AddControl(size_t node) {
    Plan::Control& control = plan_.controls.emplace_back();
    control.step = plan_.steps.size();
    control.info.name = nodes_[node]["name"].AsString();
    return control;
  }

  // Returns the last node of the branch or loop.
  size_t ReadBodies(size_t node, size_t end, int depth, bool is_loop) {
    const Json& settings = nodes_[node]["control"];
    const auto read_body = [&](size_t last, const char* key) {
      const size_t count = settings[key].AsIndex(end - last, key);
      ReadBody(last + 1, last + 1 + count, depth + 1);
      return last + count;
    };
    const Plan::Position test = Here();
    AddControl(node).left = sizes_.Read(settings["condition"]);
    size_t last = read_body(node, is_loop ? "body_nodes" : "then_nodes");
    const size_t jump = plan_.controls.size();
    AddControl(node);
    plan_.controls[test.control].target = Here();
    if (!is_loop) last = read_body(last, "else_nodes");
    plan_.controls[jump].target = is_loop ? test : Here();
    return last;
  }

  void ReadSimpleControl(size_t node, std::string_view function) {
    Plan::Control& control = AddControl(node);
    ReadControl(function, nodes_[node]["control"], sizes_, control);
    if (function != "__check" && is_input_symbol_[control.symbol]) {
      Malformed("step ", Quote(control.info.name), " sets a dimension of an input");
    }
    if (control.kind != Plan::Control::Kind::kRead) return;
    control.tensor = TensorOf(nodes_[node]["inputs"].AsArray(1)[0], node);
    if (!IsOneInt64(control.tensor) || plan_.IsOnOpenCl(control.tensor)) {
      Malformed("step ", Quote(control.info.name), " does not read one int64 on the CPU");
    }
  }

  void ReadStep(size_t node, const Json* description) {
    const std::string_view name = nodes_[node]["name"].AsString();
    const Json& attrs = nodes_[node]["attrs"];
    const std::string_view function = attrs["func_name"].AsString();
    Plan::Step step;
    step.kind = function == "__copy" ? Kind::kCopy : Kind::kKernel;
    if (step.kind == Kind::kKernel) step.kernel = function;
    for (const Json& input : nodes_[node]["inputs"].AsArray()) {
      step.arguments.push_back(TensorOf(input, node));
    }
    const size_t input_count = step.input_count = step.arguments.size();
    if (attrs["num_inputs"].AsString() != Concat(input_count) ||
        attrs["num_outputs"].AsString() != Concat(OutputCount(node))) {
      Malformed("step ", Quote(name), " miscounts its inputs or outputs");
    }
    if (function == "__nop") return;

    for (size_t tensor = rows_[node]; tensor < rows_[node + 1]; ++tensor) {
      const Role role = plan_.blocks[plan_.tensors[tensor].block].role;
      if (role == Role::kInput || role == Role::kWeight) {
        Malformed("step ", Quote(name), " writes to an input or a weight");
      }
      step.arguments.push_back(tensor);
    }
    plan_.step_infos.push_back(CompleteStep(plan_, sizes_, name, description, step));
    plan_.steps.push_back(std::move(step));
  }

  const Json& signature_;
  const Json* const state_;
  const Json& entry_;
  const Json& graph_;
  const Json::List nodes_;
  std::vector<size_t> rows_;
  std::vector<const Json*> descriptions_;  // By node: its entry of `kernels`.
  std::map<int64_t, size_t> block_of_storage_;
  Plan plan_;
  const SizeReader sizes_;
  std::vector<uint8_t> is_input_symbol_;
};

}  // namespace

bool Plan::IsQueued(const Step& step) const {
  return std::any_of(step.arguments.begin(), step.arguments.end(),
                     [&](size_t tensor) { return IsOnOpenCl(tensor); });
}

bool Plan::Overlap(size_t first, size_t second) const {
  const Tensor& a = tensors[first];
  const Tensor& b = tensors[second];
  return a.block == b.block &&
         std::max(a.offset, b.offset) <
             std::min(a.offset + a.type.byte_count(), b.offset + b.type.byte_count());
}

Plan DecodePlan(const Json& signature, const Json* method, const Json* state, const Json& entry,
                const Json& graph) {
  return PlanReader(signature, method, state, entry, graph).Read();
}

}  // namespace tvmdeploy
