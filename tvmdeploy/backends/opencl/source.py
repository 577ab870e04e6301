"""Prints the statements of flat TIR as an OpenCL C 1.2 kernel.

TVM's own printer rounds float constants to seven digits, and has no odd vector widths and no
buffer offsets.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tvm import tirx

from tvmdeploy.backends.opencl.builder import OpenClBuilder, Stage
from tvmdeploy.backends.opencl.source_expressions import (
    ExpressionPrinter,
    NotForOpenCl,
    c_type,
    lane_selector,
)
from tvmdeploy.backends.opencl.source_half import width_suffix
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.expressions import cast, element_type, lanes_of

# A driver for a CPU vectorizes loops over private arrays. If the array is shorter than such an
# access, LLVM before version 20 can take a later load from it as undefined, although the vector
# loop never runs (llvm-project issue 111585). The widest access is eight interleaved registers.
_WIDEST_CPU_ACCESS_BITS = 8 * 512


def kernel_source(name: str, code: OpenClBuilder, stage: Stage) -> str:
    printer = _KernelPrinter(code.computes_in_half, code.gpu.is_cpu)
    return printer.kernel(name, code.parameters, code.sizes.values(), stage.body)


class _KernelPrinter(ExpressionPrinter):
    def __init__(self, computes_in_half: bool, is_for_cpu: bool) -> None:
        super().__init__(computes_in_half)
        self._is_for_cpu = is_for_cpu
        self._lines: list[str] = []
        self._shared: list[str] = []  # local memory, which OpenCL wants declared first
        self._depth = 1

    def kernel(
        self, name: str, parameters: Sequence[Buffer], sizes: Iterable[Any], body: Any
    ) -> str:
        declarations = []
        for buffer in parameters:
            own, dtype = self.declare(buffer, "t"), _stored_type(buffer)
            if dtype == "float16":
                self.half_tensors.add(own)
            declarations.append(f"__global {c_type(dtype)}* restrict {own}, int {own}_at")
            self._line(f"{own} += {own}_at;")
        declarations += [f"int {self.declare(size, 'n')}" for size in sizes]
        self._statement(body)
        head = f"__kernel void {name}({', '.join(declarations)}) {{"
        return "\n".join([head, *self._shared, *self._lines, "}\n"])

    def _line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)

    def _block(self, head: str, body: Any) -> None:
        self._line(head + " {")
        self._depth += 1
        self._statement(body)
        self._depth -= 1
        self._line("}")

    def _statement(self, node: Any) -> None:
        match type(node).__name__:
            case "SeqStmt":
                for each in node.seq:
                    self._statement(each)
            case "Bind":
                self._bind(node.value, node.var)
            case "For":
                start, stop = self.text(node.min), self.text(node.min + node.extent)
                kind, counter = (
                    c_type(element_type(node.loop_var)),
                    self.declare(node.loop_var, "i"),
                )
                self._block(
                    f"for ({kind} {counter} = {start}; {counter} < {stop}; ++{counter})", node.body
                )
            case "IfThenElse":
                test = self.text(node.condition)
                # Doubled parentheses around an equality draw a warning.
                self._block(
                    f"if {test}" if isinstance(node.condition, tirx.EQ) else f"if ({test})",
                    node.then_case,
                )
                if node.else_case is not None:
                    self._block("else", node.else_case)
            case "AllocBuffer":
                self._allocate(node.buffer)
            case "BufferStore":
                self._store(node.buffer, node.indices[0], node.value)
            case "Evaluate":
                if not isinstance(node.value, tirx.IntImm):
                    self._line(f"{self.text(node.value)};")
            case other:
                raise NotForOpenCl(f"its code has a {other} statement")

    def _bind(self, value: Any, variable: Any) -> str:
        text, name = self.text(value), self.declare(variable, "v")
        kind = c_type(self.held_type(element_type(value)), lanes_of(value))
        self._line(f"{kind} {name} = {text};")
        return name

    def _allocate(self, buffer: Buffer) -> None:
        element, count = buffer.ty.dtype.dtype, int(buffer.shape[0])
        kind = c_type(self.held_type(_stored_type(buffer)), int(element.lanes))
        name = self.declare(buffer, "a")
        if buffer.ty.storage_scope == "shared":
            self._shared.append(f" __local {kind} {name}[{count}];")
            return
        if self._is_for_cpu and count > 1 and element.lanes == 1:
            count = max(count, _WIDEST_CPU_ACCESS_BITS // max(element.bits, 8))
        self._line(f"{kind} {name}[{count}];")

    def _store(self, buffer: Buffer, index: Any, value: Any) -> None:
        name = self.names[buffer]
        rounds = name in self.half_tensors
        if rounds:
            value = cast(value.value if isinstance(value, tirx.Cast) else value, "float32")

        def write(piece: str, place: str, count: int) -> None:
            if rounds:
                self._line(f"vstore_half{width_suffix(count)}_rte({piece}, 0, {name} + ({place}));")
            elif count > 1:
                self._line(f"vstore{count}({piece}, 0, {name} + ({place}));")
            else:
                self._line(f"{name}[{place}] = {piece};")

        if not isinstance(index, tirx.Ramp):
            write(self.text(value), self.text(index), 1)
            return
        held = self._bind(value, object())
        base = self.text(index.base)
        for first, count, offset in self.pieces(index):
            piece = held + lane_selector(range(first, first + count))
            write(piece, f"{base} + {offset}", count)


def _stored_type(buffer: Buffer) -> str:
    dtype = str(buffer.ty.dtype.dtype).partition("x")[0]
    return "uint8" if dtype == "bool" else dtype
