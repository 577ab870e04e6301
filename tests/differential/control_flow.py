"""Motifs with If, Loop and Scan, whose bodies are other motifs. They need an `OpenBuilder`."""

from contextlib import contextmanager

import numpy as np
from onnx import helper

from tests.differential import operators as ops
from tests.differential import patterns, sizes
from tests.differential.builder import require
from tests.differential.graphs import Node
from tests.differential.open_builder import SIZE_COUNT, at_each_size

_KEEPING_SHAPE = (ops.activation, ops.affine, ops.binary, ops.norm, sizes.length_mask)
_KEEPING_SHAPE += (patterns.spelled_activation, patterns.squeeze_and_excite, sizes.position_table)
_KEEPING_RANK = (*_KEEPING_SHAPE, ops.crop, ops.linear, ops.concat, ops.convolution)
_KEEPING_RANK += (sizes.selection, sizes.computed_slice)


class Body:
    def __init__(self):
        self.nodes, self.inputs, self.outputs, self.proto = [], [], [], None

    @property
    def captured(self):
        own = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        return [name for node in self.nodes for name in node.inputs if name not in own]

    def run(self, values, inputs, evaluate):
        values = values | dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            values |= evaluate(node, values)
        return [values[name] for name in self.outputs]


class Nested(Node):
    """ONNX Runtime evaluates it whole. `interpret` lets each node inside round in its own way."""

    def __init__(self, proto, values, bodies):
        super().__init__(proto, values, captured=[n for body in bodies for n in body.captured])
        self.bodies = bodies

    def interpret(self, values, evaluate):
        operands = [values[name] for name in self.proto.input]
        if self.op == "If":
            results = self.bodies[0 if operands[0] else 1].run(values, [], evaluate)
            return dict(zip(self.outputs, results, strict=True))
        (body,), pieces = self.bodies, []
        if self.op == "Loop":
            trips, going, state = operands
            while going and len(pieces) < trips:
                going, state, *piece = body.run(
                    values, [np.array(len(pieces)), going, state], evaluate
                )
                pieces.append(piece)
        else:
            state, sequence = operands
            for item in np.moveaxis(sequence, self.attributes["scan_input_axes"][0], 0):
                state, *piece = body.run(values, [state, np.ascontiguousarray(item)], evaluate)
                pieces.append(piece)
        results = [state, *map(np.stack, zip(*pieces, strict=True))]
        return dict(zip(self.outputs, results, strict=True))


@contextmanager
def _body(b, *inputs):
    """The nodes that are added inside go to the body. Each input is given at every size."""
    body, nodes, shared = Body(), len(b.nodes), len(b.shared)
    body.inputs = [b.formal(arrays) for arrays in inputs]
    yield body
    body.outputs = [b.op("Identity", name) for name in body.outputs]
    body.nodes = b.nodes[nodes:]
    del b.nodes[nodes:], b.shared[shared:]
    ends = ([*map(b.declared, names)] for names in (body.inputs, body.outputs))
    body.proto = helper.make_graph([node.proto for node in body.nodes], body.outputs[0], *ends)


def _nest(b, op_type, inputs, outputs, bodies, **attributes):
    results = [f"t{len(b.values) + index}" for index in range(outputs)]
    attributes |= {name: body.proto for name, body in bodies.items()}
    proto = helper.make_node(op_type, inputs, results, results[0], **attributes)
    b.add(Nested(proto, b.values, list(bodies.values())))
    return results


def _same_shape(b, x):
    y = b.pick(*_KEEPING_SHAPE, branch)(b, x)
    require([*map(at_each_size, b.shape(y))] == [*map(at_each_size, b.shape(x))])
    return b.op("Tanh", y)


def branch(b, x):
    length = b.shape(x)[b.open_axis(x)]
    condition = sizes.flag(b) if b.chance() else b.op("Less", b.scalar(length), b.pick(2, 8))
    bodies, motifs = {}, b.pick(_KEEPING_SHAPE, _KEEPING_RANK)
    for side in ("then_branch", "else_branch"):
        with _body(b) as bodies[side]:
            y = b.pick(*motifs, loop)(b, x) if b.chance(0.9) else x
            require(b.values[y].ndim == b.values[x].ndim and b.is_tame(y))
            bodies[side].outputs = [y]
    return _nest(b, "If", [condition], 1, bodies)[0]


def loop(b, x):
    grows, collects, axis = b.chance(0.3), b.chance(0.4), b.open_axis(x)
    trips = b.scalar(b.pick(sizes.count(b, 4, int(collects)), 3))
    with _body(b, [0] * SIZE_COUNT, [True] * SIZE_COUNT, b.everywhere(x)) as body:
        index, going, state = body.inputs
        if b.chance(0.3):
            going = b.op("Less", index, b.scalar(sizes.count(b, 3)))
        y = _same_shape(b, x if grows else state)
        state = b.op("Concat", state, y, axis=axis) if grows else y
        body.outputs = [going, state, *[y] * collects]
    *others, last = _nest(b, "Loop", [trips, b.constant(True), x], 1 + collects, {"body": body})
    b.shared += others
    return last


def scan(b, x):
    axis = b.open_axis(x)
    require(len(b.shape(x)) > 1 and max(at_each_size(b.shape(x)[axis])) < 100)
    require(all(value.size for value in b.everywhere(x)))
    first = b.op("ReduceMean", x, [axis], keepdims=0)
    with _body(b, b.everywhere(first), b.everywhere(first)) as body:
        state, item = body.inputs
        state = _same_shape(b, b.op("Add", b.op("Mul", state, 0.3), item))
        body.outputs = [state, ops.activation(b, state)]
    attributes = {"num_scan_inputs": 1, "scan_input_axes": [axis]}
    state, pieces = _nest(b, "Scan", [first, x], 2, {"body": body}, **attributes)
    b.shared.append(state)
    return pieces


MOTIFS = (branch, loop, scan)
