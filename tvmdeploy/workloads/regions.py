"""Pooling over boxes that the data decide."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size, product
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload

# What an adaptive bin is taken to hold along each axis, for estimates.
_USUAL_SAMPLES = 2


@dataclass(frozen=True)
class RoiAlign(Workload):
    """Gives [box, row, column, channel]: each bin's mean or maximum of bilinear samples.

    Its inputs are `pixels` [image, y, x, channel]; the boxes [box, (x, y, width, height)], in
    pixels; and each box's int64 image.
    """

    name = "roi_align"

    dtype: str
    pixels: Shape
    boxes: Size
    bins: tuple[int, int]
    samples: int  # along each axis of a bin; 0 for one in each pixel that it spans
    is_max: bool

    @property
    def flops(self) -> Size:
        results = self.boxes * product(self.bins) * self.pixels[3]
        return 8 * results * (self.samples or _USUAL_SAMPLES) ** 2

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.boxes, *self.bins, self.pixels[3])
