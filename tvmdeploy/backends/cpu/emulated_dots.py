"""Stands in for other CPUs' dot products, in kernels that are rebuilt to be checked here.

They are calls, because LLVM takes twice as long over a kernel that spells each one out.
"""

import itertools
from pathlib import Path

import tvm
from tvm import tirx

from tvmdeploy.backends.tir.expressions import Expr, element_type, vector_type

_FACTORS = (("int8", "int8"), ("uint8", "int8"), ("int16", "int16"))
_LANES = (4, 8, 16)


def emulated_dot(left: Expr, right: Expr, lanes: int) -> Expr:
    """Each of the int32 lanes sums the products of the elements that lie in it."""
    types = element_type(left), element_type(right)
    assert types in _FACTORS and lanes in _LANES
    return tirx.call_pure_extern(vector_type("int32", lanes), _symbol(types, lanes), left, right)


def compile_dots(target_text: str, folder: Path) -> bytes:
    """An object file with what `emulated_dot` calls. In LLVM's IR, as TIR returns no vectors."""
    source, compiled = folder / "dots.ll", folder / "dots.o"
    target = target_text.replace('"', r"\22")
    lines = [_function(*kind) for kind in itertools.product(_FACTORS, _LANES)]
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
