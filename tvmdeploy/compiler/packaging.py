"""Writes compiled calls as a package: a whole build's, or a bare list of them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmdeploy.compiler.build import Build, package_target
from tvmdeploy.compiler.codegen import WEIGHT_ALIGNMENT
from tvmdeploy.compiler.passes.placement import placement_report
from tvmdeploy.compiler.planning.memory import Arenas, plan_arenas
from tvmdeploy.compiler.planning.plan import make_plan
from tvmdeploy.compiler.planning.weights import Weights
from tvmdeploy.compiler.steps import Call, Program, cpu_features_of
from tvmdeploy.compiler.views import Block
from tvmdeploy.package import Manifest, Method, Package, PackageTarget, TensorSpec, write_package
from tvmdeploy.package.generation import file_tensor_name
from tvmdeploy.package.manifest import (
    MAIN,
    FrozenInput,
    OpenClProgram,
    Requirements,
    Variant,
)
from tvmdeploy.package.plan import ControlStep, DerivedWeight
from tvmdeploy.toolchain.target import variant_device

_MAX_RECORDED_BYTES = 4096

_ByDevice = Mapping[str, tuple[Program, Sequence[Call], Arenas]]


@dataclass(frozen=True)
class Code:
    """The generated code that the variants of a package share."""

    target: PackageTarget
    library: bytes
    workspace_bytes: int = 0
    opencl: OpenClProgram | None = None


def write_build(
    build: Build,
    path: Path,
    programs: bytes | None = None,
    *,
    checks: Mapping[str, str] | None = None,
) -> Package:
    """`programs` is a device's program cache, to be embedded. `checks` is as in `Manifest`."""
    model, graph = build.model, build.preferred.graph
    opencl = build.opencl if "opencl" in map(variant_device, build.variants) else None
    # What only some variants use is among their own requirements.
    target = package_target(build.target)
    common = set(target.cpu_features).intersection(*filter(None, build.cpu_features.values()))
    target = replace(target, cpu_features=tuple(sorted(common)))
    manifest, weights = _manifest(
        Code(target, build.library, build.workspace_bytes, opencl),
        {
            method: {name: (m.program, m.calls, m.arenas) for name, m in variants.items()}
            for method, variants in build.methods.items()
        },
    )
    files = {name: file_tensor_name(content) for name, content in model.files.items()}
    # They go first, so that the host reads no weights to reach them.
    arrays = {files[name]: np.frombuffer(each, np.uint8) for name, each in model.files.items()}
    manifest = replace(
        manifest,
        generation=model.generation and replace(model.generation, files=files),
        frozen_inputs=tuple(_frozen(*each) for each in graph.frozen.items()),
        checks=dict(checks or {}),
        placement=_placement(build),
        precision=asdict(build.options.precision),
        quantization=graph.quantization or None,
        tuning=build.tuning,
    )
    return write_package(path, build.library, manifest, arrays | weights.arrays, programs)


def write_calls(program: Program, calls: Sequence[Call], code: Code, path: Path) -> Package:
    """A package with one variant, for calls that come from no graph."""
    variants = {"opencl" if code.opencl else "cpu": (program, calls, plan_arenas(program, calls))}
    manifest, weights = _manifest(code, {MAIN: variants})
    return write_package(path, code.library, manifest, weights.arrays)


def _placement(build: Build) -> dict[str, Any]:
    modules = [next(iter(variants.values())) for variants in build.methods.values()]
    return placement_report([(m.placement, m.graph) for m in modules if m.placement])


def _manifest(code: Code, planned: Mapping[str, _ByDevice]) -> tuple[Manifest, Weights]:
    programs = [next(iter(variants.values()))[0] for variants in planned.values()]
    state = {name: block for program in programs for name, block in program.state.items()}
    weights = Weights([*state, *(name for program in programs for name in program.inputs)])
    # A generator loads every method under the name that suited one, so they need the same.
    needs = {
        variant: cpu_features_of([call for each in planned.values() for call in each[variant][1]])
        for variant in next(iter(planned.values()))
    }
    methods = tuple(_method(name, each, needs, code, weights) for name, each in planned.items())
    return Manifest(code.target, methods, _specs(state), WEIGHT_ALIGNMENT, code.opencl), weights


def _method(
    name: str,
    by_device: _ByDevice,
    needs: Mapping[str, frozenset[str]],
    code: Code,
    weights: Weights,
) -> Method:
    opencl, program, variants = code.opencl, next(iter(by_device.values()))[0], []
    symbols = tuple(dict.fromkeys(s for each, _, _ in by_device.values() for s in each.symbols))
    for variant, planned in by_device.items():
        device = variant_device(variant)
        own = tuple(sorted(needs[variant].difference(code.target.cpu_features)))
        extensions = opencl.extensions if opencl and device == "opencl" else ()
        plan = make_plan(*planned, weights, code.workspace_bytes)
        has_control = any(isinstance(node, ControlStep) for node in plan.nodes)
        uses = {
            "symbols": symbols or has_control,
            "state": program.state,
            "derived_weights": any(isinstance(node, DerivedWeight) for node in plan.nodes),
        }
        features = tuple(feature for feature, is_used in uses.items() if is_used)
        variants.append(Variant(variant, device, plan, Requirements(own, extensions, features)))
    outputs = tuple(TensorSpec.of(each, x.dtype, shape) for each, x, shape in program.outputs)
    return Method(name, _specs(program.inputs), outputs, tuple(variants), symbols)


def _specs(blocks: Mapping[str, Block]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec.of(name, block.dtype, block.shape) for name, block in blocks.items())


def _frozen(name: str, array: np.ndarray) -> FrozenInput:
    """Enough for `verify` to freeze the reference's input likewise, or to check a given value."""
    content = array.tobytes()
    recorded = content.hex() if len(content) <= _MAX_RECORDED_BYTES else None
    digest = hashlib.sha256(content).hexdigest()
    return FrozenInput(name, array.dtype.name, array.shape, digest, recorded)
