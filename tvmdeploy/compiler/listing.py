"""Readable text for a graph and for the steps of a plan. It is for people; nothing parses it."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmdeploy.backends.template import Kernel
from tvmdeploy.compiler.passes.placement import Placement
from tvmdeploy.compiler.planning.memory import Arenas
from tvmdeploy.compiler.steps import Call, Program, RunnerStep, Step
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Value
from tvmdeploy.package.plan import ControlStep
from tvmdeploy.workloads.epilogue import Epilogue

_MAX_SHOWN_ELEMENTS = 4


def graph_listing(graph: Graph, placement: Placement | None = None) -> str:
    return "\n".join(_graph_lines(graph, placement))


def program_listing(program: Program) -> str:
    def lines(use: Callable[[Region], str]) -> Iterable[str]:
        for step in program.in_order():
            if isinstance(step, RunnerStep):
                yield _control(step.control, map(use, step.reads))
                continue
            arguments, name, epilogue = [use(region) for region in step.reads], "generic", ""
            if isinstance(step, Step):
                name, epilogue = step.workload.name, _functions(step.epilogue)
                if step.weight is not None:
                    arguments.insert(len(step.inputs), _constant(step.weight))
            call = f"{name}({', '.join(arguments)}){epilogue} on {step.backend.name}"
            yield f"{_results(step.writes, use)} = {call}{_comment(step.sources)}"

    return _with_signature(program, lines, {})


def calls_listing(program: Program, calls: Sequence[Call], arenas: Arenas) -> str:
    """With each kernel's configuration, and after `@` each block's offset in its arena."""

    def lines(use: Callable[[Region], str]) -> Iterable[str]:
        for call in calls:
            if call.control:
                yield _control(call.control, map(use, call.reads))
                continue
            epilogue = config = ""
            if isinstance(call.kernel, Kernel):
                epilogue, config = _functions(call.kernel.epilogue), _config(call.kernel)
            arguments = ", ".join(map(use, call.reads))
            text = f"{call.label}({arguments}){epilogue} on {call.device}{config}"
            yield f"{_results(call.writes, use)} = {text}{_comment(call.sources)}"

    return _with_signature(program, lines, ChainMap(*arenas.values()))


def _control(step: ControlStep, reads: Iterable[str]) -> str:
    hidden = (
        "name=",
        "inputs=",
        "outputs=",
        "sources=",
        "then_nodes=",
        "else_nodes=",
        "body_nodes=",
    )
    settings = [each for each in _settings(step) if not each.startswith(hidden)]
    return f"{step.name}({', '.join([*reads, *settings])})"


def _functions(epilogue: Epilogue) -> str:
    """What an epilogue computes, in order; nothing for one that only moves data."""
    names = (each.function for each in epilogue.instructions)
    computed = [name for name in names if name not in ("result", "load", "constant")]
    return f" {{{', '.join(computed)}}}" if computed else ""


def _config(kernel: Kernel) -> str:
    if isinstance(kernel.config, int):
        return f" with ({kernel.template.knob}={kernel.config})"
    return "" if kernel.config is None else f" with {_attribute(kernel.config)}"


def _graph_lines(graph: Graph, placement: Placement | None) -> Iterable[str]:
    names: dict[Value, str] = {}

    def use(value: Value) -> str:
        if value.data is not None:
            return _constant(value.data)
        return names.setdefault(value, f"%{len(names)}")

    for name, value in graph.inputs.items():
        yield f"input {name!r} = {use(value)}: {_type(value)}"
    for node in graph.nodes:
        arguments = [*map(use, node.inputs), *_settings(node.op)]
        results = ", ".join(f"{use(value)}: {_type(value)}" for value in node.outputs)
        device = placement and f" on {placement.device_of(node)}"
        call = f"{node.op.name}({', '.join(arguments)})"
        yield f"{results} = {call}{device or ''}{_comment(node.sources)}"
        for body in node.op.bodies if isinstance(node.op, ops.Nested) else ():
            yield from (f"    {line}" for line in _graph_lines(body.graph, placement))
    for check in graph.checks:
        yield f"check {check.left} {check.relation} {check.right}{_comment(check.sources)}"
    for name, value in graph.outputs.items():
        yield f"output {name!r} = {use(value)}"


def _settings(record: Any) -> Iterable[str]:
    """A dataclass's fields that are not at their defaults, and not already shown as its name."""
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        is_name = isinstance(record, ops.Map) and value == record.name
        if field.repr and value is not field.default and not is_name:
            yield f"{field.name}={_attribute(value)}"


def _with_signature(
    program: Program,
    lines: Callable[[Callable[[Region], str]], Iterable[str]],
    offsets: Mapping[Block, int],
) -> str:
    names: dict[Block, str] = {}

    def use(region: Region) -> str:
        block = region.block
        if block.data is not None:
            return _constant(block.data)
        if block.is_derived:
            return f"const {_type(block)}"
        place = f"@{offsets[block]}" if block in offsets else ""
        name = names.setdefault(block, f"${len(names)}{place}")
        part = f"[{region.start}:{region.start + region.count}]"
        return name if region == block.whole else name + part

    inputs = [f"input {name!r} = {_results([b.whole], use)}" for name, b in program.inputs.items()]
    outputs = (f"output {head.name!r} = {use(head.block.whole)}" for head in program.outputs)
    return "\n".join([*inputs, *lines(use), *outputs])


def _results(regions: Iterable[Region], use: Callable[[Region], str]) -> str:
    return ", ".join(f"{use(region)}: {_type(region.block)}" for region in regions)


def _type(tensor: Value | Block | np.ndarray) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _constant(data: np.ndarray) -> str:
    if data.size > _MAX_SHOWN_ELEMENTS:
        return f"const {_type(data)}"
    return f"const {_type(data)} {{{', '.join(map(str, data.flat))}}}"


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _constant(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_attribute, value))}]"
    if dataclasses.is_dataclass(value) and not isinstance(value, Graph):
        return f"({', '.join(_settings(value))})"
    # An imported function takes many lines, which `--dump-code tir` has.
    return "..." if isinstance(value, Graph) or "\n" in str(value) else str(value)


def _comment(sources: Sequence[str]) -> str:
    return "  # " + ", ".join(map(repr, sources))
