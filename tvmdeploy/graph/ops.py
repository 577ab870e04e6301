"""The operations of the graph: one immutable class for each, with its settings as fields.

Operands and result shapes belong to the `Node`, and `GraphBuilder` computes the shapes. Passes
select nodes with `isinstance` or `match`, and change a setting with `dataclasses.replace`.
"""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from tvmdeploy.graph.cell import Cell
from tvmdeploy.graph.window import Window
from tvmdeploy.sizes import Size, Span, Symbol, symbols_in

PoolFunction = Literal["max", "sum"]
ReduceFunction = Literal["sum", "mean", "product", "max", "min"]
ScanFunction = Literal["sum", "product"]


@dataclass(frozen=True)
class Op:
    """The base of all operations."""

    @property
    def name(self) -> str:
        """For listings, such as "integer_conv". Passes test the class instead."""
        return re.sub(r"\B(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def reads(self) -> frozenset[Symbol]:
        """The symbols in its settings."""
        return symbols_in(self)

    @property
    def sets(self) -> tuple[Symbol, ...]:
        """The symbols that it gives their values. It is needed as long as one of them is."""
        return ()


# Categories. A new operation inherits from each one that describes it.


class Movement(Op):
    """Only copies or selects elements, so it works alike on every element type."""


class View(Movement):
    """Reads its one input through other strides, and usually needs no kernel."""


class Sequential(Op):
    """Each step depends on the one before, so it runs on the CPU."""


@dataclass(frozen=True)
class Weighted(Op):
    """Has an input that is usually a large constant."""

    weight_input: ClassVar[int]
    # The 16-bit float type in which the weight is stored, while the arithmetic stays float32.
    weight_dtype: str | None = field(default=None, kw_only=True)


class Product(Weighted):
    """A convolution or matrix product of (x, weight)."""

    weight_input = 1


class IntegerProduct(Product):
    """A product of quantized operands, with int32 results."""


# Data movement.


class Reshape(View):
    """The same elements in row-major order, in the shape of the result.

    The two open shapes may spell their number of elements differently, if a `Check` equates them.
    """


class Respell(Reshape):
    """A reshape that keeps the length of every axis, and only spells some differently."""


class Broadcast(View):
    """numpy's broadcast_to, to the shape of the result."""


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]  # for each axis of the result, the axis of the input


@dataclass(frozen=True)
class Slice(View):
    axis: int
    picks: Span


@dataclass(frozen=True)
class Concat(Movement):
    axis: int


@dataclass(frozen=True)
class Pad(Movement):
    widths: tuple[tuple[Size, Size], ...]  # the elements added before and after, on each axis
    fill: float


@dataclass(frozen=True)
class Take(Movement, Weighted):
    """numpy's take_along_axis of (table, *indices), with one index tensor for each of `axes`.

    A uint32 index is known to be in range, and is not checked. Models' own indices are signed.
    """

    weight_input = 0
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Store(Op):
    """Writes the rows of (block, rows) into a block of state, in place. The result is the block."""

    axis: int
    start: Size


# Element-wise operations. Their inputs broadcast.


@dataclass(frozen=True)
class Map(Op):
    function: str  # the name of an element-wise function, such as "add" or "select"

    @property
    def name(self) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Map):
    """Converts to the type of the result."""

    function: str = field(default="cast", init=False)
    # The frontend added it, to round the float32 result of a 16-bit operator. It may be skipped.
    implicit: bool = False


@dataclass(frozen=True)
class Table(Map):
    """Replaces each byte with one of 256 entries, by its bits read as unsigned."""

    function: str = field(default="table", init=False)
    entries: bytes = field(repr=False)


# A float32 near this is whole, and has its distance from it in its low bits.
ROUNDER = 1.5 * 2**23


class Quantize(Op):
    """round(x / scale) + zero of (x, zero, scale), saturated to the type of `zero`."""


class Dequantize(Op):
    """(x - zero) * scale of (x, zero, scale) in float32; without a scale, x - zero in int32."""


# Products and windows.


class Matmul(Product):
    """[..., M, K] times [..., K, N]; the leading axes broadcast."""


class TableMatmul(Matmul):
    """One row times the transpose of a table, which is read as its look-ups have it stored."""


class IntegerMatmul(Matmul, IntegerProduct):
    """Bytes times a constant int8 matrix. Other nodes subtract the zero points."""


@dataclass(frozen=True)
class BlockMatmul(Op):
    """float32 [..., K] times the constants of `BlockWeights`, which stay packed."""

    bits: int
    rounds_input: bool  # to 8 bits, with a scale for each block of a row


@dataclass(frozen=True)
class Conv(Product):
    """[N, C, spatial...] convolved with [O, C / groups, taps...]."""

    window: Window
    groups: int


@dataclass(frozen=True)
class IntegerConv(Conv, IntegerProduct):
    """The weight is a constant: int16 for a depthwise convolution, otherwise int8."""

    # The input's zero point, which fills the padding. A depthwise convolution also subtracts it.
    zero: int


@dataclass(frozen=True)
class Pool(Op):
    """Reduces each window of [N, C, spatial...], leaving out the padding."""

    window: Window
    function: PoolFunction


@dataclass(frozen=True)
class BytePool(Op):
    """A `Pool` that sums bytes less their zero point, in the wider type of the result."""

    window: Window
    zero: int


# Operations along axes.


@dataclass(frozen=True)
class Reduce(Op):
    axes: tuple[int, ...]  # in rising order; they stay in the result, with length 1
    function: ReduceFunction


