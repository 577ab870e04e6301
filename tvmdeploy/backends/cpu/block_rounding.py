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
)
from tvmdeploy.backends.tir.functions import extreme
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.graph.block_weights import middle_level
from tvmdeploy.sizes import typical
from tvmdeploy.workloads.block_products import LARGEST_BYTE, SMALLEST_PEAK, RoundBlocks

# Adding this rounds to a whole number, ties to even, and leaves it in the lowest bits.
_ROUNDER = 1.5 * 2**23
_CYCLES_PER_VECTOR = 6
_GROUP = 64  # blocks


class CpuRoundBlocks(RoundBlocks, CpuTemplate):
    def estimate(self, config: None, machine: Machine) -> float:
        vectors = typical(self.rows) * self.blocks.depth / machine.lanes("float32")
        return _CYCLES_PER_VECTOR * vectors

    def emit(self, code: CpuBuilder, config: None, buffers: list[Buffer], store: Store) -> None:
        count = self.blocks.count
        with code.parallel((self.rows,), self.estimate(config, code.machine)) as (row,):
            for start, length in code.chunks(count, _GROUP):
                self._round(code, buffers[0], store, code.let(row * count + start), length)

    def _round(
        self, code: CpuBuilder, source: Buffer, store: Store, first: Expr, count: int
    ) -> None:
        """In three loops, since one would wait for each block's long chain of operations."""
        length, runs = self.blocks.run, self.blocks.length // self.blocks.run
        peaks, scales, factors = (code.stack_array("float32", count) for _ in range(3))

        def load(block: Expr, run: Expr) -> Expr:
            return code.load(source, ((first + block) * runs + run) * length, length)

        with code.loop(count) as block:
            # The bits of magnitudes are ordered like the numbers, with NaN above them all.
            bits = code.variable(constant(0, "int32", length))
            with code.loop(runs) as run:
                bits.set(
                    tirx.Max(bits.get(), reinterpret(intrinsic("fabs", load(block, run)), "int32"))
                )
            code.store(peaks, block, reinterpret(_reduced("umax", bits.get()), "float32"))
        for start, lanes in code.chunks(count, code.machine.lanes("float32")):
            peak = code.load(peaks, start, lanes)
            peak = code.let(extreme(code, "max", peak, constant_like(peak, SMALLEST_PEAK)))
            code.store(scales, start, tirx.Div(peak, constant_like(peak, LARGEST_BYTE)))
            code.store(factors, start, tirx.Div(constant_like(peak, LARGEST_BYTE), peak))
        with code.loop(count) as block, code.loop(runs) as run:
            scaled = intrinsic(
                "arithmetic.fence", load(block, run) * code.load(factors, block, length, 0)
            )
            self._write(code, store, (first + block) * runs + run, scaled, code.load(scales, block))

    def _write(self, code: CpuBuilder, store: Store, run: Expr, scaled: Expr, scale: Expr) -> None:
        blocks = self.blocks
        shifted = reinterpret(scaled + constant_like(scaled, _ROUNDER), "int32")
        octets = code.let(cast(shifted, "int8"))
        order = sorted(range(blocks.run), key=lambda k: (k // 8, k % (8 // blocks.bits)))
        store(as_type(shuffle([octets], order), "int32"), (run, 0))
        # x86 adds up unsigned bytes in one instruction.
        raised = tirx.BitwiseXor(reinterpret(octets, "uint8"), constant(128, "uint8", blocks.run))
        total = code.let(_reduced("add", cast(raised, "int32")) - 128 * blocks.run)
        store(reinterpret(scale, "int32"), (run, blocks.scale_word))
        store(total * -middle_level(blocks.bits), (run, blocks.correction_word))
        store(reinterpret(cast(total, "float32") * scale, "int32"), (run, blocks.sum_word))


def _reduced(function: str, vector: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{function}", vector)
