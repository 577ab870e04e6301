"""LSTM, GRU and RNN, and ONNX Runtime's quantized LSTM."""

import numpy as np

from tvmdeploy.frontend.converters.quantized import dequantize, dynamic_quantize
from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.cell import Activation, Cell, Direction
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape, Span, at_most, fixed

_USUAL_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
_QUANTIZED = "DynamicQuantizeLSTM"
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The defaults of the alpha and beta that each activation takes.
_PARAMETERS = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def _cell(node: OnnxNode) -> Cell:
    direction = node.attrs.get("direction", "forward")
    if direction not in _REVERSED:
        raise ValueError(f"there is no direction {direction!r}")
    kind = "LSTM" if node.op == _QUANTIZED else node.op
    usual, reverses = _USUAL_ACTIVATIONS[kind], _REVERSED[direction]
    names = [name.decode(errors="replace").lower() for name in node.attrs.get("activations", [])]
    names = names or usual * len(reverses)
    if len(names) < len(usual) * len(reverses) or not set(names) <= set(_PARAMETERS):
        raise ValueError(f"its activations {names} are not valid")
    # Only the activations that have an alpha or a beta take one from the lists.
    given = [iter(node.attrs.get(f"activation_{each}", [])) for each in ("alpha", "beta")]
    activations = [Activation(name, *map(next, given, _PARAMETERS[name])) for name in names]
    directions = tuple(
        Direction(reverse, tuple(activations[at * len(usual) : (at + 1) * len(usual)]))
        for at, reverse in enumerate(reverses)
    )
    flags = (bool(node.attrs.get(name)) for name in ("input_forget", "linear_before_reset"))
    return Cell(kind.lower(), directions, node.attrs.get("clip"), *flags)


def _shaped(graph: GraphBuilder, node: OnnxNode, position: int, shape: Shape) -> Value | None:
    if (value := node.optional(position)) is None:
        return None
    message = f"its input {position} has shape {list(value.shape)}, not {list(shape)}"
    return graph.conform(value, shape, message)


def _quantized_weights(node: OnnxNode, position: int, shape: Shape) -> list[np.ndarray]:
    """The bytes [direction, depth, column], and the scales and zero points [direction, column]."""
    parts = [node[at].data for at in (position, 6 + 2 * position, 7 + 2 * position)]
    if any(part is None for part in parts):
        raise ValueError("its weights, scales and zero points must be constants")
    values, scale, zero = map(np.asarray, parts)
    directions, _, width = shape
    if (
        values.shape != shape
        or values.dtype.name not in ("int8", "uint8")
        or zero.dtype != values.dtype
    ):
        raise ValueError(
            f"its input {position} is not bytes of shape {list(shape)}, with such zero points"
        )
    if not {scale.shape, zero.shape} <= {(directions,), (directions, width)}:
        raise ValueError(f"the scales and zero points of its input {position} do not fit it")
    return [
        values,
        *(np.broadcast_to(x.reshape(len(x), -1), values[:, 0].shape) for x in (scale, zero)),
    ]


def _quantized_product(
    graph: GraphBuilder, node: OnnxNode, x: Value, cell: Cell, hidden: int
) -> Value:
    shape = (len(cell.directions), fixed(node[1].shape[1]), cell.gates * hidden)
    values, scale, zero = _quantized_weights(node, 1, shape)
    matrix = Value.constant(values.swapaxes(0, 1).reshape(shape[1], -1))
    scales, zeros = (Value.constant(each.flatten()) for each in (scale, zero))
    if lengths := node.optional(4):  # the steps behind the longest sequence do not widen the range
        times = Table.positions(graph, x.shape[0], "int32").along(0, 3)
        x = graph.apply("select", (times < graph.reduce(lengths, [0], "max")).value, x, 0)
    levels, step, middle = dynamic_quantize(graph, x)
    rounded = dequantize(graph, levels, step, middle)
    return graph.matmul(rounded, dequantize(graph, matrix, scales, zeros, 1))


def _input_product(graph: GraphBuilder, node: OnnxNode, x: Value, cell: Cell, hidden: int) -> Value:
    if node.op == _QUANTIZED:
        return _quantized_product(graph, node, x, cell, hidden)
    directions, width, features = len(cell.directions), cell.gates * hidden, node[1].shape[-1]
    _shaped(graph, node, 1, (directions, width, x.shape[2]))
    weights = graph.reshape(node[1], (directions * width, features))
    return graph.matmul(x, graph.transpose(weights, (1, 0)))


