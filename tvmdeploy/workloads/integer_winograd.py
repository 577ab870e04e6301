"""A 3x3 convolution of bytes by Winograd's algorithm, whose sums are as exact as direct ones."""

from dataclasses import dataclass

import numpy as np

from tvmdeploy.sizes import Shape, Size
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload

TAPS = 3
# For each side of a patch: the bits by which the transforms shift a sum, within int32.
SCALE_BITS = {2: 2, 4: 6}


def largest_patch(weight: np.ndarray) -> int:
    """The largest that is exact with int8 [depth, filters] and any unsigned bytes, or else 0."""
    total = weight.sum(0, dtype=np.int64)
    positive = np.maximum(weight, 0).sum(0, dtype=np.int64)
    reach = 255 * int(np.maximum(positive, positive - total).max())
    return max((side for side, bits in SCALE_BITS.items() if reach << bits < 2**31), default=0)


@dataclass(frozen=True)
class IntegerWinograd(Workload):
    """Its input is padded, with contiguous channels. It stands in for a direct product."""

    images: Size
    height: Size  # of the result
    width: Size
    channels: int  # an even number
    filters: int
    strides: Shape  # of the input's images, lines and pixels
    largest_patch: int
    name: str = "int_winograd"

    def domain(self, epilogue: Epilogue) -> Shape:
        return (1, self.images * self.height * self.width, self.filters)

    @property
    def flops(self) -> Size:
        return 2 * self.images * self.height * self.width * self.filters * TAPS**2 * self.channels
