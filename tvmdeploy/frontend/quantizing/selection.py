"""Which activations get 8 bits.

Between convolutions, that is every tensor that one kernel stores for another. What a kernel does
to its result before it stores it, such as an activation or a residual sum, is not rounded.
Elsewhere it is only the left side of a product with weights.
"""

from dataclasses import dataclass, field

import onnx

from tvmdeploy.frontend.quantizing.draft import Draft, attribute, operator
from tvmdeploy.frontend.quantizing.weights import channel_axis

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_MAXIMA = ("MaxPool", "GlobalMaxPool")
_MOVES = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Dropout", "Slice"),
    *("Split", "DepthToSpace", "SpaceToDepth", "Resize", "Upsample", "Pad"),
)
_ELEMENTWISE = (
    *("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "BatchNormalization", "Relu", "Clip"),
    *("LeakyRelu", "PRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "HardSwish", "Swish"),
    *("Tanh", "Softplus", "Mish", "Gelu", "Erf"),
)


@dataclass
class Selection:
    tensors: dict[str, None] = field(default_factory=dict)  # 8-bit for all their readers
    # Each of these takes another's range, so that copying between them rounds nothing.
    follows: dict[str, str] = field(default_factory=dict)
    products: dict[str, list[onnx.NodeProto]] = field(default_factory=dict)  # by left side


def select(draft: Draft) -> Selection:
    chosen, stages, uses = Selection(), _stages(draft), draft.uses()
    tensors = chosen.tensors
    for node in reversed(draft.nodes):
        op = operator(node)
        operands = [name for name in node.input if name in stages]
        results = [name for name in node.output if name in tensors]
        if channel_axis(draft, node) is not None:
            if op in _CONVOLUTIONS or node.input[0] in stages or attribute(node, "transA", 0):
                tensors[node.input[0]] = None
            else:
                chosen.products.setdefault(node.input[0], []).append(node)
        elif not node.output or node.output[0] not in stages:
            continue
        elif op in _ELEMENTWISE:
            latest = max(stages[name] for name in operands)
            tensors |= dict.fromkeys(name for name in operands if stages[name] < latest)
        elif op in _AVERAGES:
            tensors[node.input[0]] = None
        elif op == "Concat" and results:
            tensors |= dict.fromkeys(operands)
            chosen.follows |= {
                name: results[0]
                for name in operands
                if uses[name] == 1 and name not in chosen.follows
            }
        elif op in _MAXIMA or (op in _MOVES and results):
            tensors[node.input[0]] = None
            if op in _MAXIMA and node.output[0] not in draft.outputs:
                results = [node.output[0]]
                tensors[node.output[0]] = None
            if _keeps_values(draft, node):
                chosen.follows |= dict.fromkeys(results, node.input[0])
    return chosen


def _stages(draft: Draft) -> dict[str, int]:
    """The feature maps, each with the position of the node in whose kernel it is computed."""
    stages: dict[str, int] = {}
    for position, node in enumerate(draft.nodes):
        op = operator(node)
        operands = [name for name in node.input if draft.is_float_activation(name)]
        known = [stages[name] for name in operands if name in stages]
        stage = position
        if op in _CONVOLUTIONS:
            is_map = channel_axis(draft, node) is not None
        elif op in _ELEMENTWISE:
            # A residual may start at the model's input.
            is_map = bool(known) and all(
                name in stages or name in draft.inputs for name in operands
            )
            stage = max(known, default=0)
        elif op == "Concat":
            is_map = len(known) == len(node.input)
        else:
            is_map = op in (*_AVERAGES, *_MAXIMA, *_MOVES) and node.input[0] in stages
            is_map = is_map and (op != "ReduceMean" or _is_over_an_image(draft, node))
        if is_map:
            stages |= dict.fromkeys(filter(draft.is_float_activation, node.output), stage)
    return stages


def _is_over_an_image(draft: Draft, node: onnx.NodeProto) -> bool:
    """A mean along one axis is more likely to start a layer norm."""
    axes = draft.constant(node.input[1]) if len(node.input) > 1 else attribute(node, "axes", None)
    return axes is not None and len(axes) > 1


def _keeps_values(draft: Draft, node: onnx.NodeProto) -> bool:
    """Whether its results lie within its input's range, which always includes zero."""
    if node.op_type == "Pad" and any(node.input[2:3]):
        fill = draft.constant(node.input[2])
        return fill is not None and not fill.any()
    return not attribute(node, "value", 0) and attribute(node, "mode", b"") != b"cubic"
