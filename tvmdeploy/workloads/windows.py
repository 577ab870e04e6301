"""Depthwise convolution and pooling: windows that slide over each channel separately."""

import itertools
import math
from dataclasses import dataclass

from tvmdeploy.graph.window import Window, WindowAxis
from tvmdeploy.sizes import Shape, Size, ceil_div, fixed, lower, product
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Gemm
from tvmdeploy.workloads.workload import Workload

_MAX_IMAGE_TAPS = 16

# Some outputs of one axis, and the taps that fall inside the input for each of them.
Span = tuple[range, range]


def spans(axis: WindowAxis) -> list[Span]:
    """The runs of outputs within which the same taps fall inside the input, on a fixed axis."""
    inputs, outputs = fixed(axis.inputs), fixed(axis.outputs)

    def inside(output: int) -> range:
        start = axis.position(output, 0)
        first = max(ceil_div(-start, axis.dilation), 0)
        stop = min(ceil_div(inputs - start, axis.dilation), axis.taps)
        return range(first, stop) if first < stop else range(0)

    # The taps change only where one of them enters or leaves the input.
    edges = (
        ceil_div(edge - axis.position(0, tap), axis.stride)
        for tap in range(axis.taps)
        for edge in (0, inputs)
    )
    cuts = sorted({0, outputs, *(edge for edge in edges if 0 < edge < outputs)})
    return [(range(start, stop), inside(start)) for start, stop in itertools.pairwise(cuts)]


@dataclass(frozen=True)
class Sliding(Workload):
    """The input is [batch, spatial..., channel], with `strides` for all but the channel."""

    dtype: str
    batch: Size
    window: Window
    channels: Size
    strides: Shape

    def domain(self, epilogue: Epilogue | None = None) -> Shape:
        return (self.batch, *(axis.outputs for axis in self.window), self.channels)

    @property
    def flops(self) -> Size:
        return product(self.domain()) * math.prod(axis.taps for axis in self.window)

    @property
    def details(self) -> str:
        taps = "x".join(str(axis.taps) for axis in self.window)
        return f"window {taps} stride {self.window[-1].stride}"


class Depthwise(Sliding):
    """The weight is [taps..., channel]."""

    name = "depthwise"

    @property
    def flops(self) -> Size:
        return 2 * super().flops


@dataclass(frozen=True)
class IntegerDepthwise(Depthwise):
    """Sums (input - zero) * weight. The weights, less their zero point, are int8 or int16."""

    name = "int_depthwise"
    zero: int

    @property
    def is_image(self) -> bool:
        """Whether a short window slides over two axes, neither of which can be empty."""
        return len(self.window) == 2 and all(
            axis.taps <= _MAX_IMAGE_TAPS and axis.pad_before >= 0 and lower(axis.inputs) > 0
            for axis in self.window
        )


@dataclass(frozen=True)
class Pool(Sliding):
    name = "pool"
    function: str


@dataclass(frozen=True)
class BytePool(Pool):
    """Sums bytes less their zero point. `dtype` is that of the sums."""

    name = "byte_pool"
    zero: int


@dataclass(frozen=True)
class Bottleneck(Workload):
    """A convolution, the depthwise one after it and optionally a 1x1 one after that.

    The products have a batch for each line of each image. The inputs are the image, the depthwise
    weights, the operands of `expanded` and `filtered`, and the products' weights end to end.
    """

    name = "bottleneck"
    expand: Gemm
    expanded: Epilogue  # its output is not stored
    depthwise: Depthwise
    filtered: Epilogue | None = None  # only with a projection; its output is not stored
    project: Gemm | None = None

    @property
    def dtype(self) -> str:
        return self.expand.dtype

    @property
    def products(self) -> list[Gemm]:
        return [self.expand, self.project] if self.project else [self.expand]

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.project or self.depthwise).domain(epilogue)

    @property
    def flops(self) -> Size:
        return self.depthwise.flops + sum(each.flops for each in self.products)

    @property
    def details(self) -> str:
        return f"depth {self.expand.depth} {self.depthwise.details}"


class IntegerBottleneck(Bottleneck):
    """A bottleneck of `IntegerGemm`s and an `IntegerDepthwise`, with bytes between them."""

    name = "int_bottleneck"
