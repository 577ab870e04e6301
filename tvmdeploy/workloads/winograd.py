"""Convolutions that Winograd's algorithm may compute, which saves multiplications.

Each input patch is transformed, each position of the patch is a matrix product over the channels,
and the products are transformed back to a few outputs along each axis.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from tvmdeploy.graph.window import WindowAxis
from tvmdeploy.sizes import Shape, Size
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Gemm, Matrices
from tvmdeploy.workloads.workload import Workload

# With fewer channels, the transforms outweigh the multiplications that they save.
MIN_WINOGRAD_CHANNELS = 8


@dataclass(frozen=True)
class Winograd(Workload):
    """The input is [batch, y, x, channel] with `strides`; the weight is [out, in, y, x].

    A volume has a window along `z` too, whose stride comes last. Each layer of its results is an
    image of the batch, and each tap along `z` gives a run of the channels.
    """

    name = "winograd"
    batch: Size
    y: WindowAxis
    x: WindowAxis
    channels: int
    filters: int
    strides: Shape
    stored_as: str | None = None  # the transformed weights' type, if it has 16 bits
    groups: int = field(default=1, kw_only=True)
    z: WindowAxis | None = field(default=None, kw_only=True)

    @staticmethod
    def can_store(weight: np.ndarray) -> bool:
        """Whether a 16-bit weight stays in range: F(2x2, 3x3) scales it by up to 2.25."""
        with np.errstate(all="ignore"):
            largest = np.abs(weight.astype(np.float32)).max() * 2.25
            return bool(np.isfinite(largest.astype(weight.dtype)))

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.batch, self.y.outputs, self.x.outputs, self.filters)

    @property
    def depth(self) -> int:
        return self.channels // self.groups

    @property
    def flops(self) -> Size:
        outputs = self.batch * self.y.outputs * self.x.outputs * self.filters
        return 2 * outputs * self.y.taps * self.x.taps * self.depth

    @property
    def details(self) -> str:
        return f"from {self.channels}"


@dataclass(frozen=True)
class Convolution:
    """A convolution whose algorithm is still open. Its fields mean the same as `Winograd`'s."""

    batch: Size
    y: WindowAxis
    x: WindowAxis
    channels: int
    filters: int
    stored_as: str | None = None
    groups: int = 1
    z: WindowAxis | None = None

    @property
    def needs_folding(self) -> bool:
        """Whether it has too few channels, and the phases of its strides may be added to them."""
        is_plain = self.groups == 1 and not self.z and self.y.dilation == self.x.dilation == 1
        # A 1-D filter bank is left alone: its logarithm would show loud frames' rounding errors
        # in the quiet frames nearby.
        is_image = min(self.y.taps, self.x.taps) > 1
        return is_plain and is_image and self.channels < MIN_WINOGRAD_CHANNELS

    def as_winograd(self, *, folded: bool = False) -> Winograd:
        """With placeholders for the input's strides, which lowering fills in."""
        y, x, channels = self.y, self.x, self.channels
        if folded:
            y, x, channels = y.folded, x.folded, channels * y.stride * x.stride
        plain = Winograd(self.batch, y, x, channels, self.filters, (0, 0, 0), self.stored_as)
        return replace(plain, groups=self.groups, z=self.z)

    def as_gemm(self) -> Gemm:
        """The direct product of one group, with its true sizes but not its strides."""
        rows = Access.of([(self.batch * self.y.outputs * self.x.outputs, 1)])
        depth = Access.of([(self.y.taps * self.x.taps * self.channels // self.groups, 1)])
        left = Matrices(Access(), rows, depth)
        return Gemm("float32", left, self.filters // self.groups, Access())
