"""Readable text for a graph and for the steps of a plan. It is for people; nothing parses it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tvmdeploy.compiler.steps import Program, Step
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.graph.ir import Graph, Value

_MAX_SHOWN_ELEMENTS = 4


def listing(ir: object) -> str:
    if isinstance(ir, Graph):
        return "\n".join(_graph_lines(ir))
    assert isinstance(ir, Program)
    return "\n".join(_program_lines(ir))


def _graph_lines(graph: Graph) -> Iterable[str]:
    names: dict[Value, str] = {}

    def use(value: Value) -> str:
        if value.data is not None:
            return _constant(value.data)
        return names.setdefault(value, f"%{len(names)}")

    for name, value in graph.inputs.items():
        yield f"input {name!r} = {use(value)}: {_type(value)}"
    for node in graph.nodes:
        attrs = dict(node.attrs)
        op = attrs.pop("function") if node.op == "map" else node.op
        arguments = [*map(use, node.inputs), *(f"{k}={_attribute(v)}" for k, v in attrs.items())]
        results = ", ".join(f"{use(value)}: {_type(value)}" for value in node.outputs)
        yield f"{results} = {op}({', '.join(arguments)}){_comment(node.sources)}"
    for name, value in graph.outputs.items():
        yield f"output {name!r} = {use(value)}"


def _program_lines(program: Program) -> Iterable[str]:
    names: dict[Block, str] = {}

    def use(region: Region) -> str:
        block = region.block
        if block.data is not None:
            return _constant(block.data)
        name = names.setdefault(block, f"${len(names)}")
        part = f"[{region.start}:{region.start + region.count}]"
        return name if region == block.whole else name + part

    for name, block in program.inputs.items():
        yield f"input {name!r} = {use(block.whole)}: {_type(block)}"
    for step in program.steps:
        arguments, template = [use(region) for region in step.reads], "generic"
        if isinstance(step, Step):
            template = step.template.name
            if step.weight is not None:
                arguments.insert(len(step.inputs), _constant(step.weight))
        results = ", ".join(f"{use(region)}: {_type(region.block)}" for region in step.writes)
        call = f"{template}({', '.join(arguments)}) on {step.machine.device}"
        yield f"{results} = {call}{_comment(step.sources)}"
    for name, block, _ in program.outputs:
        yield f"output {name!r} = {use(block.whole)}"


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
    if dataclasses.is_dataclass(value):
        fields = (
            f"{f.name}={_attribute(getattr(value, f.name))}" for f in dataclasses.fields(value)
        )
        return f"({', '.join(fields)})"
    # An imported function takes many lines, which `--dump-code tir` has.
    return "..." if "\n" in str(value) else str(value)


def _comment(sources: Sequence[str]) -> str:
    return "  # " + ", ".join(map(repr, sources))
