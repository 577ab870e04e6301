"""RoiAlign, with vectors along the channels, so that a sample's position serves many of them."""

import math
from typing import Any, NamedTuple

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    constant_like,
    element_type,
    intrinsic,
    multiply_add,
    spread,
)
from tvmdeploy.backends.tir.functions import extreme
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, typical
from tvmdeploy.workloads.regions import RoiAlign

# Results that stay in registers while a bin's samples are visited.
_VECTORS = 8


class _Sample(NamedTuple):
    """On one axis. Its two neighbours, each a pixel and a weight, are valid even outside."""

    is_inside: Expr
    neighbours: list[tuple[Expr, Expr]]


def _positive(code: CpuBuilder, x: Expr) -> Expr:
    """0 for NaN too."""
    x, zero = code.let(x), constant_like(x, 0)
    return code.let(tirx.Select(x > zero, x, zero))


class _Bin:
    """The samples of one bin along one axis."""

    def __init__(
        self, code: CpuBuilder, origin: Expr, size: Expr, samples: int, length: Size
    ) -> None:
        self._code, self._length = code, length
        self._origin, self._size = code.let(origin), size
        self.samples, self.visited = constant_like(size, samples), as_index(samples)
        self._first = constant_like(size, 0)
        if not samples:
            # However large a box is, visit only the samples on the image and a few around it.
            # They are at least half a pixel apart.
            one = constant_like(size, 1)
            self.samples = _positive(code, intrinsic("ceil", size))
            before = intrinsic(
                "floor", (constant_like(size, -3) - self._origin) * self.samples / size
            )
            self._first = _positive(code, tirx.Min(_positive(code, before), self.samples - one))
            left = _positive(code, self.samples - self._first)
            self.visited = code.let(
                cast(tirx.Min(left, constant_like(size, 2 * length + 16)), "int32")
            )

    def sample(self, number: Expr) -> _Sample:
        code, size, last = self._code, self._size, as_index(self._length - 1)
        dtype = element_type(size)
        middle = self._first + cast(as_index(number), dtype) + constant(0.5, dtype)
        at = code.let(self._origin + middle * size / self.samples)
        is_inside = tirx.And(at >= constant(-1, dtype), at <= constant(self._length, dtype))
        clamped = code.let(tirx.Min(_positive(code, at), cast(last, dtype)))
        low = code.let(tirx.min(cast(clamped, "int32"), last))
        share = code.let(clamped - cast(low, dtype))
        pairs = [(low, constant(1, dtype) - share), (code.let(tirx.min(low + 1, last)), share)]
        return _Sample(code.opaque(is_inside), pairs)


class CpuRoiAlign(RoiAlign, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        pixels, boxes, images = buffers
        (count, height, width, channels), lanes = self.pixels, code.machine.lanes(self.dtype)
        with code.parallel((self.boxes, self.bins[0]), typical(self.flops) / lanes) as (box, row):
            image = code.let(code.load(images, box))
            code.fail_if(tirx.any(image < 0, image >= constant(count, "int64")))
            image = code.let(cast(image, "int32"))

            def bin_along(axis: int, number: Expr, length: Size) -> _Bin:
                start, extent = (code.load(boxes, 4 * box + at - axis) for at in (1, 3))
                size = code.let(extent / constant(self.bins[axis], self.dtype))
                origin = start + cast(as_index(number), self.dtype) * size
                return _Bin(code, origin, size, self.samples, length)

            down = bin_along(0, row, height)
            with code.loop(self.bins[1]) as column:
                across = bin_along(1, column, width)
                for first, length in code.chunks(channels, _VECTORS * lanes):
                    vectors = [
                        (first + at, min(lanes, length - at)) for at in range(0, length, lanes)
                    ]
                    results = self._pooled(code, pixels, image, (down, across), vectors)
                    for (channel, _), result in zip(vectors, results, strict=True):
                        store(result, (box, row, column, channel))

    def _pooled(
        self,
        code: CpuBuilder,
        pixels: Buffer,
        image: Expr,
        bins: tuple[_Bin, _Bin],
        vectors: list[tuple[Expr, int]],
    ) -> list[Expr]:
        (_, height, width, channels), (down, across) = self.pixels, bins
        neutral = -math.inf if self.is_max else 0
        totals = [code.variable(constant(neutral, self.dtype, lanes)) for _, lanes in vectors]
        with code.loop(down.visited) as line:
            y = down.sample(line)
            with code.loop(across.visited) as place:
                x = across.sample(place)
                is_inside = tirx.And(y.is_inside, x.is_inside)
                with code.when(is_inside):
                    corners = [
                        (code.let(((image * height + i) * width + j) * channels), code.let(a * b))
                        for i, a in y.neighbours
                        for j, b in x.neighbours
                    ]
                    for total, (channel, lanes) in zip(totals, vectors, strict=True):
                        for start, weight in corners:
                            value = code.load(pixels, start + channel, lanes)
                            total.set(self._add(code, total.get(), value, spread(weight, lanes)))
                if self.is_max:
                    with code.when(tirx.Not(is_inside)):
                        for total in totals:
                            total.set(
                                extreme(code, "max", total.get(), constant_like(total.get(), 0))
                            )
        samples = code.let(down.samples * across.samples)
        has_samples = code.opaque(samples > constant(0, self.dtype))
        factor = constant(1, self.dtype) / (constant(1, self.dtype) if self.is_max else samples)
        factor = code.let(factor)
        return [
            code.let(
                tirx.Select(
                    has_samples, total.get() * spread(factor, n), constant(0, self.dtype, n)
                )
            )
            for total, (_, n) in zip(totals, vectors, strict=True)
        ]

    def _add(self, code: CpuBuilder, total: Expr, value: Expr, weight: Expr) -> Expr:
        """ONNX takes the largest of the four weighted corners, not of their sums."""
        if self.is_max:
            return extreme(code, "max", total, value * weight)
        return multiply_add(value, weight, total)
