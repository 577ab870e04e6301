"""Softmax and layer norm over contiguous rows, each of which stays in cache between passes."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.elementwise import stored_vectors
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.tir import functions, vector_math
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, offset_at, spread
from tvmdeploy.backends.tir.reductions import reduce_run
from tvmdeploy.backends.tir.rows import Vectors, deviations_from, row_mean, row_reader, row_scale
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size, ceil_div, is_open, maximum, minimum, round_up, typical, upper
from tvmdeploy.workloads.reductions import LayerNorm, RowWise, Softmax

_BLOCK_ELEMENTS = 2048
_MAX_TOGETHER = 16
# A softmax row that is longer has enough exponentials to hide the latency of its reductions.
_MAX_WAITING_SOFTMAX = 64
_MIN_BLOCKS = 32  # for the threads to share


class _CpuRowWise(RowWise, CpuTemplate):
    @property
    def most_together(self) -> Size:
        return minimum(_BLOCK_ELEMENTS // self.length, _MAX_TOGETHER)

    @cached_property
    def together(self) -> Size:
        """Each pass takes several short rows, since one alone mostly waits for its reduction."""
        return maximum(minimum(self.most_together, self.rows.size // _MIN_BLOCKS), 1)

    def prefetch_next(self, code: CpuBuilder, source: Buffer, row: Expr) -> None:
        """Prefetch the next block's row, since a first pass has no work to hide its loads."""
        if self.together == 1:
            return
        with code.when(as_index(self.together) > 1 if is_open(self.together) else True):
            ahead = tirx.min(row + self.together, as_index(self.rows.size - 1))
            start = code.let(offset_at(self.rows, ahead))
            for at, _ in code.pieces(self.length, CACHE_LINE_BYTES // 4):
                code.prefetch(source, start + at)

    def stored(self, code: CpuBuilder, store: Store) -> Iterator[tuple[Expr, int]]:
        if store.is_light:
            return stored_vectors(code, store, self.length)
        return code.vectors(self.length, code.machine.lanes("float32"))

    def blocks(self, code: CpuBuilder, cycles_per_vector: int) -> Iterator[tuple[Expr, Expr]]:
        """Yield the first row and the height of each block, on all threads."""
        lanes, blocks = code.machine.lanes("float32"), ceil_div(self.rows.size, self.together)
        work = self.rows.size * (60 * lanes + cycles_per_vector * self.length)
        with code.parallel((blocks,), typical(work) / lanes, work) as (block,):
            for height in code.piece_length(block, self.rows.size, self.together):
                yield code.let(block * self.together), height


class CpuSoftmax(Softmax, _CpuRowWise):
    @property
    def most_together(self) -> Size:
        return minimum(_MAX_WAITING_SOFTMAX // self.length, 1) * _MAX_TOGETHER

    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        # Rows of an open length are held in whole vectors, which need no masks.
        pitch = round_up(self.length, code.machine.lanes("float32") if is_open(self.length) else 1)
        for first, height in self.blocks(code, 12):
            held = self._held(code, height, pitch)
            peaks, factors = (_for_each_row(code, height) for _ in range(2))
            with code.loop(height) as row:
                read = row_reader(self, code, buffers[0], first + row)
                code.store(peaks, row, reduce_run(code, "max", "float32", self.length, read))
            with code.loop(height) as row:
                read = row_reader(self, code, buffers[0], first + row)
                self.prefetch_next(code, buffers[0], first + row)
                peak = code.let(code.load(peaks, row))
                code.store(factors, row, self._factor(code, read, peak, held, row * pitch))
            with code.loop(height) as row:
                factor, start = code.let(code.load(factors, row)), row * pitch
                for at, lanes in self.stored(code, store):
                    with code.partial(None):
                        value, by = code.load(held, start + at, lanes), spread(factor, lanes)
                    store(value - by if self.log else value * by, (first + row, at))

    def _held(self, code: CpuBuilder, height: Expr, pitch: Size) -> Buffer:
        """Short rows go on the stack, which costs nothing to allocate."""
        if isinstance(height, int):
            count = height * pitch
        else:
            count = maximum(_MAX_WAITING_SOFTMAX * _MAX_TOGETHER, pitch)
        if upper(count) <= _BLOCK_ELEMENTS:
            return code.stack_array("float32", int(upper(count)))
        return code.workspace("float32", count)

    def _factor(
        self, code: CpuBuilder, read: Vectors, peak: Expr, held: Buffer, start: Expr
    ) -> Expr:
        """Fill `held` with unnormalised results, and give the number that normalises them."""

        def exponential(at: Expr, lanes: int) -> Expr:
            shifted = code.let(read(at, lanes) - spread(peak, lanes))
            value = vector_math.exp_nonpositive(code, shifted)
            with code.partial(None):
                code.store(held, start + at, shifted if self.log else value)
            return value

        total = reduce_run(code, "sum", "float32", self.length, exponential)
        return functions.apply(code, "log", [total], "float32") if self.log else 1 / total


class CpuLayerNorm(LayerNorm, _CpuRowWise):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        for first, height in self.blocks(code, 4):
            self._emit_block(code, buffers[0], store, first, height)

    def _emit_block(
        self, code: CpuBuilder, source: Buffer, store: Store, first: Expr, height: Expr
    ) -> None:
        reduce = partial(reduce_run, code)
        means, scales = (_for_each_row(code, height) for _ in range(2))

        def deviations(row: Expr) -> Vectors:
            read = row_reader(self, code, source, first + row)
            return (
                deviations_from(code, read, code.let(code.load(means, row)))
                if self.centred
                else read
            )

        if self.centred:
            with code.loop(height) as row:
                code.store(
                    means, row, row_mean(self, row_reader(self, code, source, first + row), reduce)
                )
        with code.loop(height) as row:
            self.prefetch_next(code, source, first + row)
            code.store(scales, row, row_scale(self, code, deviations(row), reduce))
        with code.loop(height) as row:
            read, scale = deviations(row), code.let(code.load(scales, row))
            for at, lanes in self.stored(code, store):
                store(read(at, lanes) * spread(scale, lanes), (first + row, at))


def _for_each_row(code: CpuBuilder, height: Expr) -> Buffer:
    return code.stack_array("float32", height if isinstance(height, int) else _MAX_TOGETHER)
