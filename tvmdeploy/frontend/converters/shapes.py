"""Operators that only name, rearrange or convert elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.frontend.size_facts import larger
from tvmdeploy.frontend.size_tensors import Unread, read, tensor_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import Shape, Size, is_open, product, typical

# In the builder's memo, with an open length: a Squeeze would have removed its axis, were it 1.
UNSQUEEZED = "unsqueezed"


def _constant(graph: GraphBuilder, node: OnnxNode) -> Value:
    for name, value in node.attrs.items():
        if name == "value":
            return Value.constant(value)
        if name.startswith(("value_float", "value_int")):
            return Value.constant(value, "float32" if "float" in name else "int64")
    raise ValueError("only dense numeric constants are supported")


def _constant_of_shape(graph: GraphBuilder, node: OnnxNode) -> Value:
    fill = np.reshape(node.attrs.get("value", np.float32(0)), ())
    return graph.broadcast(Value.constant(fill), node.sizes(graph, 0, "shape"))


def _eye_like(graph: GraphBuilder, node: OnnxNode) -> Value:
    rows, columns = node[0].shape
    dtype = dtype_name(node.attrs["dtype"]) if "dtype" in node.attrs else node[0].dtype
    offset = node.attrs.get("k", 0)
    if isinstance(rows, int) and isinstance(columns, int):
        return Value.constant(np.eye(rows, columns, offset, dtype))
    diagonal = Term(graph, graph.positions(rows)).reshape(rows, 1) + offset
    return _cast(graph, diagonal.equals(graph.positions(columns)).value, dtype)


def _shape(graph: GraphBuilder, node: OnnxNode) -> Value:
    return graph.sizes(node[0].shape[node.attrs.get("start") : node.attrs.get("end")])


def _cast(graph: GraphBuilder, x: Value, dtype: str) -> Value:
    check_tensor(x.shape, dtype)
    # Processors convert float16 only to and from float32.
    if x.data is None and x.dtype != dtype and "float16" in (x.dtype, dtype):
        x = graph.cast(x, "float32")
    return graph.cast(x, dtype)


def _bit_cast(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, dtype = node[0], dtype_name(node.attribute("to"))
    check_tensor(x.shape, dtype)
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize:
        raise ValueError(f"{x.dtype} and {dtype} differ in width")
    if x.dtype == dtype or "bool" in (x.dtype, dtype):
        return graph.cast(x, dtype)
    if x.data is not None:
        return Value.constant(x.data.view(dtype))
    return graph.bit_cast(x, dtype)


def _dropout(graph: GraphBuilder, node: OnnxNode) -> list[Value]:
    """Outside of training. `random.py` has the other."""
    keep = Value.constant(1, "bool" if node.opset >= 10 else node[0].dtype)
    return [node[0], graph.broadcast(keep, node[0].shape)]


def _reshape(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, shape = node[0], list[Any](node.listed(graph, 1, "shape"))
    copied = () if node.attrs.get("allowzero") else x.shape
    if not node.attrs.get("allowzero"):
        shape = [n or x.shape[axis] for axis, n in enumerate(shape)]
    if any(isinstance(n, Unread) for n in shape):
        shape = _read_shape(graph, x, shape, copied)
    return graph.reshape(x, shape)


def _read_shape(
    graph: GraphBuilder, x: Value, shape: Sequence[Size | Unread], copied: Sequence[Size]
) -> list[Size]:
    """Kernels replace a computed 0 or -1 by the length that it stands for, which is then read."""
    lengths = {}
    for axis, n in enumerate(shape):
        if isinstance(n, Unread):
            given = Term(graph, tensor_of(graph, n))
            lengths[axis] = given.unless(given.equals(0), copied[axis]) if copied[axis:] else given
    known = product(n for n in shape if not isinstance(n, Unread) and n != -1)
    if -1 not in shape:
        rest = Term(graph, graph.sizes(known))
        for length in lengths.values():
            rest *= length.map("abs")
        left = Term(graph, graph.sizes(x.size)) / rest.map("max", 1)
        lengths = {axis: n.unless(n.equals(-1), left) for axis, n in lengths.items()}
    share = typical(x.size) / max(abs(typical(known)), 1)
    usual = max(round(share ** (1 / (len(lengths) + (-1 in shape)))), 1)
    return [
        graph.read_size(lengths[axis].value, usual=usual) if isinstance(n, Unread) else n
        for axis, n in enumerate(shape)
    ]


def _flatten(graph: GraphBuilder, node: OnnxNode) -> Value:
    shape, axis = node[0].shape, node.attrs.get("axis", 1)
    if not -len(shape) <= axis <= len(shape):
        raise ValueError(f"axis {axis} does not exist in a tensor of rank {len(shape)}")
    return graph.reshape(node[0], (product(shape[:axis]), product(shape[axis:])))


def _squeeze(graph: GraphBuilder, node: OnnxNode) -> Value:
    x = node[0]
    axes = {normalize_axis(axis, x.rank) for axis in node.ints(1, "axes", [])}
    for axis in (axis for axis in axes if is_open(x.shape[axis])):
        graph.require(x.shape[axis], "==", 1, f"it cannot remove axis {axis} of {list(x.shape)}")
    # Without axes, an open one stays even where it turns out to be 1, since ranks are fixed.
    graph.memo.update({(UNSQUEEZED, n): True for n in x.shape if is_open(n) and not axes})
    return graph.reshape(
        x, [n for a, n in enumerate(x.shape) if (a not in axes if axes else n != 1)]
    )


def _unsqueeze(graph: GraphBuilder, node: OnnxNode) -> Value:
    axes, shape = node.ints(1, "axes"), list(node[0].shape)
    for axis in sorted(normalize_axis(axis, node[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return graph.reshape(node[0], shape)


def _transpose(graph: GraphBuilder, node: OnnxNode) -> Value:
    rank = node[0].rank
    order = node.attrs.get("perm", range(rank)[::-1])
    return graph.transpose(node[0], [normalize_axis(axis, rank) for axis in order])


def _expand(graph: GraphBuilder, node: OnnxNode) -> Value:
    given = node.listed(graph, 1, "shape")
    x = graph.reshape(node[0], (*[1] * (len(given) - node[0].rank), *node[0].shape))
    message = f"cannot broadcast {list(node[0].shape)} to the shape that it is given"
    shape = []
    for axis, n in enumerate((*[1] * (x.rank - len(given)), *given)):
        if isinstance(n, Unread) and x.shape[axis] != 1:
            x = _repeated(graph, x, axis, Term(graph, tensor_of(graph, n)), message)
            n = 1
        shape.append(read(graph, n))
    message = f"cannot broadcast {list(node[0].shape)} to {shape}"
    result = graph.broadcast_shape([x.shape, tuple(shape)], message)
    for wanted, length in zip(shape, result, strict=True):
        graph.require((wanted - 1) * (wanted - length), "==", 0, message)
    return graph.broadcast(x, result)


def _repeated(graph: GraphBuilder, x: Value, axis: int, wanted: Term, message: str) -> Value:
    """`x` broadcast to a computed length, where either that or its own may turn out to be 1."""
    own = x.shape[axis]
    length = graph.read_size(wanted.unless(wanted.equals(1), own).value, usual=typical(own))
    shape = [length if at == axis else n for at, n in enumerate(x.shape)]
    if isinstance(own, int):
        return graph.conform(x, shape, message)
    graph.require((own - 1) * (own - length), "==", 0, message)
    picks = Term(graph, graph.positions(length)).map("min", larger(graph, own - 1, 0))
    picks = picks.reshape(*(length if at == axis else 1 for at in range(x.rank)))
    return graph.take(x, {axis: picks.value})


def _concat(graph: GraphBuilder, node: OnnxNode) -> Value:
    # PyTorch concatenates an empty vector with tensors of any rank.
    parts = [part for part in node.all_inputs() if part.shape != (0,)] or [node[0]]
    return graph.concat(parts, node.axis(0, parts[0].rank))


def _tile(graph: GraphBuilder, node: OnnxNode) -> Value:
    pairs = list(zip(node.sizes(graph, 1, "repeats"), node[0].shape, strict=True))
    for times, _ in pairs:
        graph.require(0, "<=", times, f"it cannot repeat an axis {times} times")
    x = graph.reshape(node[0], [n for _, length in pairs for n in (1, length)])
    x = graph.broadcast(x, [n for pair in pairs for n in pair])
    return graph.reshape(x, [times * length for times, length in pairs])


def _block_size(node: OnnxNode) -> int:
    if (size := int(node.attribute("blocksize"))) < 1:
        raise ValueError(f"its block size {size} is not positive")
    return size


def _depth_to_space(graph: GraphBuilder, node: OnnxNode) -> Value:
    (n, c, h, w), size = node[0].shape, _block_size(node)
    depth = c // size**2
    blocks: Shape
    if node.attrs.get("mode", "DCR") == "DCR":
        blocks, order = (size, size, depth), (0, 3, 4, 1, 5, 2)
    else:
        blocks, order = (depth, size, size), (0, 1, 4, 2, 5, 3)
    x = graph.transpose(graph.reshape(node[0], (n, *blocks, h, w)), order)
    return graph.reshape(x, (n, depth, h * size, w * size))


def _space_to_depth(graph: GraphBuilder, node: OnnxNode) -> Value:
    (n, c, h, w), size = node[0].shape, _block_size(node)
    x = graph.reshape(node[0], (n, c, h // size, size, w // size, size))
    order = (0, 3, 5, 1, 2, 4) if node.attrs.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return graph.reshape(graph.transpose(x, order), (n, c * size**2, h // size, w // size))


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "Shape": _shape,
    "Size": lambda g, n: g.sizes(n[0].size),
    "Identity": lambda g, n: n[0],
    "Dropout": _dropout,
    "Cast": lambda g, n: _cast(g, n[0], dtype_name(n.attribute("to"))),
    "CastLike": lambda g, n: _cast(g, n[0], n[1].dtype),
    "BitCast": _bit_cast,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concat,
    "Tile": _tile,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
