"""Element-wise functions, copies and look-ups: an epilogue with nothing before it."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvmdeploy.kernels.access import common_shape
from tvmdeploy.kernels.builder import Buffer, KernelBuilder
from tvmdeploy.kernels.epilogue import Epilogue, Store
from tvmdeploy.kernels.expressions import as_index, ceil_div
from tvmdeploy.kernels.template import Template

# Elements per unit of parallel work: enough to hide the arithmetic that finds the unit.
_UNIT_ELEMENTS = 1024
# Elements in a cache line, for the commonest type.
_LINE_ELEMENTS = 16


@dataclass(frozen=True)
class Elementwise(Template):
    name = "elementwise"

    def domain(self, epilogue: Epilogue) -> tuple[int, ...] | None:
        return common_shape(epilogue.accesses)

    def accepts(self, epilogue: Epilogue) -> bool:
        return self.domain(epilogue) is not None

    def emit(self, code: KernelBuilder, config: Any, buffers: list[Buffer], store: Store) -> None:
        shape = [axis.size for axis in store.axes[-1]]
        lanes = code.machine.lanes("float32")
        strides = [[abs(axis.inner_stride) for axis in axes] for axes in store.axes]
        last = len(shape) - 1

        # Rows run along the axis that is contiguous for a transposed operand, if there is one,
        # so that each of its cache lines is used up before it is dropped.
        across = [own.index(1) for own in strides if own[last] > 1 and 1 in own]
        row_axis = across[0] if across else max(last - 1, 0)
        rows = shape[row_axis] if last else 1
        widest = _UNIT_ELEMENTS // _LINE_ELEMENTS if across else _UNIT_ELEMENTS
        unit_columns = min(shape[last], widest)
        unit_rows = min(rows, ceil_div(_UNIT_ELEMENTS, unit_columns))
        grid = list(shape)
        grid[row_axis] = ceil_div(rows, unit_rows)
        grid[last] = ceil_div(shape[last], unit_columns)
        whole, rest = divmod(shape[last], unit_columns)

        cycles = math.prod(shape) / lanes * (store.cycles + (lanes if across else 2))
        with code.parallel(grid, cycles) as unit:
            first_row = code.let(unit[row_axis] * unit_rows if last else 0)
            stop_row = first_row + unit_rows
            if rows % unit_rows:
                stop_row = tirx.min(as_index(stop_row), rows)
            for columns in code.cases(unit[last], [(whole, unit_columns), (min(rest, 1), rest)]):
                with code.loop(stop_row, first_row) as row:
                    for column, width in code.chunks(columns, lanes):
                        index = list(unit)
                        index[row_axis] = row
                        index[last] = unit[last] * unit_columns + column
                        store(None, index, width)
