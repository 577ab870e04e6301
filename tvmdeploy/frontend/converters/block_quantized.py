"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

import math

import numpy as np

from tvmdeploy.frontend.converters.indexing import gather
from tvmdeploy.frontend.converters.microsoft import plus
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode, normalize_axis
from tvmdeploy.graph import ops
from tvmdeploy.graph.block_weights import PANEL, WORD_BITS, BlockWeights, middle_level, unpacked
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import ceil_div

_SMALLEST_BLOCK = 16
_INT8_ACCURACY = 4  # the `accuracy_level` that allows 8-bit activations


def _format(node: OnnxNode, default_block: int = 0) -> tuple[int, int]:
    """The bits of a level, and the levels in a block."""
    bits, block = node.attrs.get("bits", 4), node.attrs.get("block_size", default_block)
    if bits not in (2, 4, 8):
        raise ValueError(f"only 2, 4 and 8 bits are supported, not {bits}")
    if block < _SMALLEST_BLOCK or block & block - 1:
        raise ValueError(f"its block_size is {block}, and has to be a power of two from 16")
    return bits, block


def _constants(*values: Value | None) -> list[np.ndarray | None]:
    if any(value and value.data is None for value in values):
        raise ValueError("its weights, scales and zero points must be constants")
    return [value.data if value else None for value in values]


def _shaped(array: np.ndarray | None, name: str, *shape: int) -> np.ndarray:
    if array is None or array.size != math.prod(shape):
        found = 0 if array is None else array.size
        raise ValueError(f"its {name} have {found} elements, where {math.prod(shape)} are needed")
    return array.reshape(shape)


def _nibbles(levels: np.ndarray) -> np.ndarray:
    """Two to a byte, along the last axis."""
    return levels[..., ::2] | levels[..., 1::2] << 4


def _packed(
    bits: int, depth: int, levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
) -> BlockWeights:
    """`BlockWeights.pack`, but for zero points that count from the lowest level, and for 2 bits."""
    if zeros is not None:
        zeros = zeros.astype(np.float32) - middle_level(bits)
    if bits == 2:
        bits, levels = 4, _nibbles(unpacked(levels, 2) + (middle_level(4) - middle_level(2)))
    return BlockWeights.pack(bits, depth, levels, scales, zeros)


def _zero_points(zeros: np.ndarray | None, bits: int, rows: int, blocks: int) -> np.ndarray | None:
    """[row, block]. Bytes hold several, and each row starts a new byte."""
    if zeros is None:
        return None
    if zeros.dtype != np.uint8:
        return _shaped(zeros, "zero points", rows, blocks)
    stored = _shaped(zeros, "zero points", rows, ceil_div(blocks * bits, 8))
    return unpacked(stored, bits)[:, :blocks]


