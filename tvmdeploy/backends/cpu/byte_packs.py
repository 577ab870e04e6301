"""Narrows int32 to bytes with x86's saturating packs, which LLVM does not find by itself."""

from tvm import tirx

from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.byte_groups import cut
from tvmdeploy.backends.tir.expressions import Expr, lanes_of, shuffle
from tvmdeploy.backends.tir.transpose import widen

_PACKS = {4: "sse2.pack{}.128", 8: "avx2.pack{}", 16: "avx512.pack{}.512"}


def packed(code: KernelBuilder, x: Expr, dtype: str) -> Expr:
    count = lanes_of(x)
    lanes = min(code.machine.byte_lanes // 4, max(4, 1 << (count - 1).bit_length()))

    def pack(kind: str, result: str, halves: list[Expr]) -> Expr:
        name = f"llvm.x86.{_PACKS[lanes].format(kind)}"
        return tirx.call_llvm_pure_intrin(result, name, halves[0], halves[-1])

    starts, results = range(0, count, lanes), []
    vectors = [code.let(widen(cut([x], at, min(lanes, count - at)), lanes)) for at in starts]
    for first in range(0, len(vectors), 4):
        own = vectors[first : first + 4]
        pairs = (own[at : at + 2] for at in range(0, len(own), 2))
        words = [code.let(pack("ssdw", f"int16x{2 * lanes}", pair)) for pair in pairs]
        narrowed = pack("uswb" if dtype == "uint8" else "sswb", f"{dtype}x{4 * lanes}", words)
        # Each pack works within 128 bits, which leaves groups of four bytes interleaved.
        groups = code.let(tirx.reinterpret(f"int32x{lanes}", narrowed))
        order = [4 * block + vector for vector in range(4) for block in range(lanes // 4)]
        results.append(code.let(tirx.reinterpret(f"{dtype}x{4 * lanes}", shuffle([groups], order))))
    return cut(results, 0, count)
