"""LSTM, GRU and RNN."""

import numpy as np

from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.cell import Activation, Cell, Direction
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape

_USUAL_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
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
    usual, reverses = _USUAL_ACTIVATIONS[node.op], _REVERSED[direction]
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
    return Cell(node.op.lower(), directions, node.attrs.get("clip"), *flags)


def _shaped(node: OnnxNode, position: int, shape: Shape) -> Value | None:
    value = node.optional(position)
    if value is not None and value.shape != shape:
        raise ValueError(f"its input {position} has shape {list(value.shape)}, not {list(shape)}")
    return value


def _input_share(graph: GraphBuilder, node: OnnxNode, x: Value, cell: Cell) -> list[Value]:
    """What the input and the biases add to each gate, then a GRU's bias inside its reset."""
    directions, hidden = len(cell.directions), node[2].shape[-1]
    width = cell.gates * hidden
    _shaped(node, 1, (directions, width, x.shape[2]))
    weights = graph.transpose(graph.reshape(node[1], (directions * width, x.shape[2])), (1, 0))
    shape = (*x.shape[:2], directions, cell.gates, hidden)
    given = graph.reshape(graph.matmul(x, weights), shape)
    biases = _shaped(node, 3, (directions, 2 * width))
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
    if node[0].rank != 3 or not (node[0].size and node[2].size):
        raise ValueError(
            f"it needs a sequence of rank 3 with some steps, not {list(node[0].shape)}"
        )
    x = graph.transpose(node[0], (1, 0, 2)) if batch_first else node[0]
    steps, batch, _ = x.shape
    directions, hidden = len(cell.directions), node[2].shape[-1]
    _shaped(node, 2, (directions, cell.gates * hidden, node.attrs.get("hidden_size", hidden)))
    given, *extras = _input_share(graph, node, x, cell)
    if peepholes := _shaped(node, 7, (directions, 3 * hidden)):
        extras = [graph.reshape(peepholes, (directions, 3, hidden))]

    # States are [batch, direction, unit] inside, and by default the other way round outside.
    swap = (0, 1, 2) if batch_first else (1, 0, 2)
    plane = (batch, directions, hidden)
    outside = tuple(plane[axis] for axis in swap)
    zeros = Value.constant(np.zeros(outside, x.dtype))
    firsts = [_shaped(node, 5 + state, outside) or zeros for state in range(cell.states)]
    first = graph.concat([graph.reshape(graph.transpose(s, swap), (1, *plane)) for s in firsts], 0)

    lengths = _shaped(node, 4, (batch,))
    if lengths is not None and lengths.data is not None:
        if lengths.data.min() < 0 or lengths.data.max() > steps:
            raise ValueError(f"its sequence lengths are not between 0 and {steps}")
        lengths = lengths if lengths.data.min() < steps else None
    weights = graph.reshape(node[2], (directions, cell.gates, hidden, hidden))
    states = graph.recurrent(cell, given, first, weights, next(iter(extras), None), lengths)
    sequence = graph.slice(states, 0, range(steps))
    lasts = (graph.slice(states, 0, range(at, at + 1)) for at in range(steps, states.shape[0]))
    return [
        graph.transpose(sequence, (1, 0, 2, 3) if batch_first else (0, 2, 1, 3)),
        *(graph.transpose(graph.reshape(last, plane), swap) for last in lasts),
    ]


CONVERTERS: dict[str, Converter] = dict.fromkeys(_USUAL_ACTIVATIONS, _recurrent)
