"""The whole way from a model file to a package."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmdeploy.compiler.codegen import generate_code
from tvmdeploy.compiler.fuse import fuse
from tvmdeploy.compiler.llvm_target import required_features, tvm_target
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
from tvmdeploy.toolchain.link import link_library
from tvmdeploy.toolchain.target import Target, parse_target


def compile_model(
    model: StrPath,
    output: StrPath = "module.tar",
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | None = None,
) -> Package:
    """Compile an ONNX file to a package.

    `input_shapes` fixes the inputs whose dimensions the model leaves open. `target` is written as
    for `--target`, and is this machine by default.
    """
    parsed = parse_target(target)
    check_writable(output)
    if Path(output).resolve() == Path(model).resolve():
        raise UsageError(f"the package would replace the model {model}. Choose another output.")
    return compile_graph(load_model(Path(model), input_shapes or {}), Path(output), parsed)


def compile_graph(graph: Graph, output: Path, target: Target) -> Package:
    resolved = tvm_target(target)
    features = required_features(target, resolved)
    machine = Machine.of(target.arch, features)
    program, calls = plan_calls(graph, machine)
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        objects = generate_code(calls, resolved, machine, Path(folder))
        library = link_library(objects.paths, target, Path(folder))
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


def _signature(values: Mapping[str, Value]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": value.dtype, "shape": list(value.shape)}
        for name, value in values.items()
    ]