def _state_weights(graph: GraphBuilder, node: OnnxNode, cell: Cell, hidden: int) -> list[Value]:
    """[direction, gate, unit, unit of the state]. Bytes are signed, and have scales and zeros."""
    directions, width = len(cell.directions), cell.gates * hidden
    units = (directions, cell.gates, hidden)
    if node.op != _QUANTIZED:
        _shaped(graph, node, 2, (directions, width, hidden))
        return [graph.reshape(node[2], (*units, hidden))]
    values, scale, zero = _quantized_weights(node, 2, (directions, hidden, width))
    middle = np.int32(128 if values.dtype == np.uint8 else 0)
    return [
        Value.constant((values - middle).swapaxes(1, 2).reshape(*units, hidden), "int8"),
        Value.constant(scale.reshape(units), "float32"),
        Value.constant((zero - middle).reshape(units), "int32"),
    ]


def _input_share(
    graph: GraphBuilder, node: OnnxNode, x: Value, cell: Cell, hidden: int
) -> list[Value]:
    """What the input and the biases add to each gate, then a GRU's bias inside its reset."""
    directions, width = len(cell.directions), cell.gates * hidden
    shape = (*x.shape[:2], directions, cell.gates, hidden)
    given = graph.reshape(_input_product(graph, node, x, cell, hidden), shape)
    biases = _shaped(graph, node, 3, (directions, 2 * width))
    if biases is None:
        return [given]
    biases = graph.reshape(biases, (directions, 2 * cell.gates, hidden))
    own, state = (graph.slice(biases, 1, range(at, at + cell.gates)) for at in (0, cell.gates))
    inside = [graph.slice(state, 1, range(2, 3))] if cell.resets_product else []
    if inside:
        state = graph.pad(graph.slice(state, 1, range(2)), [(0, 0), (0, 1), (0, 0)], 0)
    if own.data is not None and state.data is not None:
        return [graph.apply("add", given, Value.constant(own.data + state.data)), *inside]
    return [graph.apply("add", given, graph.apply("add", own, state)), *inside]


def _recurrent(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    cell, batch_first = _cell(node), bool(node.attrs.get("layout"))
    message = f"it needs a sequence of rank 3 with some steps, not {list(node[0].shape)}"
    if node[0].rank != 3 or not (node[0].size and node[2].size):
        raise ValueError(message)
    x = graph.transpose(node[0], (1, 0, 2)) if batch_first else node[0]
    steps, batch, _ = x.shape
    graph.require(1, "<=", steps, message)
    directions = len(cell.directions)
    depth = node[2].shape[1 if node.op == _QUANTIZED else -1]
    hidden = fixed(node.attrs.get("hidden_size", depth), "its hidden size")
    weights = _state_weights(graph, node, cell, hidden)
    given, *extras = _input_share(graph, node, x, cell, hidden)
    if peepholes := _shaped(graph, node, 7, (directions, 3 * hidden)):
        extras = [graph.reshape(peepholes, (directions, 3, hidden))]

    # States are [batch, direction, unit] inside, and by default the other way round outside.
    swap = (0, 1, 2) if batch_first else (1, 0, 2)
    plane = (batch, directions, hidden)
    outside = tuple(plane[axis] for axis in swap)
    zeros = graph.broadcast(Value.constant(0, x.dtype), outside)
    firsts = [_shaped(graph, node, 5 + state, outside) or zeros for state in range(cell.states)]
    first = graph.concat([graph.reshape(graph.transpose(s, swap), (1, *plane)) for s in firsts], 0)

    lengths = _shaped(graph, node, 4, (batch,))
    if lengths is not None and (known := lengths.as_sizes) is not None:
        for length in set(known):
            for small, large in ((0, length), (length, steps)):
                graph.require(
                    small, "<=", large, f"its sequence lengths are not between 0 and {steps}"
                )
        lengths = None if all(at_most(steps, length) for length in known) else lengths
    if node.op == _QUANTIZED:
        inputs = [given, first, *weights, *extras, *filter(None, [lengths])]
        op = ops.IntegerLstm(cell, has_lengths=lengths is not None)
        states = graph.add(op, inputs, (steps + cell.states, *plane))
    else:
        states = graph.recurrent(cell, given, first, weights[0], next(iter(extras), None), lengths)
    sequence = graph.slice(states, 0, Span(0, steps))
    lasts = (graph.slice(states, 0, Span(steps + at, 1)) for at in range(cell.states))
    return [
        graph.transpose(sequence, (1, 0, 2, 3) if batch_first else (0, 2, 1, 3)),
        *(graph.transpose(graph.reshape(last, plane), swap) for last in lasts),
    ]


def quantized_lstm(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    """No schema has checked its types."""
    types = dict.fromkeys((0, 3, 5, 6, 7, 8, 10), "float32") | {4: "int32"}
    for position, dtype in types.items():
        if (value := node.optional(position)) and value.dtype != dtype:
            raise ValueError(f"its input {position} is {value.dtype}, not {dtype}")
    return _recurrent(graph, node)


CONVERTERS: dict[str, Converter] = dict.fromkeys(_USUAL_ACTIVATIONS, _recurrent)
