"""Adds the operations of `ops` to a graph, and computes the shape that each one yields.

Operands that do not fit together raise ValueError, which a frontend ties to the model's node.
Where that depends on open sizes, the graph gets a `Check` instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.cell import Cell
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.graph.quantized import Quantized
from tvmdeploy.graph.recorder import Recorder, check_size, check_tensor, is_computed
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import (
    Check,
    OpenSize,
    Shape,
    Size,
    Span,
    at_most,
    fixed_shape,
    is_open,
    lower,
    maximum,
    minimum,
    product,
    symbols_in,
    upper,
)

Operand = Value | float | Size

MOST_SIZES = 64  # the elements of a tensor that is held as a formula for each
_PREDICATES = ("equal", "less", "less_equal")


class GraphBuilder(Recorder):
    def conform(self, x: Value, shape: Sequence[Size], message: str) -> Value:
        """`x` under a shape that has to equal its own, but may be spelled differently."""
        if len(shape) != x.rank:
            raise ValueError(message)
        for own, wanted in zip(x.shape, shape, strict=True):
            self.require(own, "==", wanted, message)
        return self._respell(x, tuple(shape))

    def _respell(self, x: Value, shape: Shape) -> Value:
        return x if shape == x.shape else self.add(ops.Respell(), [x], shape)

    def sizes(self, values: Any, dtype: str = "int64") -> Value:
        """A tensor of a size, or of an array of them. `Value.as_sizes` gives them back."""
        array = np.array(values, object)
        if not is_open(elements := tuple(array.flat)):
            return Value.constant(array.astype(dtype))
        plain = tuple(n if isinstance(n, OpenSize) else int(n) for n in elements)
        return self.add(ops.Sizes(plain), [], array.shape, dtype)

    def positions(self, count: Size, dtype: str = "int64") -> Value:
        """numpy's arange."""
        check_size([count])
        if isinstance(count, int):
            return Value.constant(np.arange(count), dtype)
        return self.cast(self.add(ops.Positions(), [], (count,), "int32"), dtype)

    def read_size(
        self, x: Value, low: int = 0, limit: Size | None = None, usual: int = 0
    ) -> OpenSize:
        """The one whole number in `x`, as a size. A run fails if it is outside the limits."""
        symbol = self.new_symbol(low, limit, usual)
        self.loose.add(symbol)
        self.add(ops.ReadSize(symbol), [self.reshape(self.cast(x, "int64"), ())], ())
        if isinstance(limit, OpenSize):  # `require` would take this for known
            check = Check(symbol.size, "<=", limit, "a computed size is too large", self.sources)
            self.checks[symbol.size, "<=", limit] = check
        return symbol.size

    def draw_size(self) -> OpenSize:
        """31 random bits, which are drawn anew whenever the node runs."""
        symbol = self.new_symbol(0, 2**31 - 1)
        self.add(ops.DrawSize(symbol), [], (), "int64")
        return symbol.size

    def _view(
        self, op: ops.View, x: Value, shape: Shape, apply: Callable[[np.ndarray], np.ndarray]
    ) -> Value:
        is_known = x.data is not None or (is_op(x.producer, ops.Sizes) and _are_few(shape))
        if not is_known or is_open((op, shape)):
            return self.add(op, [x], shape)
        if x.data is None:
            return self.sizes(apply(np.asarray(x.as_sizes)), x.dtype)
        result = Value.constant(apply(x.data))
        result.quantized = x.quantized and x.quantized.viewed(apply)
        return result

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """One axis may be -1, for what the others leave."""
        message = f"cannot reshape {_describe([x])} to {list(shape)}"
        rest = product(n for n in shape if n != -1)
        if list(shape).count(-1) > 1 or (-1 in shape and not rest):
            raise ValueError(message)
        result = tuple(x.size // rest if n == -1 else n for n in shape)
        check_tensor(result, x.dtype)
        self.require(product(result), "==", x.size, message)
        return self._reshape(x, result)

    def _reshape(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        if is_op(x.producer, ops.Reshape) and x.producer.inputs[0].size == x.size == product(shape):
            x = x.producer.inputs[0]
        return self._view(ops.Reshape(), x, shape, lambda a: a.reshape(fixed_shape(shape)))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if sorted(order) != list(range(x.rank)):
            raise ValueError(f"{list(order)} is no order for the axes of {_describe([x])}")
        shape = tuple(x.shape[axis] for axis in order)
        return self._view(ops.Transpose(tuple(order)), x, shape, lambda a: a.transpose(order))

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        check_tensor(target := tuple(shape), x.dtype)
        x = self._fitted(x, target, f"cannot broadcast {_describe([x])} to {list(shape)}")
        return self._view(
            ops.Broadcast(), x, target, lambda a: np.broadcast_to(a, fixed_shape(target))
        )

    def _fitted(self, x: Value, shape: Shape, message: str) -> Value:
        """`x` with each axis either 1 or spelled as in `shape`, whose last axes it matches."""
        if x.rank > len(shape):
            raise ValueError(message)
        shape = shape[len(shape) - x.rank :]
        for axis, (own, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            if own != wanted and (self._may_repeat(own, wanted) or (own, wanted) in self.memo):
                x = self._repeated(x, axis, wanted, message)
        pairs = zip(x.shape, shape, strict=True)
        return self.conform(x, [1 if _is_unit(n) and n != m else m for n, m in pairs], message)

    def _may_repeat(self, length: Size, other: Size) -> bool:
        """Whether a run may broadcast an axis of this length along one of the other."""
        if _is_unit(length):  # a view repeats it, unless both may be empty
            return lower(length) < 1 and lower(other) < 1
        symbol = length.symbol if isinstance(length, OpenSize) else None
        if symbol not in self.loose or lower(length) > 1:
            return False
        # An input's dimension that meets a number is meant to be that number.
        is_free = symbol not in symbols_in(other) and (is_open(other) or is_computed(length))
        return is_free and not self.checks.keys() & {(length, "==", other), (other, "==", length)}

    def _repeated(self, x: Value, axis: int, wanted: Size, message: str) -> Value:
        own = x.shape[axis]
        self.require((own - 1) * (own - wanted), "==", 0, message)
        index = self.positions(wanted, "uint32")
        index = self.apply(
            "multiply", index, self.cast(self.sizes(minimum(maximum(own - 1, 0), 1)), "uint32")
        )
        index = self.reshape(index, [wanted if at == axis else 1 for at in range(x.rank)])
        return self.take(x, {axis: index})

    def broadcast_shape(self, shapes: Sequence[Shape], message: str) -> Shape:
        """numpy's rule, except that open axes have to be equal unless they are `loose`."""
        result: list[Size] = []
        for axis in range(-max(map(len, shapes)), 0):
            lengths = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            longer = list(dict.fromkeys(n for n in lengths if not _is_unit(n)))
            firm = [n for n in longer if not all(self._may_repeat(n, m) for m in longer if m != n)]
            if firm or len(longer) < 2:
                result.append(self.same(firm or longer or lengths or [1], message))
                continue
            longest = functools.reduce(_either, longer)
            self.memo.update(dict.fromkeys((n, longest) for n in longer))
            result.append(longest)
        return tuple(result)

    def aligned(self, values: Sequence[Value]) -> tuple[list[Value], Shape]:
        """The values made ready to broadcast together, and the shape that they then have."""
        message = f"{_describe(values)} do not broadcast together"
        shape = self.broadcast_shape([value.shape for value in values], message)
        return [self._fitted(value, shape, message) for value in values], shape

    def slice(self, x: Value, axis: int, picks: range | Span) -> Value:
        """The caller makes sure, or requires, that the picks lie inside the axis."""
        picks = Span.of(picks)
        if picks == Span(0, x.shape[axis]):
            return x

        def apply(array: np.ndarray) -> np.ndarray:
            kept = picks.as_range() or range(0)
            cut = slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
            return array[(*[slice(None)] * axis, cut)]

        shape = (*x.shape[:axis], picks.length, *x.shape[axis + 1 :])
        return self._view(ops.Slice(axis, picks), x, shape, apply)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        message = f"cannot concatenate {_describe(parts)} on axis {axis}"
        if len({(part.dtype, part.rank) for part in parts}) > 1:
            raise ValueError(message)
        shape = [
            sum(lengths) if at == axis else self.same(lengths, message)
            for at, lengths in enumerate(zip(*(part.shape for part in parts), strict=True))
        ]
        if all(part.data is not None for part in parts):
            check_size(shape)
            return Value.constant(np.concatenate([np.asarray(p.data) for p in parts], axis))
        if _are_few(shape) and all(
            p.data is not None or is_op(p.producer, ops.Sizes) for p in parts
        ):
            known = [array for part in parts if (array := part.as_sizes) is not None]
            if len(known) == len(parts):
                return self.sizes(np.concatenate(known, axis), parts[0].dtype)
        inputs = [
            self._respell(part, (*shape[:axis], part.shape[axis], *shape[axis + 1 :]))
            for part in parts
            if part.size
        ]
        return self.add(ops.Concat(axis), inputs, shape, parts[0].dtype)

    def pad(self, x: Value, widths: Sequence[tuple[Size, Size]], fill: float) -> Value:
        """Surround `x` with `fill`: so many elements before and after, on each axis."""
        if not any(before or after for before, after in widths):
            return x
        shape = [n + before + after for n, (before, after) in zip(x.shape, widths, strict=True)]
        if x.data is not None and not is_open(list(widths)):
            check_size(shape)
            counts: Any = widths
            result = Value.constant(np.pad(x.data, counts, constant_values=fill))
            if x.quantized and x.size and fill == 0:
                result.quantized = x.quantized.padded(counts)
            return result
        if not x.size:
            return self.broadcast(Value.constant(fill, x.dtype), shape)
        return self.add(ops.Pad(tuple(widths), fill), [x], shape)

    def apply(self, function: str, *operands: Operand) -> Value:
        """An element-wise function, with broadcasting. Numbers and sizes take the tensors' type."""
        typed = operands[1:] if function == "select" else operands
        dtypes = {operand.dtype for operand in typed if isinstance(operand, Value)}
        if len(dtypes) != 1:
            raise ValueError(f"its inputs must have one type, not {' and '.join(sorted(dtypes))}")
        dtype = dtypes.pop()
        inputs, shape = self.aligned([self._operand(operand, dtype) for operand in operands])
        return self.add(
            ops.Map(function), inputs, shape, "bool" if function in _PREDICATES else dtype
        )

    def _operand(self, x: Operand, dtype: str) -> Value:
        if isinstance(x, OpenSize):
            return self.cast(self.sizes(x), dtype)
        return x if isinstance(x, Value) else Value.constant(x, dtype)

    def cast(self, x: Value, dtype: str, *, implicit: bool = False) -> Value:
        if x.dtype == dtype:
            return x
        if x.data is not None:
            with np.errstate(all="ignore"):
                return Value.constant(x.data.astype(dtype))
        return self.add(ops.Cast(implicit=implicit), [x], x.shape, dtype)

    def bit_cast(self, x: Value, dtype: str) -> Value:
        return self.add(ops.Map("bit_cast"), [x], x.shape, dtype)

    def quantize(self, x: Value, zero: Value, scale: Value) -> Value:
        return self.add(ops.Quantize(), [x, zero, scale], x.shape, zero.dtype)

    def dequantize(self, x: Value, zero: Value, scale: Value | None) -> Value:
        dtype = "float32" if scale else "int32"
        factor = scale.data if scale else np.int32(1)
        if x.data is None or zero.data is None or factor is None:
            return self.add(ops.Dequantize(), [x, zero, *filter(None, [scale])], x.shape, dtype)
        with np.errstate(all="ignore"):
            result = Value.constant((x.data.astype(dtype) - zero.data.astype(dtype)) * factor)
        if x.dtype in ("int8", "uint8"):
            parts = (np.broadcast_to(each, x.data.shape) for each in (x.data, zero.data, factor))
            result.quantized = Quantized(*parts)
        return result

    def integer_product(self, op: ops.IntegerProduct, x: Value, weight: np.ndarray) -> Value:
        if isinstance(op, ops.Conv):
            shape = _conv_shape(x.shape, weight.shape, op.window)
        else:
            x, _, shape = self._factors(x, Value.constant(weight))
        return self.add(op, [x, Value.constant(weight)], shape, "int32")

    def take(self, x: Value, indices: dict[int, Value]) -> Value:
        """numpy's take_along_axis, on several axes at once. Negative indices count from the end."""
        for axis, index in indices.items():
            if index.data is not None and index.size:
                low, high = int(index.data.min()), int(index.data.max())
                bad, length = high if high >= -low else low, x.shape[axis]
                message = f"index {bad} is outside an axis of length {length}"
                self.require(max(high + 1, -low), "<=", length, message)
        others = tuple(1 if axis in indices else n for axis, n in enumerate(x.shape))
        message = f"{_describe([x, *indices.values()])} do not broadcast together"
        shape = self.broadcast_shape([others, *(each.shape for each in indices.values())], message)
        if product(shape) and not x.size:
            self.require(product(shape), "==", 0, "it takes elements from an empty tensor")
            return self.broadcast(Value.constant(0, x.dtype), shape)
        kept = zip(x.shape, others, shape[len(shape) - x.rank :], strict=True)
        x = self.conform(x, [n if other == 1 else m for n, other, m in kept], message)
        picks = [self._fitted(index, shape, message) for index in indices.values()]
        return self.add(ops.Take(tuple(indices)), [x, *picks], shape)

    def matmul(self, left: Value, right: Value) -> Value:
        if left.dtype != right.dtype:
            raise ValueError(f"cannot multiply {_describe([left, right])}")
        left, right, shape = self._factors(left, right)
        if not left.shape[-1]:
            return self.broadcast(Value.constant(0, left.dtype), shape)
        return self.add(ops.Matmul(), [left, right], shape)

    def _factors(self, left: Value, right: Value) -> tuple[Value, Value, Shape]:
        """The two with one spelling of each size that they share, and their product's shape."""
        message = f"cannot multiply {_describe([left, right])}"
        depth = self.same([left.shape[-1], right.shape[-2]], message)
        batch = self.broadcast_shape([left.shape[:-2], right.shape[:-2]], message)
        rows, columns = left.shape[-2], right.shape[-1]
        left = self.conform(left, (*left.shape[:-1], depth), message)
        right = self.conform(right, (*right.shape[:-2], depth, columns), message)
        left = self._fitted(left, (*batch, rows, depth), message)
        right = self._fitted(right, (*batch, depth, columns), message)
        return left, right, (*batch, rows, columns)

    def conv(self, x: Value, weight: Value, window: Window, groups: int) -> Value:
        message = f"cannot convolve {_describe([x, weight])} in {groups} group(s)"
        if groups < 1 or x.dtype != weight.dtype or weight.shape[0] % groups or not x.size:
            raise ValueError(message)
        x = self.conform(x, (x.shape[0], weight.shape[1] * groups, *x.shape[2:]), message)
        shape = _conv_shape(x.shape, weight.shape, window)
        return self.add(ops.Conv(window, groups), [x, weight], shape)

    def pool(self, x: Value, window: Window, function: ops.PoolFunction) -> Value:
        shape = (*x.shape[:2], *(axis.outputs for axis in window))
        return self.add(ops.Pool(window, function), [x], shape)

    def reduce(self, x: Value, axes: Sequence[int], function: ops.ReduceFunction) -> Value:
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        return self.add(ops.Reduce(tuple(sorted(axes)), function), [x], shape)

    def scan(self, x: Value, axis: int, function: ops.ScanFunction) -> Value:
        return self.add(ops.Scan(axis, function), [x], x.shape)

    def softmax(self, x: Value, axes: Sequence[int], *, log: bool = False) -> Value:
        return self.add(ops.Softmax(tuple(axes), log), [x], x.shape)

    def normalize(
        self, x: Value, axes: Sequence[int], epsilon: float, *, centred: bool = True
    ) -> Value:
        return self.add(ops.Normalize(tuple(axes), epsilon, centred), [x], x.shape)

    def top_k(self, x: Value, axis: int, k: Size, *, largest: bool) -> Value:
        for small, large in ((0, k), (k, x.shape[axis])):
            self.require(small, "<=", large, f"cannot pick {k} of {x.shape[axis]} elements")
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        return self.add(ops.TopK(axis, largest), [x], shape, "int64")

    def recurrent(
        self,
        cell: Cell,
        given: Value,
        first: Value,
        weights: Value,
        extras: Value | None,
        lengths: Value | None,
    ) -> Value:
        """[step, batch, direction, unit], with the final states as further steps.

        `given` is the input's share [step, batch, direction, gate, unit], `first` the states
        [state, batch, direction, unit], and `weights` [direction, gate, unit, unit of the state].
        `extras` are an LSTM's peepholes or the bias inside a GRU's reset, [direction, n, unit].
        """
        inputs = [given, first, weights, *filter(None, (extras, lengths))]
        if len({value.dtype for value in inputs if value is not lengths}) > 1:
            raise ValueError(f"its inputs must have one type, not {_describe(inputs)}")
        shape = (given.shape[0] + cell.states, *first.shape[1:])
        return self.add(ops.Recurrent(cell, has_lengths=lengths is not None), inputs, shape)

    def compact(self, mask: Value) -> Value:
        """The int32 positions where a flat mask is true."""
        both = self.add(ops.Compact(), [mask], (mask.size + 1,), "int32")
        count = self.read_size(self.slice(both, 0, Span(mask.size, 1)), 0, mask.size)
        return self.slice(both, 0, Span(0, count))

    def suppress(
        self,
        corners: Value,
        scores: Value,
        eligible: Value,
        overlap: Value,
        limit: Value,
        bound: Size,
    ) -> Value:
        """The boxes that non-maximum suppression keeps, [image, class, bound], padded with -1."""
        inputs = [corners, scores, self.broadcast(eligible, scores.shape), overlap, limit]
        return self.add(ops.Suppress(), inputs, (*scores.shape[:2], bound), "int32")


def _conv_shape(x: Shape, weight: Shape, window: Window) -> Shape:
    return (x[0], weight[0], *(axis.outputs for axis in window))


def _describe(values: Sequence[Value]) -> str:
    return " and ".join(f"{value.dtype}{list(value.shape)}" for value in values)


def _are_few(shape: Sequence[Size]) -> bool:
    return at_most(product(shape), MOST_SIZES)


def _is_unit(length: Size) -> bool:
    """Whether an axis can only be meant to broadcast, as one cut to at most one element is."""
    return length == 1 or (isinstance(length, OpenSize) and upper(length) == 1)


def _either(first: Size, second: Size) -> Size:
    """The length to which two axes broadcast, if they do."""
    return maximum(first, second) * minimum(first, 1) * minimum(second, 1)
