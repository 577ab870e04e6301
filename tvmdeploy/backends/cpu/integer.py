"""Products of 8-bit tensors and constant weights, summed exactly in int32."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer_dots import (
    DOTS,
    as_type,
    innermost_run,
    pairs_cannot_saturate,
)
from tvmdeploy.backends.cpu.integer_tiles import TiledIntegerGemm
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.packing import Layout, Packed
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.template import ADDED_KNOB, Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    cast,
    constant,
    lanes_of,
    offset_at,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.tile import TileOperands
from tvmdeploy.backends.tir.tiling import MAX_ROWS, Panels, capped
from tvmdeploy.backends.tir.transpose import widen
from tvmdeploy.sizes import Size, ceil_div, fixed, round_up, typical
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.products import DOT_BYTES, TileShape

_NARROWEST = 4
_MAX_VECTORS = 6
# With more accumulators than this, LLVM spills some, although they would fit in the registers.
_MAX_VNNI_SUMS = 20
_MIN_USES_TO_WIDEN = 16
_WIDENED_PIECE = 1024
# Tiles that widen their own rows are all that threads can share, and lie on the stack.
_MIN_ROWS_BY_TILE, _MAX_STEPS_BY_TILE = 128, 256
_UNROLLED_GROUPS = {"vnni": 4, "byte_pairs": 2, "words": 1}


def _in_groups(weight: np.ndarray, depth: Access) -> np.ndarray:
    """[batch, depth, columns] to [batch, group, columns, byte]. Each run is padded with zeros."""
    batch, _, columns = weight.shape
    run, _ = innermost_run(depth)
    runs = np.pad(weight.reshape(-1, run, columns), [(0, 0), (0, -run % DOT_BYTES), (0, 0)])
    return np.ascontiguousarray(runs.reshape(batch, -1, DOT_BYTES, columns).swapaxes(2, 3))


def exact_dot(machine: Machine, weight: np.ndarray, depth: Access) -> str:
    """The fastest of `DOTS` that the machine has and that cannot saturate with these weights."""
    if machine.integer_dot == "byte_pairs" and not pairs_cannot_saturate(_in_groups(weight, depth)):
        return "words"
    return machine.integer_dot


@dataclass(frozen=True)
class IntegerConfig(GemmConfig):
    # Each tile widens its rows into the first-level cache, and then meets every panel.
    by_tile: bool = field(default=False, metadata=ADDED_KNOB)
    reordered: bool = field(default=False, metadata=ADDED_KNOB)  # see `CpuReorderedGemm`
    # The side of Winograd's patches, each of which is a row of the tile. 0 for a direct product.
    patch: int = field(default=0, metadata=ADDED_KNOB)

    @staticmethod
    def of(config: GemmConfig) -> "IntegerConfig":
        return IntegerConfig(**vars(config))


class CpuIntegerGemm(TiledIntegerGemm):
    @property
    def depth(self) -> int:
        run, _ = innermost_run(self.left.columns)
        return fixed(self.left.columns.size) // run * ceil_div(run, DOT_BYTES)

    @property
    def narrows_last_vector(self) -> bool:
        return self.dot == "vnni"

    def tile_shapes(self, machine: Machine) -> Iterator[TileShape]:
        columns = fixed(self.columns)
        lanes = min(machine.integer_lanes, max(1 << (columns - 1).bit_length(), _NARROWEST))
        for vectors in range(1, min(_MAX_VECTORS, ceil_div(columns, lanes)) + 1):
            for rows in range(1, capped(self.left.rows.size, MAX_ROWS) + 1):
                if (
                    rows * vectors + DOTS[self.dot].spare_registers(rows, vectors)
                    <= machine.registers
                ):
                    yield TileShape(rows, vectors, lanes)

    def _waits_for_weights(self, machine: Machine) -> bool:
        is_layer = self.dot != "vnni" and self.left.batch.size == 1
        return is_layer and typical(self.left.rows.size) < _MIN_ROWS_BY_TILE

    def _configs_by_tile(self, machine: Machine) -> list[GemmConfig]:
        is_suited = (
            self.dot == "words"
            and self.left.batch.size == 1
            and self.left.columns.is_contiguous
            and typical(self.left.rows.size) >= _MIN_ROWS_BY_TILE
            and self.depth <= _MAX_STEPS_BY_TILE
            and self.depth * DOT_BYTES * fixed(self.columns) <= machine.l2_bytes // 4
        )
        shapes = self.tile_shapes(machine) if is_suited else ()
        return [IntegerConfig(tile, 1, False, by_tile=True) for tile in shapes]

    def estimated_configs(self, machine: Machine) -> list[GemmConfig]:
        return self._configs_by_tile(machine) or [
            IntegerConfig.of(config) for config in super().estimated_configs(machine)
        ]

    def configs(self, machine: Machine) -> list[GemmConfig]:
        return [*map(IntegerConfig.of, super().configs(machine)), *self._configs_by_tile(machine)]

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        # Requantising weighs as much as a short product, so it decides when threads pay.
        results = typical(self.left.batch.size * self.left.rows.size * self.columns)
        spills = self.dot == "vnni" and config.tile.rows * config.tile.vectors > _MAX_VNNI_SUMS
        cost = DOTS[self.dot].cost * (1.1 if spills else 1)
        widening = typical(self._widened) / machine.integer_lanes
        finishing = 4 * results / machine.integer_lanes
        return widening + super().estimate(config, machine) * cost + finishing

    def pack(self, config: GemmConfig, weight: np.ndarray) -> Packed:
        (batch, depth, columns), tile = weight.shape, config.tile
        (run, _), group = innermost_run(self.left.columns), DOTS[self.dot].group
        if round_up(run, group) % DOT_BYTES:  # a run of words is padded to whole steps too
            runs = np.pad(weight.reshape(-1, run, columns), [(0, 0), (0, -run % DOT_BYTES), (0, 0)])
            weight, run = runs.reshape(batch, -1, columns), runs.shape[1]
            depth = weight.shape[1]
        layout = Layout((batch, depth, columns), tile.columns, tile.lanes, group, run)
        return Packed.of(weight, layout, "int32")

    @property
    def _widened(self) -> Size:
        """How many bytes of the left matrix become words ahead, since each is used many times."""
        dims = [*self.left.batch.dims, *self.left.rows.dims, *self.left.columns.dims]
        if self.dot != "words" or any(typical(stride) < 0 for _, stride in dims):
            return 0
        extent = 1 + sum((length - 1) * stride for length, stride in dims)
        return extent if typical(self.flops) // 2 >= _MIN_USES_TO_WIDEN * typical(extent) else 0

    def scratch(self, config: GemmConfig) -> list[Argument]:
        return (
            [("int16", self._widened)]
            if self._widened and not IntegerConfig.of(config).by_tile
            else []
        )

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        if IntegerConfig.of(config).by_tile:
            self._emit_by_tile(code, config, buffers, store)
            return
        if self._widened:
            source, weights, words = buffers
            self.widen_rows(code, source, words)
            buffers = [words, weights]
        super().emit(code, config, buffers, store)

    def _emit_by_tile(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        (source, packed), shape, depth = buffers, config.tile, fixed(self.left.columns.size)
        tiles, panels = self.row_tiles(shape), Panels(self.columns, shape)
        cycles = self.estimate(config, code.machine)
        with code.parallel((tiles.count,), cycles, self.flops) as (tile,):
            words = code.stack_array("int16", shape.rows * depth)
            first = code.let(tiles.first_row(tile))
            with code.loop(code.rolled(code.let(tiles.height(tile)))) as row:
                start = code.let(as_index(offset_at(self.left.rows, first + row)))
                for at, width in code.chunks(depth, 2 * code.machine.integer_lanes):
                    widened = cast(code.load(source, start + at, width), "int16")
                    code.store(words, row * depth + at, widened)
            with code.loop(code.rolled(panels.count)) as panel:
                offset = code.let(panel * (self.depth * shape.columns))
                operands = TileOperands(self.dtype, words, (), self.left.columns, packed, offset)
                for cover, initial, finish in self._cases(code, shape, store, (0, tile, panel)):
                    rows = cover.rows(code, [row * depth for row in range(cover.most)])
                    own = replace(operands, row_offsets=rows, initial=initial)
                    finish(self.multiply(code, own, len(initial), shape.lanes))

    def widen_rows(self, code: CpuBuilder, source: Buffer, words: Buffer) -> None:
        """Fill its scratch."""
        count, lanes = self._widened, code.machine.lanes("int16")
        pieces, cycles = ceil_div(count, _WIDENED_PIECE), 2 * typical(count) / lanes
        with code.parallel((pieces,), cycles) as (piece,):
            lengths = (
                code.piece_length(piece, count, _WIDENED_PIECE)
                if isinstance(count, int)
                else [tirx.min(as_index(count - piece * _WIDENED_PIECE), _WIDENED_PIECE)]
            )
            for length in lengths:
                for start, width in code.chunks(length, lanes):
                    at = code.let(piece * _WIDENED_PIECE + start)
                    code.store(words, at, cast(code.load(source, at, width), "int16"))

    def multiply(
        self, code: CpuBuilder, operands: TileOperands, vectors: int, lanes: int
    ) -> list[list[Expr]]:
        initial = operands.initial or [constant(0, "int32", lanes)] * vectors
        dot, widths = DOTS[self.dot], list(map(lanes_of, initial))
        sums = [[code.variable(first) for first in initial] for _ in operands.row_offsets]
        run, stride = innermost_run(operands.depth)
        pitch = lanes * dot.group // DOT_BYTES
        with ExitStack() as loops:
            offset: Expr = 0
            done: Expr = 0
            for length, outer_stride in operands.depth.dims[:-1]:
                counter = loops.enter_context(code.loop(length))
                offset, done = offset + counter * outer_stride, done * length + counter
            for start, count in code.chunks(run, _UNROLLED_GROUPS[self.dot] * DOT_BYTES):
                steps = ceil_div(count, dot.group)
                depth = code.let(done * ceil_div(run, DOT_BYTES) + _groups_before(start))
                if ahead := operands.prefetch:
                    fetched = (ahead.longest or ahead.step) * ceil_div(count, DOT_BYTES)
                    for extra in range(0, fetched, CACHE_LINE_BYTES // DOT_BYTES):
                        code.prefetch(operands.packed, ahead.start + depth * ahead.step + extra)
                starts = [code.let(row + offset + start * stride) for row in operands.row_offsets]
                panel = code.let(operands.panel_offset + depth * (vectors * lanes))
                for step in range(steps):
                    loaded = (
                        code.let(code.load(operands.packed, panel + at * pitch, min(width, pitch)))
                        for at, width in enumerate(widths, step * vectors)
                    )
                    weights = [dot.prepare_weights(code, each) for each in loaded]
                    for row, totals in enumerate(sums):
                        at = starts[row] + step * dot.group * stride
                        size = min(dot.group, count - step * dot.group)
                        group = _groups(code, operands.left, at, size, stride, dot.group)
                        left = dot.prepare_row(code, group, 0, lanes)
                        for total, right in zip(totals, weights, strict=True):
                            total.set(dot.add(code, total.get(), left, right))
        return [[code.let(total.get()) for total in totals] for totals in sums]


def _groups_before(byte: Expr) -> Expr:
    return byte // DOT_BYTES if isinstance(byte, int) else byte >> 2


def _groups(
    code: CpuBuilder, buffer: Buffer, at: Expr, count: int, stride: Size, group: int = DOT_BYTES
) -> Expr:
    """`count` elements, `group` in each lane, with zeros to fill the last."""
    elements = widen(code.load(buffer, at, count, stride), ceil_div(count, group) * group)
    return code.let(as_type(elements, f"int{group * int(elements.ty.dtype.bits)}"))
