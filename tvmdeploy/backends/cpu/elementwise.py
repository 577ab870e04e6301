"""Element-wise functions, copies and look-ups: an epilogue with nothing before it."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tvmdeploy.backends.cpu import interleave
from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, as_index, element_type, narrow, quotient
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.backends.tir.transpose import transpose
from tvmdeploy.sizes import Size, ceil_div, is_open, minimum, product, typical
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
            and typical(strides[-1]) > 0
            and strides[-1] != 1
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


def _cycles(code: CpuBuilder, store: Store, shape: list[Size]) -> float:
    return typical(product(shape)) / code.machine.lanes("float32") * (store.cycles + 3)


def stored_vectors(
    code: CpuBuilder, store: Store, count: Size | Expr
) -> Iterator[tuple[Expr, int]]:
    """Like `code.vectors`, with as many lanes as suit the epilogue."""
    lanes, wide = code.machine.lanes("float32"), code.machine.byte_lanes
    # ARM's narrow vectors leave a short loop mostly waiting, or busy with its counters.
    if not (store.fills_byte_vectors or (code.machine.arch == "aarch64" and store.is_light)):
        yield from code.vectors(count, lanes)
    elif isinstance(count, int):
        yield from code.chunks(count, wide)
    else:  # a partial vector is loaded lane by lane, so it should be short
        whole = code.let(quotient(code.count(count), wide))
        with code.loop(whole) as vector:
            yield vector * wide, wide
        for at, width in code.vectors(code.let(as_index(count) - whole * wide), lanes):
            yield whole * wide + at, width


def _emit_in_order(code: CpuBuilder, store: Store, shape: list[Size]) -> None:
    *outer, rows, columns = [1, *shape]
    unit_columns = min(columns, _UNIT_ELEMENTS) if isinstance(columns, int) else _UNIT_ELEMENTS
    unit_rows = ceil_div(_UNIT_ELEMENTS, columns) if rows != 1 else 1
    if not is_open((rows, columns)):
        unit_rows = minimum(rows, unit_rows)
    grid = (*outer, ceil_div(rows, unit_rows), ceil_div(columns, unit_columns))
    with code.parallel(grid, _cycles(code, store, shape), product(shape)) as unit:
        *index, down, across = unit
        first_row = code.let(down * unit_rows)
        stop_row = first_row + unit_rows
        if rows % unit_rows:
            stop_row = tirx.min(as_index(stop_row), as_index(rows))
        for length in code.piece_length(across, columns, unit_columns):
            with code.loop(stop_row, first_row) as row:
                for column, lanes in stored_vectors(code, store, length):
                    store(None, (*index, row, across * unit_columns + column)[1:], lanes)


def _emit_transposing(
    code: CpuBuilder, store: Store, shape: list[Size], row_axis: int, transposed: list[int]
) -> None:
    """Units of one cache line each way, since lines a power of two apart evict each other."""
    lanes = code.machine.lanes("float32")
    others = [axis for axis in range(len(shape) - 1) if axis != row_axis]
    rows, columns = shape[row_axis], shape[-1]
    down, across = ceil_div(rows, _LINE_ELEMENTS), ceil_div(columns, _LINE_ELEMENTS)
    # The shorter side runs fastest, so that few streams of memory are open at once.
    is_wide = typical(rows) < typical(columns)
    grid = [*(shape[a] for a in others), *([across, down] if is_wide else [down, across])]
    with code.parallel(grid, 2 * _cycles(code, store, shape), product(shape)) as unit:
        down, across = unit[-2:][:: -1 if is_wide else 1]

        def index(row: Expr, column: Expr) -> list[Expr]:
            place = [*unit[:-2], across * _LINE_ELEMENTS + column]
            place.insert(row_axis, down * _LINE_ELEMENTS + row)
            return place

        size = product(shape)
        is_large = (size if isinstance(size, int) else as_index(size)) > code.machine.l2_bytes // 4
        if is_large is not False:
            # Hardware does not follow this many streams.
            with code.when(is_large), code.loop(_LINE_ELEMENTS) as line:
                row, column = (0, _LINE_ELEMENTS) if is_wide else (_LINE_ELEMENTS, 0)
                store.prefetch_line(-1, index(row + line, column))
                for operand in transposed:
                    store.prefetch_line(operand, index(row, column + line))
        for height in code.piece_length(down, rows, _LINE_ELEMENTS):
            for length in code.piece_length(across, columns, _LINE_ELEMENTS):
                for row, count in code.vectors(height, lanes):
                    active_rows = code.active
                    for column, width in code.vectors(length, lanes):
                        starts = [index(row, column + code.lane(c)) for c in range(width)]
                        tiles = {}
                        for operand in transposed:
                            with code.partial(active_rows):
                                lines = [store.load(operand, start, count) for start in starts]
                            tiles[operand] = code.stack_array(element_type(lines[0]), count, lanes)
                            for position, vector in enumerate(transpose(code, lines, lanes)):
                                code.store(tiles[operand], position, vector)
                        with code.loop(count if active_rows is None else active_rows) as step:
                            given = {o: narrow(code.load(t, step), width) for o, t in tiles.items()}
                            store(None, index(row + step, column), width, given)