def _matmul_n_bits(graph: GraphBuilder, node: OnnxNode) -> Value:
    (bits, block), x = _format(node), node[0]
    depth, columns = node.attribute("K"), node.attribute("N")
    if node.optional(4):
        raise ValueError("a group index is not supported; quantize without reordering the weights")
    if node.attrs.get("weight_prepacked"):
        raise ValueError("its weights are laid out for CUDA; export the model for the CPU")
    if min(depth, columns) < 1 or x.dtype != "float32" or node[1].dtype != "uint8":
        raise ValueError("it needs a float input, uint8 weights, and a positive K and N")
    levels, scales, zeros = _constants(node[1], node[2], node.optional(3))
    blocks = ceil_div(depth, block)
    weights = _packed(
        bits,
        depth,
        _shaped(levels, "weights", columns, blocks, block * bits // 8),
        _shaped(scales, "scales", columns, blocks),
        _zero_points(zeros, bits, columns, blocks),
    )
    x = graph.conform(x, (*x.shape[:-1], depth), f"its input is {list(x.shape)}, and K is {depth}")
    op = ops.BlockMatmul(weights.bits, node.attrs.get("accuracy_level") == _INT8_ACCURACY)
    product = graph.add(op, [x, *weights.constants], (*x.shape[:-1], columns))
    return plus(graph, product, node.optional(5))


def _gather_block_quantized(graph: GraphBuilder, node: OnnxNode) -> Value:
    (bits, block), indices, rank = _format(node, 128), node[1], node[0].rank
    picked = normalize_axis(node.attrs.get("gather_axis", 0), rank)
    blocked = normalize_axis(node.attrs.get("quantize_axis", 1), rank)
    # Those two axes go first and last, so that each index picks some whole columns of a matrix.
    others = [axis for axis in range(rank) if axis not in (picked, blocked)]
    order = [*[picked] * (picked != blocked), *others, blocked]
    arrays = _constants(node[0], node[2], node.optional(3))
    if any(each is not None and each.ndim != rank for each in arrays):
        raise ValueError("its data, scales and zero points must have one rank")
    table, scales, zeros = (each if each is None else each.transpose(order) for each in arrays)
    assert table is not None
    if table.dtype == np.uint8 and blocked != rank - 1:
        raise ValueError("its quantize_axis has to be the last one, since its data is uint8")
    weights = _table(table, scales, zeros, bits, block)
    *leading, _ = table.shape
    if picked == blocked:
        whole = Value.constant(weights.dequantized().reshape(*leading, -1))
        found = gather(graph, graph.transpose(whole, np.argsort(order).tolist()), indices, picked)
    else:
        rows = _columns_at(graph, weights, graph.reshape(indices, (indices.size, 1)), leading[0])
        rows = graph.reshape(rows, (indices.size, *leading[1:], weights.depth))
        found = graph.transpose(rows, np.argsort(order).tolist())
    shape = (*found.shape[:picked], *indices.shape, *found.shape[picked + 1 :])
    return graph.cast(graph.reshape(found, shape), node[2].dtype, implicit=True)


def _table(
    table: np.ndarray, scales: np.ndarray | None, zeros: np.ndarray | None, bits: int, block: int
) -> BlockWeights:
    """With a column for each line along the table's last axis."""
    if table.dtype.name not in ("uint8", "uint4", "int4") or not table.size:
        raise ValueError(f"its data is {table.dtype}{list(table.shape)}, not uint8, uint4 or int4")
    lines, is_packed = table.reshape(-1, table.shape[-1]), table.dtype == np.uint8
    bits = bits if is_packed else 4
    depth = lines.shape[1] * (8 // bits if is_packed else 1)
    blocks = ceil_div(depth, block)
    zeros = _zero_points(zeros, bits, len(lines), blocks)
    if not is_packed:
        # Here the default zero point is 0, for either sign.
        shift = middle_level(4) if table.dtype.name == "int4" else 0
        zeros = np.zeros((len(lines), blocks), np.int8) if zeros is None else zeros
        zeros = zeros.astype(np.int8) + shift
        lines = (lines.astype(np.int8) + shift).view(np.uint8)
        lines = _nibbles(np.pad(lines, [(0, 0), (0, depth % 2)]))
    if missing := blocks * block * bits // 8 - lines.shape[1]:
        lines = np.pad(lines, [(0, 0), (0, missing)])
    scales = _shaped(scales, "scales", len(lines), blocks)
    return _packed(bits, depth, lines.reshape(len(lines), blocks, -1), scales, zeros)


def _columns_at(graph: GraphBuilder, weights: BlockWeights, indices: Value, length: int) -> Value:
    """The columns are `length` equal groups. Gives [column, depth] of the groups at [n, 1]."""
    group = np.arange(weights.columns // length)
    if indices.data is not None:
        if (bad := indices.data[(indices.data < -length) | (indices.data >= length)]).size:
            raise ValueError(f"index {bad[0]} is outside an axis of length {length}")
        columns = indices.data.astype(np.int64) % length * len(group) + group
        return Value.constant(weights.dequantized(columns.reshape(-1)))
    # One number stands for the whole axis. Looking it up refuses an index that is outside.
    axis = graph.broadcast(Value.constant(length, "int32"), (length, 1))
    from_start = graph.apply("add", graph.cast(indices, "int32"), graph.take(axis, {0: indices}))
    first = graph.apply("multiply", graph.apply("fmod", from_start, length), len(group))
    column = graph.cast(graph.apply("add", first, Value.constant(group, "int32")), "uint32")
    return _dequantized_columns(graph, weights, graph.reshape(column, (column.size,)))


def _dequantized_columns(graph: GraphBuilder, weights: BlockWeights, column: Value) -> Value:
    """Read from the layout that products read, so that a tied table is stored once."""
    count, blocks = column.size, weights.blocks
    place = [graph.apply(function, column, PANEL) for function in ("divide", "fmod")]

    def looked_up(table: Value, axis: int, others: dict[int, Value]) -> Value:
        """The panels are on `axis`, and their columns on the last one."""
        panel, lane = (graph.reshape(each, (count, *[1] * (table.rank - 1))) for each in place)
        return graph.take(table, others | {axis: panel, table.rank - 1: lane})

    levels, *by_block = weights.constants
    scales, *zeros = (
        graph.reshape(graph.cast(looked_up(each, 0, {}), "float32"), (count, blocks, 1, 1, 1))
        for each in by_block
    )
    # The streams are looked up last, so the result is row-major. Later layers inherit its order.
    streams = graph.reshape(graph.positions(levels.shape[0], "uint32"), (1, 1, 1, 1, -1))
    words = looked_up(levels, 1, {0: streams})
    words = graph.reshape(words, (count, *words.shape[2:], 1))
    shifts = Value.constant(np.arange(0, WORD_BITS, weights.bits), "int32")
    values = graph.apply("shift_right", words, shifts)
    values = graph.cast(graph.apply("bitwise_and", values, (1 << weights.bits) - 1), "float32")
    for zero in (Value.constant(middle_level(weights.bits), "float32"), *zeros):
        values = graph.apply("subtract", values, zero)
    values = graph.reshape(graph.apply("multiply", values, scales), (count, blocks * weights.block))
    return graph.slice(values, 1, range(weights.depth))


CONVERTERS: dict[str, Converter] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulNBits": _matmul_n_bits,
}
