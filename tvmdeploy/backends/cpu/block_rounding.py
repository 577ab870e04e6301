"""Rounds activations to 8 bits, with a scale for each block, as ONNX Runtime does."""

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.integer_dots import as_type
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant,
    constant_like,
    intrinsic,
    reinterpret,
    shuffle,
    spread,
)
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.block_weights import middle_level
from tvmdeploy.sizes import typical
from tvmdeploy.workloads.block_products import LARGEST_BYTE, SMALLEST_PEAK, RoundBlocks

# Adding this rounds to a whole number, ties to even, and leaves it in the lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_CYCLES_PER_VECTOR = 4


class CpuRoundBlocks(RoundBlocks, CpuTemplate):
    def estimate(self, config: None, machine: Machine) -> float:
        vectors = typical(self.rows) * self.blocks.depth / machine.lanes("float32")
        return _CYCLES_PER_VECTOR * vectors

    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        blocks, cycles = self.blocks, self.estimate(config, code.machine)
        runs = blocks.length // blocks.run
        with code.parallel((self.rows * blocks.count,), cycles) as (block,):

            def load(run: Expr) -> Expr:
                return code.load(buffers[0], (block * runs + run) * blocks.run, blocks.run)

            # The bits of magnitudes are ordered like the numbers, with NaN above them all.
            peaks = code.variable(
                reinterpret(constant(SMALLEST_PEAK, "float32", blocks.run), "int32")
            )
            with code.loop(runs) as run:
                peaks.set(tirx.Max(peaks.get(), reinterpret(intrinsic("fabs", load(run)), "int32")))
            peak = code.let(reinterpret(_reduced("smax", peaks.get()), "float32"))
            largest = constant(LARGEST_BYTE, "float32")
            scale, factor = code.let(tirx.Div(peak, largest)), code.let(tirx.Div(largest, peak))
            with code.loop(runs) as run:
                scaled = intrinsic("arithmetic.fence", load(run) * spread(factor, blocks.run))
                self._write(code, store, block * runs + run, scaled, scale)

    def _write(self, code: CpuBuilder, store: Store, run: Expr, scaled: Expr, scale: Expr) -> None:
        blocks = self.blocks
        shifted = reinterpret(scaled + constant_like(scaled, _ROUNDER), "int32")
        # The mask keeps the sum of a block with a NaN from overflowing. Its scale is NaN anyway.
        fraction = tirx.BitwiseAnd(shifted, constant_like(shifted, 2**23 - 1))
        whole = code.let(fraction - constant_like(fraction, _ROUNDER_BITS % 2**23))
        order = sorted(range(blocks.run), key=lambda k: (k // 8, k % (8 // blocks.bits)))
        store(as_type(shuffle([code.let(cast(whole, "int8"))], order), "int32"), (run, 0))
        total = code.let(_reduced("add", whole))
        store(reinterpret(scale, "int32"), (run, blocks.scale_word))
        store(total * -middle_level(blocks.bits), (run, blocks.correction_word))
        store(reinterpret(cast(total, "float32") * scale, "int32"), (run, blocks.sum_word))


def _reduced(function: str, vector: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{function}", vector)