@dataclass(frozen=True)
class ByteSum(Op):
    """A `Reduce` that sums bytes less their zero point, in the wider type of the result."""

    axes: tuple[int, ...]
    zero: int


@dataclass(frozen=True)
class Scan(Op):
    """A running sum or product."""

    axis: int
    function: ScanFunction


@dataclass(frozen=True)
class Softmax(Op):
    axes: tuple[int, ...]
    log: bool = False


@dataclass(frozen=True)
class Normalize(Op):
    """(x - mean) / sqrt(variance + epsilon), with the statistics taken over `axes`."""

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True  # False for RMS norm, which takes the mean to be 0


@dataclass(frozen=True)
class TopK(Op):
    """The positions along `axis` of the largest or smallest elements, best first."""

    axis: int
    largest: bool


@dataclass(frozen=True)
class Attend(Op):
    """softmax(capped(scale * queries @ keys.T) + bias) @ values, as [head, row, feature].

    Keys and values are [shared head, key, feature], in float32 or float16. Each shared head serves
    a run of query heads. A bias of [head, row, key] is optional, and comes with three int32 for
    each row: the start and the stop of the keys that it does not hide, and how many have bias 0.
    """

    HIDDEN: ClassVar[float] = -1e30  # a key whose bias is at most this has no weight
    scale: float
    cap: float  # unless it is 0, a score becomes cap * tanh(score)
    zeroes_nan: bool  # a row whose softmax is NaN gives 0


# Sizes as tensors, and tensors as sizes.


@dataclass(frozen=True)
class Sizes(Op):
    """A tensor of fixed shape with these elements, in row-major order. It has no inputs."""

    values: tuple[Size, ...]


class Positions(Op):
    """0, 1, 2 and so on, in a vector as long as the result. It has no inputs."""


@dataclass(frozen=True)
class SetSize(Op):
    """The runner sets a symbol. The result only marks the node, and nothing may read it."""

    symbol: Symbol

    @property
    def reads(self) -> frozenset[Symbol]:
        return symbols_in(self.symbol.limit)

    @property
    def sets(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


class ReadSize(SetSize):
    """To the one int64 of its input."""


class DrawSize(SetSize):
    """To 31 random bits from the session's generator. It has no inputs."""


# Control flow.

Assignment = tuple[Symbol, Size]


@dataclass(frozen=True, eq=False)
class Body:
    """Its graph has an input for each of the node's. At its end, symbols are set all at once."""

    graph: Any  # an `ir.Graph`, which the passes change in place
    assignments: tuple[Assignment, ...]


@dataclass(frozen=True, eq=False)
class Nested(Op):
    """Has graphs of its own, which run where `condition` is not 0. `nesting` builds them."""

    bodies: tuple[Body, ...]
    condition: Size

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @property
    def reads(self) -> frozenset[Symbol]:
        used = set(symbols_in(self))
        for body in self.bodies:
            nodes = body.graph.nodes
            used.update(*(node.symbols for node in nodes), symbols_in(body.graph.checks))
            used.update(symbols_in([value.shape for value in body.graph.outputs.values()]))
        inner = (node for body in self.bodies for node in body.graph.nodes)
        return frozenset(used.difference(self.sets, *(node.op.sets for node in inner)))

    @property
    def sets(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(s for body in self.bodies for s, _ in body.assignments))


class Branch(Nested):
    """Runs the first body, or else the second, and has that one's results."""


@dataclass(frozen=True, eq=False)
class Loop(Nested):
    """Its first inputs are the state, and its first results the last state.

    The body gives the next state, then a piece of each further result, which belongs at the
    position in `places` on that result's first axis.
    """

    first: tuple[Assignment, ...]  # made before the loop
    index: Assignment  # made at the start of each iteration
    places: tuple[Size, ...]

    @property
    def sets(self) -> tuple[Symbol, ...]:
        return (*super().sets, self.index[0])


# Sequential operations.


@dataclass(frozen=True)
class Recurrent(Sequential, Weighted):
    """An RNN, GRU or LSTM layer. `GraphBuilder.recurrent` describes its inputs."""

    weight_input = 2
    cell: Cell
    has_lengths: bool  # the last input holds the length of each sequence


class IntegerLstm(Recurrent):
    """An LSTM that quantizes its state to 8 bits at each step, over the range of the whole batch.

    Its weights are an int8 constant. Their scales and zero points, both [direction, gate, unit],
    are constants too, and follow them.
    """


@dataclass(frozen=True)
class RoiAlign(Sequential):
    """Pools samples of (images, boxes, each box's image). A box is x, y, width and height."""

    samples: int  # along each axis of a bin; 0 for one in each pixel that it spans
    is_max: bool


class Compact(Sequential):
    """The positions where a flat mask is true, padded with zeros, and then their count."""


@dataclass(frozen=True)
class Scatter(Sequential):
    """(table [N, W], int32 rows [M], updates [M, W]), applied in order. The rows are in range."""

    function: str | None  # combines an element with its update, which otherwise replaces it


class Suppress(Sequential):
    """Non-maximum suppression of (corners, scores, eligible, overlap, limit)."""


@dataclass(frozen=True)
class Imported(Op):
    """A call to a function from TVM's ONNX importer, on row-major tensors."""

    function: Any  # an unscheduled PrimFunc
    is_well_conditioned: bool = False  # known not to magnify small errors in its inputs
