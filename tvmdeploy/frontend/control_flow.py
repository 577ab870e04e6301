"""If, Loop, Scan and SequenceMap. What the compiler can decide leaves only straight-line code."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from tvmdeploy.frontend.appending import Appending
from tvmdeploy.frontend.branches import convert_if
from tvmdeploy.frontend.converters.sequences import TensorSequence, sequence
from tvmdeploy.frontend.onnx_node import OnnxNode, normalize_axis
from tvmdeploy.frontend.subgraphs import Subgraphs, as_size, require_single
from tvmdeploy.graph import nesting
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import DTYPES, Value
from tvmdeploy.sizes import OpenSize, Size, Span, at_most, fixed, minimum

# Exporters write the largest int64, or so, for a loop that only its condition ends.
_COUNTLESS = 2**62


def _loop(graph: GraphBuilder, node: OnnxNode, subgraphs: Subgraphs) -> list[Value]:
    body, count = node.attribute("body"), node.optional(0)
    trips = None if count is None else as_size(graph, count, "its trip count")
    if trips is not None and at_most(_COUNTLESS, trips):
        trips = None
    condition = node.optional(1) or Value.constant(True)
    state = [node[position] for position in range(2, len(node.inputs))]
    if len(body.output) <= len(state):
        raise ValueError("its body has too few outputs")
    if not isinstance(trips, OpenSize):
        with graph.region() as region:
            results = _unrolled_loop(graph, subgraphs, body, trips, condition, state)
        if results is not None:
            graph.adopt(region)
            return results
    return _run_time_loop(graph, node, subgraphs, trips, condition, state)


def _run_time_loop(
    graph: GraphBuilder,
    node: OnnxNode,
    subgraphs: Subgraphs,
    trips: Size | None,
    condition: Value,
    state: list[Value],
) -> list[Value]:
    body, names = node.attribute("body"), node.proto.output
    lists = {
        at: Appending.of(body, at, subgraphs.readers(names[at]) if at < len(names) else [])
        for at, value in enumerate(state)
        if isinstance(value, TensorSequence)
    }
    tensors = [at for at in range(len(state)) if at not in lists]

    def iterate(index: Size, carried: list[Value]) -> nesting.Iteration:
        given = dict(zip(tensors, carried, strict=True))
        arguments = [given.get(at) or sequence([]) for at in range(len(state))]
        goes_on, *results = subgraphs.run(
            body, [graph.sizes(index), Value.constant(True), *arguments]
        )
        pieces = [each.piece(graph, _items(results[at])) for at, each in lists.items()]
        pieces += [_as_row(graph, value, 0) for value in results[len(state) :]]
        truth = as_size(graph, goes_on, "its condition")
        return nesting.Iteration(truth, [results[at] for at in tensors], pieces)

    _require_tensors(carried := [state[at] for at in tensors])
    starts = as_size(graph, condition, "its condition")
    made = iter(nesting.loop(graph, trips, starts, carried, iterate))
    last = {at: next(made) for at in tensors}
    for at, each in lists.items():
        joined = each.joined(graph, _items(state[at]), next(made))
        last[at] = TensorSequence((), "sequence", joined=joined)
    columns = [
        column if subgraphs.readers(name) else _emptied_without_rows(graph, column)
        for name, column in zip(names[len(state) :], made, strict=False)
    ]
    return [*(last[at] for at in range(len(state))), *columns]


def _emptied_without_rows(graph: GraphBuilder, column: Value) -> Value:
    """`_no_rows` at run time. It is for outputs only, since its sizes would slow a reader down."""
    has_rows = minimum(column.shape[0], 1)
    for axis, length in enumerate(column.shape[1:], 1):
        if isinstance(length, OpenSize):
            column = graph.slice(column, axis, Span(0, length * has_rows))
    return column


def _items(value: Value) -> list[Value]:
    assert isinstance(value, TensorSequence)
    return value.items


def _unrolled_loop(
    graph: GraphBuilder,
    subgraphs: Subgraphs,
    body: onnx.GraphProto,
    trips: int | None,
    condition: Value,
    state: list[Value],
) -> list[Value] | None:
    """None if a run decides when it ends, or if it is too long."""
    rows: list[list[Value]] = []
    for step in itertools.count() if trips is None else range(trips):
        require_single(condition, "its condition")
        if condition.data is None or not subgraphs.has_room(body, 1):
            return None
        if not condition.scalar:
            break
        results = subgraphs.run(body, [Value.constant(step, "int64"), condition, *state])
        if results[0] is condition:  # then nothing but the count can end the loop
            if trips is None:
                raise ValueError("it never ends")
            if not subgraphs.has_room(body, trips - step - 1):
                return None
        condition, state = results[0], results[1 : 1 + len(state)]
        rows.append(results[1 + len(state) :])
    if not rows and len(body.output) > 1 + len(state):
        # The scan outputs are empty, but only the body knows their other dimensions.
        with graph.region():
            results = subgraphs.run(body, [Value.constant(0, "int64"), condition, *state])
        return state + [_no_rows(graph, value) for value in results[1 + len(state) :]]
    return state + [_stack(graph, column, 0) for column in zip(*rows, strict=True)]


def _no_rows(graph: GraphBuilder, row: Value) -> Value:
    """As in ONNX Runtime, an open axis is 0 too."""
    return Value.empty((0, *(n if isinstance(n, int) else 0 for n in row.shape)), row.dtype)


def _require_tensors(state: Sequence[Value]) -> None:
    if any(value.dtype not in DTYPES for value in state):
        raise ValueError(
            "it carries something other than a tensor, so it needs a short, constant trip count"
        )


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
    batch, longest = (fixed(n, "its batch and its length") for n in inputs[-1].shape[:2])
    rows = []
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
    lengths = [x.shape[axis] for x, axis in zip(xs, axes, strict=True)]
    steps = graph.same(lengths, "the inputs that it scans differ in length")

    def iterate(step: Size, carried: list[Value]) -> nesting.Iteration:
        items = [
            _pick(graph, x, axis, steps - 1 - step if back else step)
            for x, axis, back in zip(xs, axes, backward, strict=True)
        ]
        results = subgraphs.run(body, carried + items)
        pieces = [_as_row(graph, value, 0) for value in results[len(carried) :]]
        return nesting.Iteration(1, results[: len(carried)], pieces)

    if isinstance(steps, int) and steps and subgraphs.has_room(body, steps):
        rows = []
        for step in range(steps):
            done = iterate(step, state)
            state = list(done.state)
            rows.append(done.pieces)
        columns = [graph.concat(column, 0) for column in zip(*rows, strict=True)]
    elif steps:
        _require_tensors(state)
        results = nesting.loop(graph, steps, 1, state, iterate)
        state, columns = results[: len(state)], results[len(state) :]
    else:  # one pass over zeros shows the other dimensions of the empty results
        shapes = [x.shape[:a] + x.shape[a + 1 :] for x, a in zip(xs, axes, strict=True)]
        with graph.region():
            zeros = map(graph.broadcast, [Value.constant(0, x.dtype) for x in xs], shapes)
            results = subgraphs.run(body, [*state, *zeros])
        columns = [_no_rows(graph, value) for value in results[len(state) :]]
    results = []
    for column, axis, back in zip(
        columns,
        setting("scan_output_axes", len(columns)),
        setting("scan_output_directions", len(columns)),
        strict=True,
    ):
        if back and steps:
            column = graph.slice(column, 0, Span(steps - 1, steps, -1))
        order = list(range(1, column.rank))
        order.insert(normalize_axis(axis, column.rank), 0)
        results.append(graph.transpose(column, order))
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


def _pick(graph: GraphBuilder, x: Value, axis: int, position: Size) -> Value:
    row = graph.slice(x, axis, Span(position, 1))
    return graph.reshape(row, x.shape[:axis] + x.shape[axis + 1 :])


def _as_row(graph: GraphBuilder, x: Value, axis: int) -> Value:
    if x.dtype not in DTYPES:
        raise ValueError("a scan output is not a tensor")
    return graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _stack(graph: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    return graph.concat([_as_row(graph, part, axis) for part in parts], axis)


CONTROL_FLOW: dict[str, Callable[[GraphBuilder, OnnxNode, Subgraphs], list[Value]]] = {
    "If": convert_if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
