"""The whole way from a model file to a package."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmdeploy.compiler.codegen import generate_code
from tvmdeploy.compiler.fuse import fuse
from tvmdeploy.compiler.llvm_target import find_tag, required_features, tvm_target
from tvmdeploy.compiler.lower import lower
from tvmdeploy.compiler.plan import Plan
from tvmdeploy.compiler.rewrite import simplify
from tvmdeploy.compiler.steps import Call, Program, Step
from tvmdeploy.errors import UsageError
from tvmdeploy.files import StrPath, check_writable
from tvmdeploy.frontend import load_model
from tvmdeploy.graph.ir import Graph, Value
from tvmdeploy.kernels.machine import Machine
from tvmdeploy.package import Package, write_package
from tvmdeploy.toolchain.link import CrossCompiler, find_cross_compiler, link_library
from tvmdeploy.toolchain.target import Target, host_target, parse_target, target_for_device
from tvmdeploy.toolchain.target_syntax import TargetLike


def compile_model(
    model: StrPath,
    output: StrPath = "module.tar",
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    target: TargetLike | None = None,
    target_host: TargetLike | None = None,
    on: str = "local",
    ssh_config: StrPath | None = None,
    cross_compiler: StrPath | None = None,
    cross_compiler_options: str | Sequence[str] | None = None,
) -> Package:
    """Compile an ONNX file to a package.

    `input_shapes` fixes the inputs whose dimensions the model leaves open. `target` is written as
    for `--target`. If it names no triple, the device `on` is asked what it is.
    """
    parsed = parse_target(
        target, target_host, default=lambda: _target_of(on, ssh_config), find_tag=find_tag
    )
    linker = find_cross_compiler(cross_compiler, cross_compiler_options)
    check_writable(output)
    if Path(output).resolve() == Path(model).resolve():
        raise UsageError(f"the package would replace the model {model}. Choose another output.")
    return compile_graph(load_model(Path(model), input_shapes or {}), Path(output), parsed, linker)


def compile_graph(
    graph: Graph, output: Path, target: Target, linker: CrossCompiler | None = None
) -> Package:
    if target.opencl is not None:
        raise UsageError("this version cannot compile for OpenCL. Use an llvm target.")
    resolved = tvm_target(target)
    features = required_features(target, resolved)
    machine = Machine.of(target.arch, features)
    program, calls = plan_calls(graph, machine)
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        objects = generate_code(calls, resolved, machine, Path(folder))
        library = link_library(objects.paths, target, Path(folder), linker)
    plan = Plan(program, calls, objects.symbols)
    metadata = {
        "target": {
            "description": str(target),
            "triple": target.triple,
            "arch": target.arch,
            "cpu_features": sorted(features),
        },
        "inputs": _signature(graph.inputs),
        "outputs": _signature(graph.outputs),
        "plans": [
            {"device": "cpu", "workspace_bytes": objects.workspace_bytes, "kernels": plan.kernels}
        ],
    }
    return write_package(output, library, plan.graph() | {"metadata": metadata}, plan.weights)


def plan_calls(graph: Graph, machine: Machine) -> tuple[Program, list[Call]]:
    """Everything up to code generation: which kernels run, in order, and on what."""
    simplify(graph)
    program = lower(graph, machine)
    fuse(program)
    calls = [step.settle(machine) if isinstance(step, Step) else step for step in program.steps]
    return program, calls


def _target_of(on: str, ssh_config: StrPath | None) -> Target:
    if on == "local":
        return host_target()
    from tvmdeploy.devices import probe_device

    device = probe_device(on, ssh_config=ssh_config)
    return target_for_device(device.system, device.arch, device.libc, device.cpu_features)


def _signature(values: Mapping[str, Value]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": value.dtype, "shape": list(value.shape)}
        for name, value in values.items()
    ]
