"""How far each element of a right result may be from the reference.

This is Monte Carlo arithmetic. The graph is evaluated several times, with noise on the operands
and results of every operator that rounds, and an element's bound is a multiple of the furthest
that it moves. So the tail of a softmax is bounded relative to itself, a sum that cancels relative
to its terms, a value beside a rounding tie by one step, and a copied value not at all.
"""

import numpy as np

# About 100 roundings of float32. Noise that dwarfs the real errors also crosses every tie and
# kink that they cross, which a smaller noise with a larger margin would not.
NOISE = 2.0**-17
MARGIN = 3
# Each draw is used with both signs, so that one of the two gets past a ReLU.
DRAWS = 6
# Runtimes may flush subnormal numbers, and clamp the argument of exp.
UNDERFLOW = 1e-30

EXACT = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand", "Tile"),
    *("Concat", "Split", "Slice", "Pad", "Gather", "GatherElements", "Trilu", "Where"),
    *("DepthToSpace", "SpaceToDepth", "Relu", "Clip", "Abs", "Neg", "Max", "Min"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "ArgMax", "Cast"),
    *("Greater", "Less", "GreaterOrEqual", "Equal", "Floor", "Round", "Not", "And", "Or", "Xor"),
    *("Shape", "Range", "ConstantOfShape", "NonZero", "Compress"),
}
# Their formulas add to or subtract from 1, so the error is absolute however small the result is.
ABSOLUTE = {
    *("Sigmoid", "Tanh", "Erf", "Elu", "Softplus", "HardSigmoid", "LogSoftmax"),
    *("ReduceLogSumExp", "LSTM", "GRU"),
}
# The input times such a function.
GATED = {"Gelu", "HardSwish", "Mish"}
# Noise in proportion to each operand and result covers their errors.
RELATIVE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "PRelu", "LeakyRelu"),
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "AveragePool", "GlobalAveragePool", "Resize"),
    *("ReduceSum", "ReduceMean", "ReduceL2", "CumSum", "Softmax", "Mod"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization"),
    *("QuantizeLinear", "DequantizeLinear"),
}
MODELLED = EXACT | ABSOLUTE | GATED | RELATIVE
# Only the first operand is data. Noise on the others would change a shape or a domain.
ONE_OPERAND = {"Resize", "Pow"}


def bounds(graph):
    """For each output, the largest error that rounding explains in each element."""
    furthest = {name: np.zeros(graph.values[name].shape) for name in graph.outputs}
    for draw in range(DRAWS):
        for sign in (1, -1):
            with np.errstate(all="ignore"):
                moved = _evaluate_noisily(graph, np.random.default_rng(draw), sign)
            for name in graph.outputs:
                furthest[name] = np.fmax(furthest[name], _distance(moved[name], graph.values[name]))
    return {name: MARGIN * distance + UNDERFLOW for name, distance in furthest.items()}


def mismatch(graph, results):
    """A description of the first output that is out of bounds, or None."""
    for name, bound in bounds(graph).items():
        got, wanted = results[name], graph.values[name]
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        excess = np.nan_to_num(_distance(got, wanted) / bound, nan=np.inf)
        if (excess > 1).any():
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            return (
                f"{np.count_nonzero(excess > 1)} of {got.size} elements of {name} are wrong: "
                f"{list(worst)} is {got[worst]!s}, not {wanted[worst]!s} +- {bound[worst]:.2g}"
            )
    return None


def _distance(left, right):
    with np.errstate(invalid="ignore"):
        return np.where(left == right, 0, np.abs(left.astype(np.float64) - right))


def _evaluate_noisily(graph, rng, sign):
    def disturbed(value, size):
        if value.dtype.kind != "f":
            return value
        noise = sign * NOISE * rng.standard_normal(value.shape, np.float32)
        return np.asarray(value + noise * np.where(np.isfinite(size), size, 0), value.dtype)

    def evaluate(node, values):
        if node.bodies:
            return node.interpret(values, evaluate)
        if node.op in EXACT or node.attributes.get("mode") == b"nearest":
            return node.evaluate(values)
        operands = {name: values[name] for name in node.inputs}
        for name in node.inputs[: 1 if node.op in ONE_OPERAND else None]:
            operands[name] = disturbed(values[name], _operand_size(node, name, values))
        results = node.evaluate(operands)
        return {name: disturbed(y, _result_size(node, y, values)) for name, y in results.items()}

    values = dict(graph.values)
    for node in graph.nodes:
        values |= evaluate(node, values)
    return values


def _operand_size(node, name, values):
    if node.op == "QuantizeLinear" and name == node.inputs[0]:
        # The zero point may be added before rounding, which costs the low bits of small values.
        return np.abs(values[name]) + 16 * values[node.inputs[1]]
    return np.abs(values[name])


def _result_size(node, result, values):
    """The magnitude that the operator's own rounding errors are proportional to."""
    size, operand = np.abs(result), values[node.inputs[0]]
    if node.op in ABSOLUTE:
        return size + 0.25
    if node.op in GATED:
        return size + 0.25 * np.abs(operand)
    if node.op == "InstanceNormalization" and operand.size == np.prod(operand.shape[:2]):
        # ONNX Runtime scales a lone pixel and its mean before it subtracts them.
        return size + np.abs(operand) * node.attributes["epsilon"] ** -0.5
    has_window = node.op.startswith("Conv") and max(values[node.proto.input[1]].shape[2:]) > 1
    if has_window or node.op == "Resize":
        # Winograd's transforms and interpolation leak the rounding errors of a pixel into its
        # neighbours, but never into another channel.
        return size + 0.5 * size.max(axis=tuple(range(2, size.ndim)), keepdims=True, initial=0)
    # The error of a running sum grows with its length.
    return size * max(1, (operand.size / max(result.size, 1)) ** 0.5 / 8)
