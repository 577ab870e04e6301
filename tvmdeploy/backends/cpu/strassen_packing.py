"""The sums of weights that Strassen's algorithm reads, made when compiling or at load."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.deriving import Derivation, Deriving, argument
from tvmdeploy.backends.packing import Layout, Packing
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import Expr, constant_like, piece_size, quotient, spread
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import ceil_div
from tvmdeploy.workloads.strassen_weights import Balanced

STORED_SUMS = 4


@dataclass(frozen=True)
class StrassenSums(Packing):
    """[panel, stored sum, depth, column], then the scales of the rows and of the columns."""

    pairs: Layout  # each of its panels is a pair of the kernel's

    @property
    def layout(self) -> Layout:
        return self.pairs

    @property
    def size(self) -> int:
        return self.pairs.size + sum(self.pairs.shape[1:])

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        (_, depth, columns), width = self.pairs.shape, self.pairs.width
        balanced, half = Balanced.of(matrices[0]), depth // 2
        packed = np.empty(self.size, np.float32)
        for start in range(0, columns, width):
            pair = balanced.weight[:, start : start + width].reshape(2, half, 2, -1)
            (b11, b12), (b21, b22) = pair.transpose(0, 2, 1, 3)
            sums = packed[start * depth :][: pair.size].reshape(STORED_SUMS, half, -1)
            np.add(b11, b22, out=sums[0])
            np.negative(b11, out=sums[1])
            np.subtract(b12, b22, out=sums[2])
            np.subtract(b21, b11, out=sums[3])
        packed[matrices.size :] = *balanced.row_scales, *balanced.column_scales
        return packed


@dataclass(frozen=True)
class SumForStrassen(Deriving):
    """What `StrassenSums` does to pairs of panels, given the scales."""

    name = "strassen_sums"
    lanes: int

    @staticmethod
    def of(pairs: Layout, matrices: np.ndarray) -> Derivation:
        (_, depth, columns), balanced = pairs.shape, Balanced.of(matrices[0])
        scales = np.concatenate([balanced.row_scales, balanced.column_scales])
        values = {"half": depth // 2, "columns": columns, "width": pairs.width}
        values["pairs"] = ceil_div(columns, pairs.width)
        return Derivation(SumForStrassen(pairs.lanes), values, (scales,))

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("float32",) * 3

    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        half, columns, width = map(argument, ("half", "columns", "width"))
        (source, scales), lanes = buffers, self.lanes

        def reciprocal(at: Expr, count: int) -> Expr:
            scale = code.let(code.load(scales, at, count))
            zero, one = (constant_like(scale, n) for n in (0, 1))
            return spread(code.let(tirx.Select(scale > zero, one / scale, zero)), lanes)

        with self.each_unit(code, (argument("pairs"), half)) as (pair, row):
            own = code.let(quotient(piece_size(pair, columns, width), 2))
            before = code.let(pair * width * (2 * half))
            rows = [reciprocal(row + part, 1) for part in (0, half)]
            with code.loop(quotient(own, lanes)) as vector:
                at = code.let(vector * lanes)
                sides = [reciprocal(2 * half + pair * width + at + n * own, lanes) for n in (0, 1)]
                start = argument("source") + before + at
                b11, b12, b21, b22 = (
                    code.let(code.load(source, offset, lanes) * rows[i] * sides[j])
                    for i in (0, 1)
                    for j in (0, 1)
                    for offset in [start + (2 * (i * half + row) + j) * own]
                )
                sums = (b11 + b22, b11 * constant_like(b11, -1), b12 - b22, b21 - b11)
                for n, value in enumerate(sums):
                    store(value, (argument("target") + before + (n * half + row) * own + at,))
        with code.loop(2 * half + columns) as at:
            store(code.load(scales, at), (argument("target") + 2 * half * columns + at,))
