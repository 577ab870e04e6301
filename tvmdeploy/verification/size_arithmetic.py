"""The parts of a model that compute sizes."""

from collections.abc import Collection, Iterable, Sequence

import onnx

from tvmdeploy.frontend.onnx_order import all_nodes, names_read
from tvmdeploy.verification.bodies import bodies_of

# By operator, the positions of the inputs whose values make its result larger.
GROWING_OPERANDS: dict[str, Collection[int]] = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Tile", "TopK", "Upsample"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
}
_SIZE_OPERANDS = {**GROWING_OPERANDS, "Reshape": (1,), "Slice": (1, 2), "Split": (1,)}
_READ_SHAPES = ("Shape", "Size")


def exact_tensors(nodes: Sequence[onnx.NodeProto], inputs: Iterable[str]) -> set[str]:
    """Those that lead from shapes to sizes, as in floor(height * 0.5). They have no near-ties."""
    every = list(all_nodes(nodes))
    from_data = {
        *inputs,
        *(i.name for node in every for body in bodies_of(node) for i in body.input),
    }
    for node in every:
        if node.op_type not in _READ_SHAPES and not from_data.isdisjoint(names_read(node)):
            from_data.update(node.output)
    exact: set[str] = set()
    for node in reversed(every):
        if node.op_type not in _READ_SHAPES and not exact.isdisjoint(node.output):
            exact.update(node.input)
        sizes = _SIZE_OPERANDS.get(node.op_type, ())
        exact.update(n for at, n in enumerate(node.input) if at in sizes and n not in from_data)
    return exact - {""}
