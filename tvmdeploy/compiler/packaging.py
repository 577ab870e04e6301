"""Writes compiled calls as a package: a whole build's, or a bare list of them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from tvmdeploy.compiler.build import Build, package_target
from tvmdeploy.compiler.codegen import WEIGHT_ALIGNMENT
from tvmdeploy.compiler.planning.memory import Arenas, plan_arenas
from tvmdeploy.compiler.planning.plan import make_plan
from tvmdeploy.compiler.planning.weights import Weights
from tvmdeploy.compiler.steps import Call, Program
from tvmdeploy.package import Manifest, Method, Package, PackageTarget, TensorSpec, write_package
from tvmdeploy.package.manifest import (
    MAIN,
    FrozenInput,
    OpenClProgram,
    Requirements,
    Variant,
)
from tvmdeploy.package.plan import ControlStep

_MAX_RECORDED_BYTES = 4096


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
    graph, preferred = build.graph, build.preferred
    opencl = build.opencl if "opencl" in build.variants else None
    manifest, weights = _main_manifest(
        Code(package_target(build.target), build.library, build.workspace_bytes, opencl),
        {name: (each.program, each.calls, each.arenas) for name, each in build.variants.items()},
    )
    assert preferred.placement is not None
    manifest = replace(
        manifest,
        frozen_inputs=tuple(_frozen(*each) for each in graph.frozen.items()),
        checks=dict(checks or {}),
        placement=preferred.placement.report(graph),
        precision=asdict(build.options.precision),
        quantization=graph.quantization or None,
        tuning=build.tuning,
    )
    return write_package(path, build.library, manifest, weights.arrays, programs)


def write_calls(program: Program, calls: Sequence[Call], code: Code, path: Path) -> Package:
    """A package with one variant, for calls that come from no graph."""
    variants = {"opencl" if code.opencl else "cpu": (program, calls, plan_arenas(program, calls))}
    manifest, weights = _main_manifest(code, variants)
    return write_package(path, code.library, manifest, weights.arrays)


def _main_manifest(
    code: Code,
    by_device: Mapping[str, tuple[Program, Sequence[Call], Arenas]],
) -> tuple[Manifest, Weights]:
    """One method, with a variant for each device."""
    opencl, program = code.opencl, next(iter(by_device.values()))[0]
    weights, variants = Weights(program.inputs), []
    symbols = tuple(dict.fromkeys(s for each, _, _ in by_device.values() for s in each.symbols))
    for device, planned in by_device.items():
        extensions = opencl.extensions if opencl and device == "opencl" else ()
        plan = make_plan(*planned, weights, code.workspace_bytes)
        has_control = any(isinstance(node, ControlStep) for node in plan.nodes)
        features = ("symbols",) if symbols or has_control else ()
        variants.append(Variant(device, device, plan, Requirements((), extensions, features)))
    inputs = tuple(TensorSpec.of(name, x.dtype, x.shape) for name, x in program.inputs.items())
    outputs = tuple(TensorSpec.of(name, x.dtype, shape) for name, x, shape in program.outputs)
    methods = (Method(MAIN, inputs, outputs, tuple(variants), symbols),)
    return Manifest(code.target, methods, weight_alignment=WEIGHT_ALIGNMENT, opencl=opencl), weights


def _frozen(name: str, array: np.ndarray) -> FrozenInput:
    """Enough for `verify` to freeze the reference's input likewise, or to check a given value."""
    content = array.tobytes()
    recorded = content.hex() if len(content) <= _MAX_RECORDED_BYTES else None
    digest = hashlib.sha256(content).hexdigest()
    return FrozenInput(name, array.dtype.name, array.shape, digest, recorded)
