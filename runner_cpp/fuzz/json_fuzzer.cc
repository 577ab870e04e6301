// mod.json: the JSON parser, the manifest and the plans. Checks what plan.h promises of a plan.
// It then walks each plan that has symbols.
#include "harness.h"
#include "open_walk.h"
#include "package/manifest.h"

namespace tvmdeploy::fuzz {
namespace {

void CheckStep(const Plan& plan, const Plan::Step& step) {
  for (size_t i = 0; i < step.arguments.size(); ++i) {
    const auto role = plan.blocks[plan.tensors.at(step.arguments[i]).block].role;
    const bool is_constant =
        role == Plan::Block::Role::kInput || role == Plan::Block::Role::kWeight;
    Require(i < step.input_count || !is_constant, "no step writes an input or a weight");
  }
  for (const Plan::Launch& launch : step.launches) {
    for (size_t axis = 0; axis < 3; ++axis) {
      Require(static_cast<size_t>(launch.global[axis].number) % launch.local[axis] == 0,
              "a work-group divides its launch");
    }
  }
}

void CheckPlan(const Plan& plan) {
  for (const Plan::Tensor& tensor : plan.tensors) {
    const size_t size = plan.blocks.at(tensor.block).size;
    Require(tensor.type.IsValid(), "a tensor's size does not overflow");
    Require(plan.blocks[tensor.block].is_open ||
                (tensor.offset <= size && tensor.type.byte_count() <= size - tensor.offset),
            "a tensor lies inside its block");
  }
  const auto require_own_block = [&](size_t id) {
    const Plan::Tensor& tensor = plan.tensors.at(id);
    const Plan::Block& block = plan.blocks[tensor.block];
    Require(tensor.offset == 0 && tensor.is_open() == block.is_open &&
                (block.is_open || tensor.type.byte_count() == block.size),
            "an input, weight, state or head fills its block");
  };
  for (size_t id : plan.inputs) require_own_block(id);
  for (size_t id : plan.heads) require_own_block(id);
  for (const Plan::Named& weight : plan.weights) require_own_block(weight.tensor);
  for (const Plan::Named& state : plan.states) require_own_block(state.tensor);
  for (const Plan::Step& step : plan.steps) CheckStep(plan, step);
  for (const Plan::Control& control : plan.controls) {
    Require(control.step <= plan.steps.size() && control.target.step <= plan.steps.size() &&
                control.target.control <= plan.controls.size(),
            "a jump stays inside the plan");
  }
  Require(plan.steps.size() == plan.step_infos.size() &&
              plan.inputs.size() == plan.input_infos.size() &&
              plan.outputs.size() == plan.output_infos.size(),
          "the descriptions run parallel to the lists");
}

}  // namespace

void Fuzz(ByteSpan input) {
  Package package;
  package.name = "fuzzed";
  package.manifest = input;
  const ManifestReader reader(package);
  const Manifest manifest = reader.ReadManifest();
  for (size_t index = 0; index < manifest.variants.size(); ++index) {
    Require(manifest.variants[index].method < manifest.methods.size(), "a variant has a method");
    Attempt([&] {
      const Plan plan = reader.ReadPlan(manifest, index);
      CheckPlan(plan);
      if (plan.is_open && plan.device == Device::kCpu) WalkOpenPlan(plan);
    });
  }
}

}  // namespace tvmdeploy::fuzz
