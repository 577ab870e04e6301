#include "runtime/step_errors.h"

#include "base/text.h"

namespace tvmdeploy {
namespace {

using Kind = Plan::Control::Kind;

// By term: whether the control step's sizes are computed from it.
std::vector<uint8_t> TermsBehind(const Plan& plan, const Plan::Control& control) {
  std::vector<uint8_t> is_behind(plan.sizes.terms.size());
  std::vector<size_t> pending;
  const auto add = [&](Size size) {
    if (size.is_number() || is_behind[size.term]) return;
    is_behind[size.term] = true;
    pending.push_back(size.term);
  };
  add(control.left);
  add(control.right);
  while (!pending.empty()) {
    const size_t term = pending.back();
    pending.pop_back();
    add(plan.sizes.terms[term].left);
    add(plan.sizes.terms[term].right);
    if (term >= plan.sizes.symbols.size()) continue;
    for (const Plan::Control& other : plan.controls) {
      if (other.kind == Kind::kAssign && other.symbol == term) add(other.left);
    }
  }
  return is_behind;
}

// As in " Here 'n' is 3 (axis 1 of 'ids', axis 1 of 'mask')."
std::string DescribeDimensions(const Plan& plan, const Plan::Control& control,
                               const SizeValues& values) {
  const std::vector<uint8_t> is_behind = TermsBehind(plan, control);
  std::string text;
  for (uint32_t symbol = 0; symbol < plan.sizes.symbols.size(); ++symbol) {
    if (!is_behind[symbol]) continue;
    std::string axes;
    for (size_t input = 0; input < plan.inputs.size(); ++input) {
      const std::vector<Size>& sizes = plan.tensors[plan.inputs[input]].sizes;
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (sizes[axis].term != symbol) continue;
        axes += Concat(axes.empty() ? "" : ", ", "axis ", axis, " of ",
                       Quote(plan.input_infos[input].name));
      }
    }
    if (axes.empty()) continue;
    text += Concat(text.empty() ? " Here " : ", ", Quote(plan.sizes.symbols[symbol].name), " is ",
                   *values.Find(symbol), " (", axes, ")");
  }
  return text.empty() ? text : text + ".";
}

}  // namespace

std::string StepTitle(const StepInfo& step) {
  if (step.sources.empty()) return Concat("Step ", Quote(step.name));
  return Concat("Step ", Quote(step.name), " (", QuoteAll(step.sources), ")");
}

void FailKernel(const StepInfo& step, KernelStatus status) {
  if (status == KernelStatus::kOutOfMemory) {
    Fail(ErrorKind::kDevice, StepTitle(step),
         " ran out of memory. Free some on the device, or use fewer threads.");
  }
  Fail(
      ErrorKind::kBadInput, StepTitle(step),
      " got an index that is out of range. Check the inputs that hold indices, such as token ids.");
}

void RefuseUnsetInput(const TensorInfo& input) {
  Fail(ErrorKind::kUsage, "The input ", Quote(input.name),
       " has no value. Set or bind it before running.");
}

void FailDisagreement(const Plan& plan, size_t input, size_t axis, int64_t earlier,
                      int64_t extent) {
  const std::string& name = plan.input_infos[input].axes[axis].name;
  for (const TensorInfo& first : plan.input_infos) {
    for (size_t first_axis = 0; first_axis < first.axes.size(); ++first_axis) {
      if (first.axes[first_axis].name != name) continue;
      Fail(ErrorKind::kBadInput, "The inputs disagree on the dimension ", Quote(name), ": axis ",
           first_axis, " of ", Quote(first.name), " is ", earlier, ", and axis ", axis, " of ",
           Quote(plan.input_infos[input].name), " is ", extent, ". Give them the same size.");
    }
  }
  __builtin_unreachable();
}

void FailLength(const TensorInfo& output, int64_t extent) {
  Fail(ErrorKind::kBadInput, "The output ", Quote(output.name), " came out with length ", extent,
       ", which does not fit ", ShapeText(output.type.shape),
       ". Check the inputs, or rebuild the package.");
}

void FailControl(const Plan& plan, const Plan::Control& control, int64_t left, int64_t right,
                 const SizeValues& values) {
  std::string fault;
  if (control.kind == Kind::kCheckEqual || control.kind == Kind::kCheckAtMost) {
    std::string_view message = control.message;
    if (EndsWith(message, ".")) message.remove_suffix(1);
    fault = Concat(" cannot take these sizes: ", Printable(message), " (", left,
                   control.kind == Kind::kCheckEqual ? " is not " : " is above ", right, ").");
  } else {
    const Dimension& symbol = plan.sizes.symbols[control.symbol];
    fault = Concat(" computed ", left, " for the size ", Quote(symbol.name), ", which must be ",
                   symbol.range_text(), ".");
  }
  Fail(ErrorKind::kBadInput, StepTitle(control.info), fault,
       DescribeDimensions(plan, control, values), " Check the inputs.");
}

}  // namespace tvmdeploy
