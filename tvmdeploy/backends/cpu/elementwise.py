"""Element-wise functions, copies and look-ups: an epilogue with nothing before it."""

import math
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu import interleave
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, element_type, narrow
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import transpose
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.elementwise import Elementwise

# Elements per unit of parallel work: enough to hide the arithmetic that finds the unit.
_UNIT_ELEMENTS = 1024
# Elements in a cache line, for the commonest type.
_LINE_ELEMENTS = 16


class CpuElementwise(Elementwise, CpuTemplate):
    def emit(self, code: CpuBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        shape = [axis.size for axis in store.axes[-1]]
        # Operands that are contiguous along another axis than the output, and that axis.
        across = {
            operand: strides.index(1)
            for operand in store.loaded_operands
            if 1 in (strides := [axis.inner_stride for axis in store.axes[operand]])
            and strides[-1] > 1
        }
        lanes, cycles = code.machine.lanes("float32"), _cycles(code, store, shape)
        if (axis := interleave.axis_of_short_rows(store, shape, lanes)) is not None:
            interleave.emit_short_rows(code, store, shape, axis, cycles)
        elif interleave.has_short_strides(store, shape, lanes):
            interleave.emit_short_strides(code, store, shape, 2 * cycles)
        elif across:
            row_axis = next(iter(across.values()))
            transposed = [operand for operand, axis in across.items() if axis == row_axis]
            _emit_transposing(code, store, shape, row_axis, transposed)
        else:
            _emit_in_order(code, store, shape)


def _cycles(code: CpuBuilder, store: Store, shape: list[int]) -> float:
    return math.prod(shape) / code.machine.lanes("float32") * (store.cycles + 3)


def _emit_in_order(code: CpuBuilder, store: Store, shape: list[int]) -> None:
    *outer, rows, columns = [1, *shape]
    unit_columns = min(columns, _UNIT_ELEMENTS)
    unit_rows = min(rows, ceil_div(_UNIT_ELEMENTS, unit_columns))
    grid = (*outer, ceil_div(rows, unit_rows), ceil_div(columns, unit_columns))
    with code.parallel(grid, _cycles(code, store, shape)) as (*index, down, across):
        first_row = code.let(down * unit_rows)
        stop_row = first_row + unit_rows
        if rows % unit_rows:
            stop_row = tirx.min(as_index(stop_row), rows)
        for length in code.piece_length(across, columns, unit_columns):
            with code.loop(stop_row, first_row) as row:
                for column, lanes in code.chunks(length, code.machine.lanes("float32")):
                    store(None, (*index, row, across * unit_columns + column)[1:], lanes)


def _emit_transposing(
    code: CpuBuilder, store: Store, shape: list[int], row_axis: int, transposed: list[int]
) -> None:
    """Units of one cache line each way, since lines a power of two apart evict each other."""
    lanes = code.machine.lanes("float32")
    others = [axis for axis in range(len(shape) - 1) if axis != row_axis]
    rows, columns = shape[row_axis], shape[-1]
    down, across = ceil_div(rows, _LINE_ELEMENTS), ceil_div(columns, _LINE_ELEMENTS)
    # The shorter side runs fastest, so that few streams of memory are open at once.
    sides = [across, down] if rows < columns else [down, across]
    with code.parallel(
        [*(shape[a] for a in others), *sides], 2 * _cycles(code, store, shape)
    ) as unit:
        down, across = unit[-2:][:: -1 if rows < columns else 1]

        def index(row: Expr, column: Expr) -> list[Expr]:
            place = [*unit[:-2], across * _LINE_ELEMENTS + column]
            place.insert(row_axis, down * _LINE_ELEMENTS + row)
            return place

        if math.prod(shape) * 4 > code.machine.l2_bytes:
            # Hardware does not follow this many streams.
            with code.loop(_LINE_ELEMENTS) as line:
                row, column = (0, _LINE_ELEMENTS) if rows < columns else (_LINE_ELEMENTS, 0)
                store.prefetch_line(-1, index(row + line, column))
                for operand in transposed:
                    store.prefetch_line(operand, index(row, column + line))
        for height in code.piece_length(down, rows, _LINE_ELEMENTS):
            for length in code.piece_length(across, columns, _LINE_ELEMENTS):
                for row, count in code.chunks(height, lanes):
                    for column, width in code.chunks(length, lanes):
                        tiles = {}
                        for operand in transposed:
                            lines = [
                                store.load(operand, index(row, column + c), count)
                                for c in range(width)
                            ]
                            tiles[operand] = code.stack_array(element_type(lines[0]), count, lanes)
                            for position, vector in enumerate(transpose(code, lines, lanes)):
                                code.store(tiles[operand], position, vector)
                        with code.loop(count) as step:
                            given = {o: narrow(code.load(t, step), width) for o, t in tiles.items()}
                            store(None, index(row + step, column), width, given)
