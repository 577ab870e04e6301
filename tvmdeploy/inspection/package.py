"""Gathers the facts of a package from its manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from tvmdeploy.inspection.facts import (
    KernelFacts,
    MethodFacts,
    PackageFacts,
    PlanFacts,
    Tensor,
    VariantFacts,
    totals,
)
from tvmdeploy.inspection.generation import describe_generation
from tvmdeploy.inspection.shapes import dimensions_of, tensor_of
from tvmdeploy.package import Method, Package, Variant
from tvmdeploy.package.dimensions import open_dimensions
from tvmdeploy.package.encoding import damaged
from tvmdeploy.package.json_fields import to_json
from tvmdeploy.package.manifest import LIBRARY, MEMBER_NAMES, PROGRAMS
from tvmdeploy.package.plan import (
    BranchStep,
    CheckStep,
    ControlStep,
    DerivedWeight,
    Input,
    LoopStep,
    Plan,
    RandomStep,
    SizeStep,
    State,
    Step,
    ViewStep,
    Weight,
)
from tvmdeploy.package.sealing import is_sealed
from tvmdeploy.sizes import evaluate

_TAR_MAGIC = slice(257, 262)
_CONTROL_STEPS: dict[type, str] = {
    SizeStep: "size",
    RandomStep: "random",
    CheckStep: "check",
    BranchStep: "branch",
    LoopStep: "loop",
}


def is_package(path: Path) -> bool:
    """Damaged packages count too, so that the package reader says what is wrong with them."""
    if path.is_dir():
        return any((path / name).exists() for name in MEMBER_NAMES)
    if is_sealed(path):
        return True
    if ".tar" in path.suffixes[-2:] and path.suffix != ".onnx":
        return True
    try:
        with path.open("rb") as file:
            return file.read(_TAR_MAGIC.stop)[_TAR_MAGIC] == b"ustar"
    except OSError:
        return False


def describe_package(package: Package, sizes: Mapping[str, int] | None = None) -> PackageFacts:
    """Its work and memory are those at `sizes`, and at the typical values of other symbols."""
    try:
        return _describe(package, sizes or {})
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(package.path, f"its mod.json is malformed ({error!r})") from error


def _describe(package: Package, sizes: Mapping[str, int]) -> PackageFacts:
    manifest = package.manifest
    variants = [(method, variant) for method in package.methods for variant in method.variants]
    code = {"cpu": package.members[LIBRARY].size}
    programs = {manifest.opencl, *(variant.opencl for _, variant in variants)}
    if sources := [program.source for program in programs if program]:
        code["opencl_source"] = sum(len(source.encode()) for source in sources)
    if PROGRAMS in package.members:
        code["opencl_binaries"] = package.members[PROGRAMS].size
    if tuning := manifest.tuning:
        counts = {key: int(tuning[key]) for key in ("found", "kernels")}
        tuning = counts | {"devices": list(map(str, tuning["devices"]))}
    methods = [_method(method) for method in package.methods]
    generation, cache = manifest.generation, list(map(tensor_of, manifest.state))
    return PackageFacts(
        path=str(package.path),
        producer=manifest.producer,
        target=asdict(package.target),
        inputs=methods[0].inputs,
        frozen_inputs=[Tensor(x.name, x.dtype, list(x.shape)) for x in manifest.frozen_inputs],
        outputs=methods[0].outputs,
        dimensions=methods[0].dimensions,
        code_bytes=code,
        tuning=tuning or None,
        checks=manifest.checks,
        placement=[
            {key: str(node[key]) for key in ("name", "operator", "device", "reason")}
            | {key: str(node[key]) for key in ("precision", "weights") if key in node}
            for node in manifest.placement.get("nodes", [])
        ],
        methods=methods,
        plans=[_plan(method, v, sizes) for method, v in variants if not v.unknown_features],
        generation=describe_generation(generation, cache, generation.files) if generation else None,
    )


def _method(method: Method) -> MethodFacts:
    variants = [VariantFacts(v.name, v.device, to_json(v.requires)) for v in method.variants]
    inputs, outputs = (list(map(tensor_of, specs)) for specs in (method.inputs, method.outputs))
    return MethodFacts(method.name, inputs, outputs, dimensions_of(method.inputs), variants)


def _plan(method: Method, variant: Variant, stated: Mapping[str, int]) -> PlanFacts:
    plan = variant.plan
    values = {symbol.name: stated.get(symbol.name, symbol.typical) for symbol in method.symbols}
    sizes: Counter[int] = Counter()
    for tensor in plan.tensors:
        end = evaluate(tensor.offset + tensor.nbytes, values)
        sizes[tensor.storage] = max(sizes[tensor.storage], end)
    workspaces = (step.info.workspace_bytes or 0 for step in plan.steps if step.info)
    controls = (kind for node in plan.nodes if (kind := _CONTROL_STEPS.get(type(node))))
    weights = {node.outputs[0].storage for node in plan.nodes if isinstance(node, Weight)}
    derived = {node.outputs[0].storage for node in plan.nodes if isinstance(node, DerivedWeight)}
    external = {node.outputs[0].storage for node in plan.nodes if isinstance(node, Input)}
    external |= {plan.tensor(head).storage for head in plan.heads}
    state = {node.outputs[0].storage for node in plan.nodes if isinstance(node, State)}
    arenas: Counter[str] = Counter()
    for storage, device in {tensor.storage: tensor.device for tensor in plan.tensors}.items():
        if storage not in external and storage not in weights and storage not in state:
            arenas[device] += sizes[storage]

    kernels = _kernels(method, plan, values)
    return PlanFacts(
        method=method.name,
        variant=variant.name,
        device=variant.device,
        sizes={name: values[name] for name in open_dimensions(method.inputs)},
        control_steps=dict(Counter(controls)),
        flops=sum(kernel.flops for kernel in kernels),
        weight_bytes=sum(sizes[storage] for storage in weights),
        derived_weight_bytes=sum(sizes[storage] for storage in derived),
        input_output_bytes=sum(sizes[storage] for storage in external - weights),
        arena_bytes=dict(arenas),
        workspace_bytes=max([plan.workspace_bytes, *(evaluate(n, values) for n in workspaces)]),
        reserved_bytes=sum(each.bytes for each in plan.reserved),
        templates=totals([(kernel.template, kernel.flops) for kernel in kernels]),
        kernels=kernels,
    )


def _kernels(method: Method, plan: Plan, values: Mapping[str, int]) -> list[KernelFacts]:
    kernels: dict[int, KernelFacts] = {}
    # For each node, the kernels and inputs whose data it holds. Views pass on what they cover.
    origins: dict[int, list[int]] = {}
    for at, node in enumerate(plan.nodes):
        read = list(dict.fromkeys(each for source, _ in node.inputs for each in origins[source]))
        if not isinstance(node, Step) or isinstance(node, ControlStep):
            origins[at] = [at] if isinstance(node, Input) else []
        elif isinstance(node, ViewStep):
            origins[at] = read
        elif node.info is None:
            raise ValueError(f"'kernels' does not list {node.name}")
        else:
            origins[at] = [at]
            kernels[at] = KernelFacts(
                name=node.name,
                template=node.info.template,
                device=node.outputs[0].device if node.outputs else "cpu",
                flops=max(evaluate(node.info.flops, values), 0),
                sources=list(node.info.sources),
                after=[kernels[each].name for each in read if each in kernels],
                inputs=[plan.nodes[each].name for each in read if each not in kernels],
                outputs=[],
            )
    for spec, head in zip(method.outputs, plan.heads, strict=False):
        for origin in origins[head.node]:
            if origin in kernels:
                kernels[origin].outputs.append(spec.name)
    return list(kernels.values())
