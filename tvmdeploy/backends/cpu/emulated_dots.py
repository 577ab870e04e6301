"""Stands in for other CPUs' dot products, in kernels that are rebuilt to be checked here.

They are calls, because LLVM takes twice as long over a kernel that spells each one out.
"""

import itertools
from pathlib import Path

import tvm
from tvm import tirx

from tvmdeploy.backends.tir.expressions import Expr, element_type, lanes_of, vector_type

_FACTORS = (("int8", "int8"), ("uint8", "int8"), ("int16", "int16"))
_LANES = (4, 8, 16)
# Each of the four results takes the first words of a row and a column, and then the second.
_MATRICES = """
define hidden <4 x i32> @dot_matrices(<4 x i32> %a, <4 x i32> %b) {
%a0 = shufflevector <4 x i32> %a, <4 x i32> poison, <4 x i32> <i32 0, i32 0, i32 2, i32 2>
%a1 = shufflevector <4 x i32> %a, <4 x i32> poison, <4 x i32> <i32 1, i32 1, i32 3, i32 3>
%b0 = shufflevector <4 x i32> %b, <4 x i32> poison, <4 x i32> <i32 0, i32 2, i32 0, i32 2>
%b1 = shufflevector <4 x i32> %b, <4 x i32> poison, <4 x i32> <i32 1, i32 3, i32 1, i32 3>
%a0.bytes = bitcast <4 x i32> %a0 to <16 x i8>
%a1.bytes = bitcast <4 x i32> %a1 to <16 x i8>
%b0.bytes = bitcast <4 x i32> %b0 to <16 x i8>
%b1.bytes = bitcast <4 x i32> %b1 to <16 x i8>
%first = call <4 x i32> @dot_int8_int8_4(<16 x i8> %a0.bytes, <16 x i8> %b0.bytes)
%second = call <4 x i32> @dot_int8_int8_4(<16 x i8> %a1.bytes, <16 x i8> %b1.bytes)
%sum = add <4 x i32> %first, %second
ret <4 x i32> %sum
}
"""


def emulated_dot(left: Expr, right: Expr, lanes: int) -> Expr:
    """Each of the int32 lanes sums the products of the elements that lie in it."""
    types = element_type(left), element_type(right)
    assert types in _FACTORS and lanes in _LANES
    assert all(lanes_of(each) * int(each.ty.dtype.bits) == 32 * lanes for each in (left, right))
    return tirx.call_pure_extern(vector_type("int32", lanes), _symbol(types, lanes), left, right)


def emulated_matrices(rows: Expr, columns: Expr) -> Expr:
    """Two rows by two columns, each of eight signed bytes in two int32 lanes."""
    return tirx.call_pure_extern("int32x4", "dot_matrices", rows, columns)


def compile_dots(target_text: str, folder: Path) -> bytes:
    """An object file with what these call. In LLVM's IR, as TIR returns no vectors."""
    source, compiled = folder / "dots.ll", folder / "dots.o"
    target = target_text.replace('"', r"\22")
    lines = [_function(*kind) for kind in itertools.product(_FACTORS, _LANES)]
    lines.append(_MATRICES)
    lines += ["!llvm.module.flags = !{!0}", f'!0 = !{{i32 2, !"tvm_target", !"{target}"}}']
    source.write_text("\n".join(lines))
    tvm.runtime.load_module(str(source)).write_to_file(str(compiled), "o")
    return compiled.read_bytes()


def _symbol(types: tuple[str, str], lanes: int) -> str:
    return f"dot_{types[0]}_{types[1]}_{lanes}"


def _function(types: tuple[str, str], lanes: int) -> str:
    """Bytes count as two sets of words, since x86 sums pairs of those in one instruction."""
    words, wide, sums = f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>", f"<{lanes} x i32>"
    has_bytes = types[1] == "int8"
    given = f"<{4 * lanes} x i8>" if has_bytes else words
    lines = [f"define hidden {sums} @{_symbol(types, lanes)}({given} %a, {given} %b) {{"]
    total = "zeroinitializer"
    for part, (up, down) in enumerate([(8, 8), (0, 8)] if has_bytes else [(0, 0)]):
        for side, dtype in zip("ab", types, strict=True):
            name, shift = f"%{side}{part}", "lshr" if dtype == "uint8" else "ashr"
            lines += [
                f"{name}.words = bitcast {given} %{side} to {words}",
                f"{name}.high = shl {words} {name}.words, splat (i16 {up})",
                f"{name}.low = {shift} {words} {name}.high, splat (i16 {down})",
                f"{name} = sext {words} {name}.low to {wide}",
            ]
        name = f"%products{part}"
        lines.append(f"{name} = mul {wide} %a{part}, %b{part}")
        for at in range(2):
            picks = ", ".join(f"i32 {lane}" for lane in range(at, 2 * lanes, 2))
            both = f"{wide} {name}, {wide} poison"
            lines.append(f"{name}.{at} = shufflevector {both}, {sums} <{picks}>")
        lines.append(f"{name}.pairs = add {sums} {name}.0, {name}.1")
        lines.append(f"%total{part} = add {sums} {total}, {name}.pairs")
        total = f"%total{part}"
    return "\n".join([*lines, f"ret {sums} {total}", "}"])
