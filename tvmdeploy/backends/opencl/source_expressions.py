"""Prints TIR expressions as OpenCL C.

A vector is padded to a power of two. A boolean is an int: 0 or 1 alone, and 0 or -1 in a vector.
A float16 is a half in a kernel that computes in half. Elsewhere it is a float, except in a tensor.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tvm import tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from tvmdeploy.backends.opencl.source_half import width_suffix
from tvmdeploy.backends.tir.expressions import element_type, lanes_of

_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}
_TYPES = {"bool": "int", "float32": "float", "float16": "half"}
_TYPES |= {f"int{8 * size}": name for size, name in _SIGNED.items()}
_TYPES |= {f"uint{8 * size}": f"u{name}" for size, name in _SIGNED.items()}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%"}
_ARITHMETIC |= {
    "LShift": "<<",
    "RShift": ">>",
    "BitwiseAnd": "&",
    "BitwiseOr": "|",
    "BitwiseXor": "^",
}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_FUNCTIONS = frozenset(
    {"exp", "exp2", "log", "log2", "log1p", "erf", "sqrt", "pow", "fmod", "fabs", "copysign"}
    | {"floor", "ceil", "trunc", "round", "rint", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "barrier", "get_global_id"}
    | {"divide_index"}
)
# PoCL 3.1 can crash on a wider `vload_half` whose address is aligned only to a half.
_MAX_HALVES_PER_LOAD = 4


class NotForOpenCl(Exception):
    """Code that has no form in portable OpenCL C. The message says why."""


def _padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def c_type(dtype: str, lanes: int = 1) -> str:
    if dtype not in _TYPES:
        raise NotForOpenCl(f"OpenCL devices need not support {dtype}")
    return _TYPES[dtype] + (str(_padded(lanes)) if lanes > 1 else "")


def lane_selector(lanes: Iterable[int]) -> str:
    return ".s" + "".join(f"{lane:x}" for lane in lanes)


def _literal(value: Any, dtype: str) -> str:
    if dtype == "float16":
        return f"((half){_literal(value, 'float32')})"
    if dtype == "float32":
        number = float(np.float32(value))
        if math.isfinite(number):
            return f"({number!r}f)" if math.copysign(1, number) < 0 else f"{number!r}f"
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"
    number = int(value)
    if dtype in ("bool", "int32") and abs(number) < 2**31:
        return f"({number})" if number < 0 else str(number)
    bits, suffix = (64, "ul") if dtype.endswith("64") else (32, "u")
    return f"(({c_type(dtype)}){number % 2**bits:#x}{suffix})"


class ExpressionPrinter:
    def __init__(self, computes_in_half: bool) -> None:
        self.names: dict[Any, str] = {}
        self.half_tensors: set[str] = set()
        self._computes_in_half = computes_in_half

    def held_type(self, dtype: str) -> str:
        """The type that holds such a value in a variable."""
        return "float32" if dtype == "float16" and not self._computes_in_half else dtype

    def declare(self, variable: Any, prefix: str) -> str:
        self.names[variable] = f"{prefix}{len(self.names)}"
        return self.names[variable]

    def pieces(self, ramp: Any) -> Iterator[tuple[int, int, str]]:
        """(first lane, count, offset) for the fewest memory accesses that touch just its lanes."""
        first, lanes = 0, lanes_of(ramp)
        stride = int(ramp.stride) if isinstance(ramp.stride, tirx.IntImm) else None
        while first < lanes:
            count = 1 << (lanes - first).bit_length() - 1 if stride == 1 else 1
            offset = f"{first} * {self.text(ramp.stride)}" if stride is None else first * stride
            yield first, count, str(offset)
            first += count

    def text(self, node: Any) -> str:
        kind = type(node).__name__
        if kind == "Var":
            return self.names[node]
        if kind == "Call":
            return self._call(node)
        dtype, lanes = self.held_type(element_type(node)), lanes_of(node)
        own = c_type(dtype, lanes)
        if kind in _ARITHMETIC:
            result = f"({self.text(node.a)} {_ARITHMETIC[kind]} {self.text(node.b)})"
            # C widens small scalars to int, where they would not wrap.
            return f"(({own}){result})" if own.endswith(("char", "short")) else result
        if kind in _COMPARISONS:
            result = f"({self.text(node.a)} {_COMPARISONS[kind]} {self.text(node.b)})"
            return f"convert_{own}{result}" if lanes > 1 else result
        match kind:
            case "IntImm" | "FloatImm":
                return _literal(node.value, dtype)
            case "And" | "Or":
                sign = ("&" if kind == "And" else "|") * (1 if lanes > 1 else 2)
                return f"({self.text(node.a)} {sign} {self.text(node.b)})"
            case "Not":
                return f"({'~' if lanes > 1 else '!'}{self.text(node.a)})"
            case "BitwiseNot":
                return f"({'!' if dtype == 'bool' and lanes == 1 else '~'}{self.text(node.a)})"
            case "Max" | "Min":
                a, b = self.text(node.a), self.text(node.b)
                if not dtype.startswith("float"):
                    return f"{kind.lower()}(({own})({a}), ({own})({b}))"
                # Not fmax, which drops NaN.
                return f"({a} {'>' if kind == 'Max' else '<'} {b} ? {a} : {b})"
            case "Select":
                return self._select(node.condition, node.true_value, node.false_value)
            case "Cast":
                return self._cast(node.value, element_type(node))
            case "Broadcast":
                return f"(({own})({'-' if dtype == 'bool' else ''}{self.text(node.value)}))"
            case "Ramp":
                steps = ", ".join(map(str, range(_padded(lanes))))
                return f"({self.text(node.base)} + ({own})({steps}) * {self.text(node.stride)})"
            case "Shuffle":
                return self._shuffle(node, own)
            case "TensorLoad":
                return self._load(node, dtype)
            case "Let":
                self.names[node.var] = self.text(node.value)
                return self.text(node.body)
        raise NotForOpenCl(f"its code has a {kind} expression")

    def _select(self, condition: Any, then: Any, otherwise: Any) -> str:
        test, lanes = self.text(condition), lanes_of(condition)
        dtype = self.held_type(element_type(then))
        if lanes > 1 and dtype != "bool":  # the mask has to be as wide as the values
            test = f"convert_{_SIGNED[np.dtype(dtype).itemsize]}{_padded(lanes)}({test})"
        return f"({test} ? {self.text(then)} : {self.text(otherwise)})"

    def _cast(self, value: Any, dtype: str) -> str:
        if dtype == "float32" and self._is_half_load(value):
            return self._load(value, dtype)
        text, lanes = self.text(value), lanes_of(value)
        source = self.held_type(element_type(value))
        if self.held_type(dtype) != dtype:
            n = width_suffix(_padded(lanes))
            return f"from_half_bits{n}(to_half_bits{n}({self._cast(value, 'float32')}))"
        if source == dtype:
            return text
        own = c_type(dtype, lanes)
        if dtype == "bool":
            text = f"({text} != ({c_type(source, lanes)})(0))"
        elif source == "bool" and lanes > 1:
            text = f"(-{text})"
        return f"convert_{own}({text})" if lanes > 1 else f"(({own}){text})"

    def _shuffle(self, node: Any, own: str) -> str:
        picks = [int(index) for index in node.indices]
        picks += picks[-1:] * (_padded(len(picks)) - len(picks))
        vectors = [(self.text(vector), lanes_of(vector)) for vector in node.vectors]
        if max(picks) < vectors[0][1] and vectors[0][1] > 1:
            return f"({vectors[0][0]}{lane_selector(picks)})"
        elements = [
            f"{text}{lane_selector([lane])}" if lanes > 1 else text
            for text, lanes in vectors
            for lane in range(lanes)
        ]
        return f"(({own})({', '.join(elements[pick] for pick in picks)}))"

    def _is_half_load(self, node: Any) -> bool:
        return type(node).__name__ == "TensorLoad" and self.names[node.source] in self.half_tensors

    def _load(self, node: Any, dtype: str) -> str:
        name, (index,) = self.names[node.source], node.indices

        def piece(place: str, count: int) -> str:
            if dtype == "float32" and name in self.half_tensors:
                if count > _MAX_HALVES_PER_LOAD:
                    starts = range(0, count, _MAX_HALVES_PER_LOAD)
                    parts = (piece(f"{place} + {at}", _MAX_HALVES_PER_LOAD) for at in starts)
                    return f"((float{count})({', '.join(parts)}))"
                return f"vload_half{width_suffix(count)}(0, {name} + ({place}))"
            return f"vload{count}(0, {name} + ({place}))" if count > 1 else f"{name}[{place}]"

        if not isinstance(index, tirx.Ramp):
            return piece(self.text(index), 1)
        base, lanes = self.text(index.base), lanes_of(node)
        pieces = [
            piece(f"{base} + {offset}" if first else base, count)
            for first, count, offset in self.pieces(index)
        ]
        pieces += [f"({c_type(dtype)})0"] * (_padded(lanes) - lanes)
        return pieces[0] if len(pieces) == 1 else f"(({c_type(dtype, lanes)})({', '.join(pieces)}))"

    def _reinterpret(self, value: Any, dtype: str) -> str:
        text, lanes = self.text(value), lanes_of(value)
        n = width_suffix(_padded(lanes))
        if self.held_type(element_type(value)) != element_type(value):
            text = f"to_half_bits{n}({text})"
        if self.held_type(dtype) != dtype:
            return f"from_half_bits{n}(as_ushort{n}({text}))"
        return f"as_{c_type(dtype, lanes)}({text})"

    def _call(self, node: Any) -> str:
        operation, arguments = node.op.name.rpartition(".")[2], list(node.args)
        if operation == "if_then_else":
            return self._select(*arguments)
        if operation == "likely":
            return self.text(arguments[0])
        if operation == "reinterpret":
            return self._reinterpret(arguments[0], element_type(node))
        if operation == "call_llvm_pure_intrin":
            operation = llvm_get_intrinsic_name(int(arguments.pop(0))).removeprefix("llvm.")
        elif operation in ("call_pure_extern", "call_extern"):
            operation = arguments.pop(0).value
            operation = operation if operation in _FUNCTIONS else operation.removesuffix("f")
        texts = [self.text(argument) for argument in arguments]
        if operation in ("fmuladd", "fma"):
            # The compiler fuses this where that is fast; fma() would be emulated where it is not.
            return f"({texts[0]} * {texts[1]} + {texts[2]})"
        if operation == "arithmetic.fence":  # OpenCL C fuses only within one statement
            return texts[0]
        operation = "rint" if operation == "nearbyint" else operation
        if operation not in _FUNCTIONS:
            raise NotForOpenCl(f"its code calls {operation}")
        call = f"{operation}({', '.join(texts)})"
        return f"((int){call})" if operation == "get_global_id" else call
