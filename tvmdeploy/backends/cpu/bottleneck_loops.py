"""The loops of the bottleneck template."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx

from tvmdeploy.backends.cpu.blocks import even_block, share_of_panel
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import CpuGemm
from tvmdeploy.backends.cpu.sliding import CpuDepthwise
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    element_type,
    quotient,
    remainder,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands, odd_lines
from tvmdeploy.backends.tir.tiling import Panels
from tvmdeploy.sizes import (
    Shape,
    Size,
    ceil_div,
    fixed,
    is_open,
    maximum,
    minimum,
    typical,
)
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import TileShape
from tvmdeploy.workloads.windows import Bottleneck

Range = tuple[Expr, Expr]


@dataclass(frozen=True)
class BottleneckConfig:
    tile: TileShape  # of the first convolution; its columns are a panel
    # A thread's unit of work is one strip of an image's lines, and one group of the panels.
    strips: int
    groups: int
    band: int  # the lines, of the typical width, that a panel finishes before the next starts
    prefetch: bool  # of the next panel's weights
    project_rows: int = 0
    project_vectors: int = 0
    project_lanes: int = 0

    @property
    def project_tile(self) -> TileShape:
        return TileShape(self.project_rows, self.project_vectors, self.project_lanes)


class BottleneckParts(Bottleneck):
    """A bottleneck whose convolutions are the CPU's templates."""

    expand: CpuGemm
    depthwise: CpuDepthwise
    project: CpuGemm | None


class Held(Store):
    """Finishes results into a thread's own memory, at the offsets that `place` gives."""

    def __init__(
        self,
        code: CpuBuilder,
        epilogue: Epilogue,
        domain: Shape,
        operands: Sequence[Buffer],
        target: Buffer,
        place: Callable[..., Expr],
    ) -> None:
        super().__init__(code, epilogue, domain, operands)
        self._target, self._place_held = target, place

    def _write(self, value: Expr, index: Sequence[Expr], lanes: int) -> None:
        value = spread(cast(value, element_type(self._code.load(self._target, 0))), lanes)
        self._code.store(self._target, self._place_held(*index), value)


