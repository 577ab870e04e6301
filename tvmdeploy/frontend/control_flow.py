"""If, Loop, Scan and SequenceMap, which leave only straight-line code behind."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import onnx

from tvmdeploy.frontend.blockers import NotConstantError
from tvmdeploy.frontend.onnx_node import OnnxNode, normalize_axis
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import DTYPES, Node, Value


class BlockedInsideError(Exception):
    """A node of a subgraph is blocked, and has been reported under its own name."""


class Subgraphs(Protocol):
    def run(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        """Add one pass through `body` to the graph."""

    def attempt(self, body: onnx.GraphProto) -> list[Value] | None:
        """The same, but None if anything in it is blocked, which is then not reported."""

    def expect(self, body: onnx.GraphProto, passes: int) -> None:
        """Refuse at once if so many passes would be too large to unroll."""


def _number(value: Value, role: str) -> Any:
    if value.size != 1 or value.dtype not in DTYPES:
        raise ValueError(f"{role} is not a single number")
    if value.data is None:
        raise NotConstantError(role, value)
    return value.scalar


def _if(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    condition, branches = node[0], [node.attribute("then_branch"), node.attribute("else_branch")]
    if condition.data is not None or condition.size != 1:
        return subgraphs.run(branches[not _number(condition, "its condition")], [])
    start = len(graph.nodes)
    first, second = map(subgraphs.attempt, branches)
    if first is None or second is None:
        obstacle = "a branch cannot be compiled for these shapes"
    elif len(first) != len(second) or not all(map(_are_alike, first, second)):
        obstacle = "its branches give different shapes"
    elif any(map(_can_fail, graph.nodes[start:])):
        obstacle = "a branch is not safe to run when it is not chosen"
    else:
        choice = graph.reshape(condition, ())
        return [
            a if a is b else graph.apply("select", choice, a, b)
            for a, b in zip(first, second, strict=True)
        ]
    raise NotConstantError("its condition", condition, remark=f", and {obstacle}")


def _are_alike(a: Value, b: Value) -> bool:
    is_plain = a.dtype in DTYPES
    return a is b or (is_plain and (a.shape, a.dtype) == (b.shape, b.dtype))


def _can_fail(node: Node) -> bool:
    """An index out of range ends the run, and the condition may be there to prevent that."""
    if isinstance(node.op, ops.Take | ops.Imported | ops.Recurrent):
        return any(v.data is None and "int" in v.dtype for v in node.inputs[1:])
    return False


def _loop(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    body, count = node.attribute("body"), node.optional(0)
    trips = None if count is None else max(_number(count, "its trip count"), 0)
    condition = node.optional(1) or Value.constant(True)
    state = [node[position] for position in range(2, len(node.inputs))]
    if len(body.output) <= len(state):
        raise ValueError("its body has too few outputs")
    rows: list[list[Value]] = []
    for step in itertools.count() if trips is None else range(trips):
        if not _number(condition, "its condition"):
            break
        results = subgraphs.run(body, [Value.constant(step, "int64"), condition, *state])
        if results[0] is condition:  # then nothing but the count can end the loop
            if trips is None:
                raise ValueError("it never ends")
            subgraphs.expect(body, trips - step - 1)
        condition, state = results[0], results[1 : 1 + len(state)]
        rows.append(results[1 + len(state) :])
    if not rows and len(body.output) > 1 + len(state):
        # The scan outputs are empty, but only the body knows their other dimensions.
        results = subgraphs.run(body, [Value.constant(0, "int64"), condition, *state])
        return state + [Value.empty((0, *v.shape), v.dtype) for v in results[1 + len(state) :]]
    return state + [_stack(graph, column, 0) for column in zip(*rows, strict=True)]


def _scan(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    count = node.attribute("num_scan_inputs")
    inputs = [node[position] for position in range(node.opset < 9, len(node.inputs))]
    if not 0 < count <= len(inputs):
        raise ValueError(f"it cannot scan {count} of {len(inputs)} inputs")
    if node.opset >= 9:
        return _scan_once(graph, node, subgraphs, inputs[:-count], inputs[-count:])
    # In opset 8 everything has a batch axis, and each row has its own length.
    if min(x.rank for x in inputs[-count:]) < 2 or not all(x.rank and x.size for x in inputs):
        raise ValueError("its inputs need a batch axis and a sequence axis, neither empty")
    (batch, longest), rows = inputs[-1].shape[:2], []
    lengths = node.ints(0, "sequence_lens", [longest] * batch)
    if {len(lengths), *(x.shape[0] for x in inputs)} != {batch}:
        raise ValueError("its inputs differ in batch size")
    for row, length in enumerate(lengths):
        if not 0 <= length <= longest:
            raise ValueError(f"a sequence of {longest} steps cannot have the length {length}")
        picked = [_pick(graph, x, 0, row) for x in inputs]
        state, scanned = (
            picked[:-count],
            [graph.slice(x, 0, range(length)) for x in picked[-count:]],
        )
        results = _scan_once(graph, node, subgraphs, state, scanned)
        padded = [
            graph.pad(y, [(0, longest - length)] + [(0, 0)] * (y.rank - 1), 0)
            for y in results[len(state) :]
        ]
        rows.append(results[: len(state)] + padded)
    return [_stack(graph, column, 0) for column in zip(*rows, strict=True)]


def _scan_once(
    graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs, state: list[Value], xs: list[Value]
) -> list[Value]:
    def setting(name: str, count: int) -> list[int]:
        found = list(node.attrs.get(name, [0] * count))
        if len(found) != count:
            raise ValueError(f"its {name!r} needs {count} entries")
        return found

    body = node.attribute("body")
    axes = list(map(normalize_axis, setting("scan_input_axes", len(xs)), [x.rank for x in xs]))
    backward = setting("scan_input_directions" if node.opset >= 9 else "directions", len(xs))
    steps, *others = {x.shape[axis] for x, axis in zip(xs, axes, strict=True)}
    if others:
        raise ValueError("the inputs that it scans differ in length")
    subgraphs.expect(body, steps)
    rows = []
    for step in range(steps):
        items = [
            _pick(graph, x, axis, steps - 1 - step if back else step)
            for x, axis, back in zip(xs, axes, backward, strict=True)
        ]
        results = subgraphs.run(body, state + items)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if not steps:  # one pass over zeros shows the other dimensions of the empty results
        shapes = [x.shape[:a] + x.shape[a + 1 :] for x, a in zip(xs, axes, strict=True)]
        zeros = map(graph.broadcast, [Value.constant(0, x.dtype) for x in xs], shapes)
        rows.append(subgraphs.run(body, [*state, *zeros])[len(state) :])
    columns, results = list(zip(*rows, strict=True)), []
    for column, axis, back in zip(
        columns,
        setting("scan_output_axes", len(columns)),
        setting("scan_output_directions", len(columns)),
        strict=True,
    ):
        axis = normalize_axis(axis, column[0].rank + 1)
        stacked = _stack(graph, column[::-1] if back else column, axis)
        results.append(graph.slice(stacked, axis, range(steps)))
    return state + results


def _sequence_map(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    body, inputs = node.attribute("body"), list[Any](node.all_inputs())
    lengths = {len(x.items) for x in inputs if x.dtype == "sequence"}
    if inputs[0].dtype != "sequence" or len(lengths) != 1:
        raise ValueError("it needs sequences of one length")
    rows = [
        subgraphs.run(body, [x.items[at] if x.dtype == "sequence" else x for x in inputs])
        for at in range(lengths.pop())
    ]
    columns = range(len(body.output))
    return [replace(inputs[0], name="", items=[row[at] for row in rows]) for at in columns]


def _pick(graph: GraphBuilder, x: Value, axis: int, position: int) -> Value:
    row = graph.slice(x, axis, range(position, position + 1))
    return graph.reshape(row, x.shape[:axis] + x.shape[axis + 1 :])


def _stack(graph: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    if first.dtype not in DTYPES or not all(_are_alike(first, p) for p in parts):
        raise ValueError("a scan output does not have the same fixed shape at every step")
    shape = (*first.shape[:axis], 1, *first.shape[axis:])
    return graph.concat([graph.reshape(part, shape) for part in parts], axis)


CONTROL_FLOW: dict[str, Callable[[GraphBuilder, OnnxNode, Subgraphs], list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
