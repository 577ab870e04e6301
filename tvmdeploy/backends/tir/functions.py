"""The element-wise functions of the graph, on TIR scalars and vectors."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvmdeploy.backends.tir import activations, quantizing, vector_math
from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.backends.tir.expressions import (
    Expr,
    cast,
    constant_like,
    element_type,
    intrinsic,
    lanes_of,
    multiply_add,
    reinterpret,
    shuffle,
    spread,
)
from tvmdeploy.workloads.epilogue import Epilogue, Instruction

# TVM's node classes, not its operators, which would fold x * 0 and refuse x / 0.
_ARITHMETIC = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul}
_DIRECT: dict[str, Callable[..., Expr]] = {
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "select": tirx.Select,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "bitwise_and": tirx.BitwiseAnd,
    "bitwise_or": tirx.BitwiseOr,
    "bitwise_xor": tirx.BitwiseXor,
    "bitwise_not": tirx.BitwiseNot,
    "multiply_add": multiply_add,
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "nearbyint"}
_VECTOR_MATH = {
    "exp": vector_math.exp,
    "erf": vector_math.erf,
    "tanh": vector_math.tanh,
    "sigmoid": vector_math.sigmoid,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
}
# The float32 activations that the rewrites recognise, each with its cost per vector.
_ACTIVATIONS = {
    "silu": (activations.silu, 7),
    "quick_gelu": (activations.quick_gelu, 7),
    "tanh_gelu": (activations.tanh_gelu, 9),
    "gelu": (activations.gelu, 11),
    "mish": (activations.mish, 9),
}
_WAVES = {"sin": vector_math.sin, "cos": vector_math.cos}
_LIBM = frozenset(
    {"pow", "fmod", "tan", "asin", "acos", "atan"} | {"sinh", "cosh", "asinh", "acosh", "atanh"}
)
# How many vectors of float32 results one vector of these types serves.
_PACKING = {"int8": 4, "uint8": 4, "int16": 2}


def epilogue_cycles(epilogue: Epilogue) -> float:
    """A rough cost per vector."""
    steps = epilogue.instructions
    if any(each.function in ("saturate", "table") for each in steps):  # a tile shares constants
        steps = tuple(each for each in steps if each.arguments and each.function != "bit_cast")
    return sum(_cycles(each.function) / _PACKING.get(each.dtype, 1) for each in steps)


def is_long_chain(instruction: Instruction) -> bool:
    """Whether it takes many operations, each of which waits for the one before."""
    return instruction.function in _ACTIVATIONS or instruction.function in _VECTOR_MATH


def _cycles(function: str) -> float:
    if function in _LIBM:
        return 200
    if function in _WAVES:
        return 20
    if function in ("table", "steps"):
        return 10
    if function in _ACTIVATIONS:
        return _ACTIVATIONS[function][1]
    return (
        10 if function in _VECTOR_MATH or function in ("divide", "sqrt", "take", "expm1") else 0.5
    )


def apply(code: KernelBuilder, function: str, arguments: Sequence[Expr], dtype: str) -> Expr:
    if function == "steps":  # which gains from scalars
        return quantizing.steps(code, *arguments)
    lanes = max(lanes_of(argument) for argument in arguments)
    arguments = [spread(argument, lanes) for argument in arguments]
    result = _expression(code, function, arguments, dtype)
    # TVM derives bounds from a select's condition, and aborts if one lies outside of the type,
    # as for unsigned < 0.
    if element_type(result) == "bool" and code.targets_llvm and lanes == 1:
        return code.opaque(result)
    return code.let(result)


def _expression(code: KernelBuilder, function: str, arguments: list[Expr], dtype: str) -> Expr:
    x = arguments[0]
    is_float = dtype.startswith("float")
    if function in _ARITHMETIC:
        return _arithmetic(code, function, *arguments)
    if function in _DIRECT:
        return _DIRECT[function](*arguments)
    if function in _INTRINSICS:
        return intrinsic(_INTRINSICS[function], x)
    if function in _VECTOR_MATH and dtype == "float32":
        return _VECTOR_MATH[function](code, x)
    if function in _ACTIVATIONS:
        return _ACTIVATIONS[function][0](code, x)
    if function in _WAVES and dtype == "float32" and code.targets_llvm:
        return _wave(code, function, x)
    match function:
        case "bit_cast":
            return reinterpret(x, dtype)
        case "cast":
            return cast(x, dtype)
        case "saturate":
            return quantizing.saturate(code, x, dtype)
        case "widening_multiply":
            return quantizing.widening_multiply(code, arguments, dtype)
        case "fused_multiply_add":
            return quantizing.fused_multiply_add(code, arguments)
        case "max" | "min":
            return extreme(code, function, *arguments)
        case "abs" if is_float:
            return intrinsic("fabs", x)
        case "abs" if dtype.startswith("uint"):  # TVM aborts on unsigned < 0
            return x
        case "abs":
            negated = _arithmetic(code, "subtract", constant_like(x, 0), x)
            return tirx.Select(x < constant_like(x, 0), negated, x)
        case "divide" | "fmod" if not is_float:
            return _integer_division(code, function, *arguments)
        case "shift_left":
            return tirx.LShift(*arguments)
        case "shift_right":
            return tirx.RShift(*arguments)
        case "divide":
            return tirx.Div(*arguments)
        case "expm1":
            return vector_math.expm1(code, x) if dtype == "float32" else _double_expm1(code, x)
        case "sigmoid":
            one = constant_like(x, 1)
            return one / (one + _libm("exp", [code.let(constant_like(x, 0) - x)]))
    return _libm(function, arguments)


def _double_expm1(code: KernelBuilder, x: Expr) -> Expr:
    """From the functions that the runner supplies, without cancellation near zero."""
    one, two = constant_like(x, 1), constant_like(x, 2)
    half = code.let(x / two)
    near_zero = two * _libm("sinh", [half]) * _libm("exp", [half])
    return tirx.Select(intrinsic("fabs", x) < one, near_zero, _libm("exp", [x]) - one)


def _wave(code: KernelBuilder, function: str, x: Expr) -> Expr:
    """Vector code, and libm for the rare vector with an angle too large for it."""
    x = code.let(x)
    result = code.variable(_WAVES[function](code, x))
    size = code.let(intrinsic("fabs", x))
    if lanes_of(x) > 1:
        size = tirx.call_llvm_pure_intrin("float32", "llvm.vector.reduce.fmax", size)
    with code.when(size > constant_like(size, vector_math.LARGEST_ANGLE)):
        result.set(_libm(function, [x]))
    return result.get()


def _arithmetic(code: KernelBuilder, function: str, left: Expr, right: Expr) -> Expr:
    """Rounds or wraps on its own, whatever the optimiser knows about its neighbours."""
    dtype, operation = element_type(left), _ARITHMETIC[function]
    if dtype.startswith("float"):
        # Fused into a later subtraction, a product would leave a * a - a * a below zero.
        result = operation(left, right)
        return intrinsic("arithmetic.fence", result) if function == "multiply" else result
    bits = dtype.removeprefix("u").removeprefix("int")
    if bits in ("8", "16"):
        return operation(left, right)
    if not code.targets_llvm:
        return reinterpret(
            operation(*(reinterpret(x, f"uint{bits}") for x in (left, right))), dtype
        )
    # TVM tells LLVM that these never overflow. The fence keeps it from acting on that.
    result = operation(*(reinterpret(x, f"int{bits}") for x in (left, right)))
    return reinterpret(intrinsic("arithmetic.fence", reinterpret(result, f"float{bits}")), dtype)


def extreme(code: KernelBuilder, function: str, left: Expr, right: Expr) -> Expr:
    """The "max" or "min" of the two; NaN if either is NaN."""
    if not element_type(left).startswith("float"):
        return (tirx.Max if function == "max" else tirx.Min)(left, right)
    left, right = code.let(left), code.let(right)
    bounded = vector_math.at_least if function == "max" else vector_math.at_most
    result = bounded(code, left, right)
    # LLVM drops this test when `right` is a constant, as in ReLU.
    keeps_nan = code.machine.max_keeps_nan(element_type(left))
    return result if keeps_nan else tirx.Select(tirx.EQ(right, right), result, right)


def _integer_division(code: KernelBuilder, function: str, left: Expr, right: Expr) -> Expr:
    """Truncating division that never traps: x / 0 is 0, as in numpy."""
    zero, one = constant_like(left, 0), constant_like(left, 1)
    traps = tirx.EQ(right, zero)
    if element_type(left).startswith("int"):
        traps = tirx.Or(traps, tirx.EQ(right, constant_like(left, -1)))
    traps = code.let(traps)
    divisor = tirx.Select(traps, one, right)
    if function == "fmod":
        return tirx.Mod(left, divisor)
    return tirx.Select(traps, tirx.Mul(left, right), tirx.Div(left, divisor))


def _libm(function: str, arguments: list[Expr]) -> Expr:
    dtype, lanes = element_type(arguments[0]), lanes_of(arguments[0])
    name = function + ("f" if dtype == "float32" else "")
    results = [
        tirx.call_pure_extern(dtype, name, *(shuffle([vector], [lane]) for vector in arguments))
        for lane in range(lanes)
    ]
    return shuffle(results, range(lanes))
