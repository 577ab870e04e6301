"""Operators that magnify a difference in the last bits of their inputs."""

import onnx

from tvmdeploy.verification.quantized import QUANTIZERS

# The last bit of the first input of these can change their result by a whole step.
_STEP_FUNCTIONS = QUANTIZERS | frozenset(
    [
        "Cast",
        "CastLike",
        "Ceil",
        "Floor",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "Mod",
        "Round",
        "Shrink",
        "Sign",
        "ThresholdedRelu",
    ]
)
# The position of the input that these compare a quotient of their own with.
THRESHOLDS = {"NonMaxSuppression": 3}
SATURATING = frozenset(
    [
        "Celu",
        "Elu",
        "Erf",
        "Gelu",
        "GRU",
        "LSTM",
        "Mish",
        "RNN",
        "Selu",
        "Sigmoid",
        "Softplus",
        "Tanh",
    ]
)
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# These weigh many elements with either sign, so rounding all up and all down does not bound them.
MIXING = frozenset(
    [
        *("Attention", "Conv", "ConvInteger", "ConvTranspose", "DynamicQuantizeLSTM", "Einsum"),
        *("DynamicQuantizeMatMul", "Gemm", "GRU", "InstanceNormalization", "LayerNormalization"),
        *("LogSoftmax", "LSTM", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "QGemm"),
        *("QLinearConv", "QLinearMatMul", "QLinearSoftmax", "ReduceMean", "RNN", "Softmax"),
    ]
)
# Right runtimes round these differently: the terms of products and sums, and the others' results.
# Add and Sub are not among them, since a model may rely on their rounding, which is exact.
PRODUCTS = frozenset(
    ["Conv", "ConvTranspose", "Einsum", "FusedConv", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"]
)
SUMS = frozenset(
    [
        *("Attention", "AveragePool", "BatchNormalization", "CumSum", "DFT", "GlobalAveragePool"),
        *("GridSample", "GroupNormalization", "GRU", "InstanceNormalization", "LayerNormalization"),
        *("LogSoftmax", "LSTM", "MeanVarianceNormalization", "ReduceLogSumExp", "ReduceMean"),
        *("ReduceSum", "Resize", "RNN", "Softmax", "STFT"),
    ]
)
TRANSFORMS = frozenset(["DFT", "STFT"])
INEXACT = (SATURATING - SUMS) | frozenset(
    [
        *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Div", "Exp"),
        *("HardSigmoid", "HardSwish", "Log", "LpNormalization", "Mul", "Pow", "Reciprocal"),
        *("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare", "Sin", "Sinh", "Softsign"),
        *("Sqrt", "Tan"),
    ]
)


def is_step_function(node: onnx.NodeProto) -> bool:
    to_float = any(each.name == "to" and each.i in FLOAT_TYPES for each in node.attribute)
    return node.op_type in _STEP_FUNCTIONS and not to_float