class BottleneckLoops:
    def __init__(
        self,
        template: BottleneckParts,
        code: CpuBuilder,
        config: BottleneckConfig,
        buffers: list[Buffer],
        store: Store,
    ) -> None:
        self._template, self._code, self._config, self._store = template, code, config, store
        self._image, self._taps, *self._operands, self._weights = buffers
        self._y, self._x = template.depthwise.window
        self._panels = Panels(template.expand.columns, config.tile)
        self._line_pitch = odd_lines(self._x.inputs * config.tile.columns)
        self._band = self._band_lines()

    def _band_lines(self) -> Size:
        """As many pixels whatever the width."""
        width, band = self._x.outputs, self._config.band
        if not is_open(width):
            return band
        lines = ceil_div(self._y.outputs, self._config.strips)
        return even_block(lines, maximum(band * typical(width) // width, 1))

    def emit(self, cycles: float) -> None:
        template, code, config, y = self._template, self._code, self._config, self._y
        is_one_band = ceil_div(y.outputs, self._band) == 1
        # A ring that no later band needs can serve every panel.
        ring_size = y.span * self._line_pitch
        rings = ceil_div(fixed(self._panels.count), config.groups) if not is_one_band else 1
        with self._strips(cycles, y.outputs) as (image, group, top, bottom):
            ring, held = code.workspace(template.dtype, rings * ring_size), None
            if template.project:
                held = code.workspace(template.dtype, self._band * self._held_pitch)
            first_panel, last_panel = self._share(group, config.groups, self._panels.count)
            bands = 1 if is_one_band else quotient(bottom - top + (self._band - 1), self._band)
            with code.loop(bands) as band:
                start = code.let(top + band * self._band)
                stop = code.let(tirx.min(as_index(start + self._band), bottom))
                with code.loop(last_panel, first_panel) as panel:
                    origin = code.let((panel - first_panel) * ring_size) if rings > 1 else 0
                    with code.loop(stop, start) as line:
                        where = (image, line, panel)
                        self._expand(where, (top, start), ring, origin)
                        self._filter(where, ring, origin, self._filtered(held, start))
                if template.project:
                    self._project(template.project, held, image, (start, stop))

    @contextmanager
    def _strips(self, cycles: float, lines: Size) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over the image, the group, and the range of lines. The strips that a thread takes
        together are one, so that it does not expand the lines between them twice."""
        template, code, strips = self._template, self._code, self._config.strips
        grid = (template.depthwise.batch, self._config.groups)
        units = grid[0] * grid[1] * strips
        with code.shares(units, cycles, template.flops, joined=strips > 1) as (start, stop):
            first, last = quotient(start, strips), quotient(stop + (strips - 1), strips)
            with code.loop(last, first) as unit:
                top, bottom = 0, lines
                if strips > 1:
                    edges = (as_index(edge - unit * strips) for edge in (start, stop))
                    inside = (tirx.max(tirx.min(edge, strips), 0) for edge in edges)
                    top, bottom = (code.let(quotient(n * lines, strips)) for n in inside)
                image, group = code.unravel(unit, grid)
                yield image, group, top, bottom

    @property
    def _held_pitch(self) -> Size:
        return self._x.outputs * self._template.expand.columns

    def _share(self, part: Expr, parts: int, count: Size) -> Range:
        start, stop = (quotient(edge * count, parts) for edge in (part, part + 1))
        return self._code.let(start), self._code.let(stop)

    def _ring_offset(self, origin: Expr, panel: Expr, line: Expr) -> Expr:
        """Where channel 0 of an input line would lie; the ring holds only the panel's."""
        slot = remainder(as_index(line), self._y.span)
        return origin + slot * self._line_pitch - panel * self._config.tile.columns

    def _expand(self, where: Sequence[Expr], tops: Range, ring: Buffer, origin: Expr) -> None:
        """Add the input lines to the ring that an output line needs and the one above did not.

        `tops` holds the first output lines of the strip and of the band.
        """
        (image, line, panel), template, code, y = where, self._template, self._code, self._y
        first = as_index(y.position(line, 0))
        start = first + tirx.Select(as_index(line) > tops[0], max(y.span - y.stride, 0), 0)
        columns = self._config.tile.columns
        with code.loop(tirx.min(first + y.span, y.inputs), tirx.max(start, 0)) as row:
            store = self._expanded(ring, code.let(self._ring_offset(origin, panel, row)), columns)
            turn = row - y.position(tops[1], 0)
            self._multiply_line(
                template.expand,
                self._config.tile,
                (self._image, 0),
                store,
                (code.let(image * y.inputs + row), panel),
                (turn, minimum(self._band * y.stride, y.inputs)),
            )

    def _expanded(self, ring: Buffer, offset: Expr, pitch: int) -> Store:
        """Stores a line of the first convolution at `offset`, with its pixels `pitch` apart."""
        template = self._template
        return Held(
            self._code,
            template.expanded,
            template.expand.domain(template.expanded),
            self._operands,
            ring,
            lambda _, pixel, channel: offset + pixel * pitch + channel,
        )

    def _filtered(self, held: Buffer, first_line: Expr) -> Store:
        template = self._template
        if not template.filtered:
            return self._store
        channels = template.expand.columns
        return Held(
            self._code,
            template.filtered,
            template.depthwise.domain(),
            self._operands[len(template.expanded.operands) :],
            held,
            lambda _, line, pixel, channel: (
                (line - first_line) * self._held_pitch + pixel * channels + channel
            ),
        )

    def _filter(self, where: Sequence[Expr], ring: Buffer, origin: Expr, store: Store) -> None:
        (image, line, panel), code, shape = where, self._code, self._config.tile
        depthwise = replace(self._template.depthwise, strides=(0, 0, shape.columns))
        width = depthwise.default_config(code.machine)

        def channels() -> Iterator[tuple[Expr, int]]:
            # Only the last vector of the last panel can be short.
            whole, rest = divmod(fixed(depthwise.channels), shape.lanes)
            first = code.let(panel * shape.vectors)
            if whole:
                with code.loop(tirx.min(as_index(first + shape.vectors), whole), first) as vector:
                    yield code.let(vector * shape.lanes), shape.lanes
            if rest:
                with code.when(as_index(panel) == self._panels.count - 1):
                    yield whole * shape.lanes, rest

        # Each takes a division, so the lines are found once for all tiles and channels.
        first, offsets = (
            code.let(self._y.position(line, 0)),
            code.stack_array("int32", self._y.span),
        )
        with code.loop(self._y.span) as below:
            code.store(offsets, below, self._ring_offset(origin, panel, first + below))

        def locate(row: Expr) -> Expr:
            return code.load(offsets, row - first)

        with code.loop(depthwise.tile_grid(width)[-1]) as tile:
            place = (image, line, tile)
            depthwise.emit_tile(code, width, place, channels, [ring, self._taps], store, locate)

    def _project(self, product: CpuGemm, held: Buffer, image: Expr, lines: Range) -> None:
        code, shape = self._code, self._config.project_tile
        weights = self._template.expand.depth * self._panels.padded_columns
        above = code.let(image * self._y.outputs)
        with (
            code.loop(Panels(product.columns, shape).count) as panel,
            code.loop(lines[1], lines[0]) as line,
        ):
            turn = line - lines[0]
            self._multiply_line(
                product,
                shape,
                (held, weights),
                self._store,
                (code.let(above + line), panel),
                (turn, self._band),
                code.let(turn * self._held_pitch),
            )

    def _multiply_line(
        self,
        product: CpuGemm,
        shape: TileShape,
        sources: tuple[Buffer, Size],
        store: Store,
        where: tuple[Expr, Expr],
        turns: tuple[Expr, Size],
        left_origin: Expr = 0,
    ) -> None:
        """`sources` holds the left matrices and the place of the weights, `where` the line and the
        panel, and `turns` the line's number among those that share the panel, and their count."""
        code, (line, panel), tiles = self._code, where, product.row_tiles(shape).count
        size = product.depth * shape.columns
        start = code.let(sources[1] + panel * size)
        with code.loop(tiles) as tile:
            prefetch = None
            if self._config.prefetch:
                sides, turn = (fixed(product.depth), shape.columns), turns[0] * tiles + tile
                prefetch = share_of_panel(code, start + size, sides, turn, turns[1] * tiles)
            operands = TileOperands(
                product.dtype, sources[0], (), product.left.columns, self._weights, start, prefetch
            )
            operands = replace(operands, left_origin=left_origin)
            product.emit_tile(code, shape, operands, store, (line, tile, panel))
