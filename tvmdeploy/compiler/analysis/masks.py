"""Finds the convolutions that may read garbage, which Winograd would spread to adjacent pixels.

Garbage is a huge fill value in the model, or whatever an input holds at positions that the model
later masks or crops. The caller of a causal convolution may also leave garbage in future frames.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tvmdeploy.compiler.analysis.constants import (
    constants_of,
    is_learnt,
    largest,
    made_of_sizes,
    sample,
    scale_of,
    weight_of,
)
from tvmdeploy.compiler.analysis.demand import partly_read
from tvmdeploy.compiler.analysis.discontinuities import is_continuous, tests_finiteness
from tvmdeploy.compiler.analysis.pixels import PixelAxes, varies_along_pixels
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, Value, function_of, is_op
from tvmdeploy.sizes import at_most, is_open

_HUGE = 999
# These functions and operations give moderate results, however large their inputs are.
_BOUNDING_FUNCTIONS = ("sigmoid", "tanh", "erf", "exp", "log", "sin", "cos")
_BOUNDING = ops.Softmax | ops.Normalize | ops.Recurrent
# These functions give whole numbers if their operands are whole.
_WHOLE_FUNCTIONS = ("add", "subtract", "multiply", "min", "max", "abs", "cast", "select")
_CROP = "crop"


@dataclass(frozen=True)
class _Mask:
    key: Hashable  # the same wherever this mask is applied
    factors: frozenset[Value] = frozenset()  # the inputs that form the mask, so hold no garbage


@dataclass(frozen=True)
class _Origin:
    """What a value is computed from."""

    inputs: frozenset[Value] = frozenset()
    floats: frozenset[Value] = frozenset()  # the float inputs whose garbage can reach the value
    whole: frozenset[Value] = frozenset()  # those of `floats` that were not sliced on the way
    masked_by: frozenset[Hashable] = frozenset()
    is_layered: bool = False  # a learnt layer lies between the inputs and the value
    is_raw: bool = False  # the value grows with a float input, as nothing has bounded it
    is_enlarged: bool = False  # the value was multiplied by a huge constant
    has_huge: bool = False  # the value mixes huge elements with moderate ones
    is_sized: bool = False  # the value follows from open sizes alone
    has_steps: bool = False  # a sized value that was compared, clipped, or made of zeros and ones
    has_fractions: bool = False  # a sized value such as interpolation's weights
    is_picked: bool = False  # learnt scores chose the elements, so they are no longer an image

    @property
    def may_mask(self) -> bool:
        return self.has_steps and not self.has_fractions if self.is_sized else not self.is_layered


def garbage_readers(graph: Graph, pixels: PixelAxes) -> set[Node]:
    if not any(pixels.values()):
        return set()
    origins = _origins(graph)
    later: dict[Value, set[_Mask]] = defaultdict(set)
    found, cropped = set(), set()
    for node in reversed(graph.nodes):
        masks = set().union(*(later[result] for result in node.outputs))
        if isinstance(node.op, ops.Conv):
            origin = origins[node.inputs[0]]
            is_causal = _is_causal(node.op, is_cropped=_Mask(_CROP) in masks)
            is_wild = origin.has_huge or (origin.is_raw and is_causal)
            if is_wild or any(
                mask.key not in (_CROP, *origin.masked_by) and origin.floats - mask.factors
                for mask in masks
            ):
                found.add(node)
            elif _Mask(_CROP) in masks:
                cropped.add(node)
        masks.update(_masks_of_pixels(node, origins, pixels))
        for value in node.inputs:
            later[value] |= masks
    if cropped:  # most crops drop only what padding added, and leave no input unread
        partial = partly_read(graph)
        found |= {
            node
            for node in cropped
            if node.output in partial and origins[node.inputs[0]].floats & partial
        }
    return found


def _is_causal(conv: ops.Conv, *, is_cropped: bool) -> bool:
    """Whether, on some axis, no window reads future frames, or those that do are cropped."""
    return any(
        axis.taps > 2 and axis.pad_before >= axis.span - axis.stride > axis.span // 2
        for axis in conv.window
        if is_cropped or not at_most(1, axis.pad_after)
    )


def _origins(graph: Graph) -> dict[Value, _Origin]:
    origins: dict[Value, _Origin] = defaultdict(_Origin)
    for value in graph.inputs.values():
        floats = frozenset([value] if value.dtype in FLOAT_DTYPES else [])
        origins[value] = _Origin(frozenset([value]), floats, floats, is_raw=bool(floats))
    sized = made_of_sizes(graph)
    for node in graph.nodes:
        parts, is_sized = [origins[value] for value in node.inputs], node.output in sized
        is_layered = any(part.is_layered for part in parts) or is_learnt(weight_of(node))
        picks = is_layered and isinstance(node.op, ops.TopK | ops.Suppress | ops.Compact)
        origin = _Origin(
            frozenset().union(*(part.inputs for part in parts)),
            is_layered=is_layered and not is_sized,
            is_sized=is_sized,
            has_steps=is_sized and _has_steps(node, parts),
            has_fractions=is_sized and _has_fractions(node, parts),
            is_picked=picks or any(part.is_picked for part in parts),
        )
        if node.output.dtype in FLOAT_DTYPES:
            origin = _with_floats(origin, node, origins)
        origins.update(dict.fromkeys(node.outputs, origin))
    return origins


def _has_steps(node: Node, parts: list[_Origin]) -> bool:
    if node.output.size == 1:
        return False
    if any(part.has_steps for part in parts) or node.output.dtype == "bool":
        return True
    if isinstance(node.op, ops.Movement):
        tables = [value.data for value in node.inputs if value.data is not None]
        return isinstance(node.op, ops.Pad) or any(np.isin(each, (0, 1)).all() for each in tables)
    return function_of(node) in ("min", "max")


def _has_fractions(node: Node, parts: list[_Origin]) -> bool:
    function = function_of(node)
    if node.output.dtype not in FLOAT_DTYPES or function in ("floor", "ceil", "round"):
        return False
    if any(part.has_fractions for part in parts) or function not in (None, *_WHOLE_FUNCTIONS):
        return True
    floats = (value for value in node.inputs if value.dtype in FLOAT_DTYPES)
    return any((sample(data) != np.rint(sample(data))).any() for data in constants_of(floats))


def _with_floats(origin: _Origin, node: Node, origins: dict[Value, _Origin]) -> _Origin:
    applied = dict(_applied_masks(node, origins))
    parts = [origins[value] for value in node.inputs]
    # Of two inputs that are multiplied, either may be the mask.
    kept = [
        origins[value].masked_by | {mask.key for by, mask in applied.items() if by is not value}
        for value in node.inputs
        if origins[value].floats and not _is_setting(value, node)
        if (value not in applied or len(applied) > 1)
    ]
    if len(applied) > 1 and function_of(node) == "multiply":
        kept = [frozenset().union(*kept)]
    is_part = isinstance(node.op, ops.Slice | ops.Take)
    carriers = [origins[value] for value in node.inputs if not _is_setting(value, node)]
    origin = replace(
        origin,
        floats=frozenset().union(*(part.floats for part in carriers)),
        whole=frozenset().union(*(part.whole for part in carriers if not is_part)),
        masked_by=frozenset.intersection(*kept) if kept else frozenset(),
    )
    if isinstance(node.op, _BOUNDING) or function_of(node) in _BOUNDING_FUNCTIONS:
        return origin
    is_scaled = scale_of(node) > _HUGE
    is_enlarged = [
        part.is_enlarged
        for value, part in zip(node.inputs, parts, strict=True)
        if value.data is None and (part.is_enlarged or not part.is_sized)
    ]
    has_huge = (
        any(part.has_huge for part in parts)
        or _fills_in_huge(node)
        or (is_scaled and not (origin.floats or origin.is_layered or origin.has_fractions))
        or (len(set(is_enlarged)) > 1 and function_of(node) not in ("multiply", "divide"))
    )
    is_raw = any(part.is_raw for part in parts)
    return replace(
        origin, is_raw=is_raw, is_enlarged=is_scaled or any(is_enlarged), has_huge=has_huge
    )


def _is_setting(value: Value, reader: Node) -> bool:
    """Whether a value, such as a speed or a speaker, is the same all along the open lengths."""
    if not isinstance(reader.op, ops.Map | ops.Broadcast):
        return False
    own = value.shape[value.rank == reader.output.rank :]
    return is_open(reader.output.shape[1:]) and not is_open(own)


def _fills_in_huge(node: Node) -> bool:
    function = function_of(node)
    if isinstance(node.op, ops.Pad):
        return not abs(node.op.fill) <= _HUGE
    constants = constants_of(node.inputs)
    if isinstance(node.op, ops.Concat) or function == "select":
        return any(largest(each) > _HUGE or np.isnan(each).any() for each in constants)
    if function not in ("add", "subtract", "multiply", "max", "min"):
        return False
    rank = node.output.rank
    return any(
        largest(each) > _HUGE * max(np.abs(each, dtype=np.float64).min(), 1)
        for each in constants
        # A per-channel constant is the same at every pixel, so it cannot mask any.
        if rank < 3 or ((1,) * rank + each.shape)[1 - rank] != each.size
    )


def _applied_masks(node: Node, origins: dict[Value, _Origin]) -> Iterator[tuple[Value, _Mask]]:
    """The operands that may mask another one. A learnt layer's result never counts as a mask."""
    function = function_of(node)
    if function == "select" and not is_continuous(node):
        candidates = node.inputs[:1]
    elif function == "multiply" and node.inputs[0] is not node.inputs[1]:
        candidates = node.inputs
    else:
        return
    for value in candidates:
        origin = origins[value]
        if value.data is None and origin.may_mask:
            yield value, _mask_of(value, origin)
        elif value.data is not None and _is_zeros_and_ones(value.data):
            yield value, _Mask((value.shape, value.data.astype(bool).tobytes()))


def _mask_of(value: Value, origin: _Origin) -> _Mask:
    while origin.is_sized and is_op(value.producer, ops.Reshape | ops.Broadcast):
        value = value.producer.inputs[0]
    return _Mask(value) if origin.is_sized else _Mask(origin.inputs, origin.whole)


def _is_zeros_and_ones(data: np.ndarray) -> bool:
    return data.size > 1 and not data.all() and bool(((data == 0) | (data == 1)).all())


def _masks_of_pixels(
    node: Node, origins: dict[Value, _Origin], pixels: PixelAxes
) -> Iterator[_Mask]:
    if not any(pixels[value] for value in node.inputs):
        return
    x, given = node.inputs[0], [v for v in node.inputs if not origins[v].is_layered]
    for value, mask in _applied_masks(node, origins):
        if varies_along_pixels(value, node.output, pixels):
            yield mask
    if function_of(node) in ("add", "subtract"):  # an additive mask, as before a softmax
        for value in given:
            is_huge = origins[value].has_huge or origins[value].is_enlarged or _fills_in_huge(node)
            if is_huge and varies_along_pixels(value, node.output, pixels):
                yield _Mask(origins[value].inputs)
    elif function_of(node) == "select" and _drops_what_is_not_finite(node):
        yield _Mask(node)
    elif isinstance(node.op, ops.Slice) and node.op.axis in pixels[x]:
        yield _Mask(_CROP)
    elif isinstance(node.op, ops.Take) and not pixels[x].isdisjoint(node.op.axes):
        for index in set(given) - {x}:
            is_crop = index.data is not None or origins[index].is_sized
            yield _Mask(_CROP if is_crop else origins[index].inputs)
    elif isinstance(node.op, ops.Nested):
        if any(pixels[value] and not origins[value].is_picked for value in node.inputs):
            yield _Mask(node)
    elif isinstance(node.op, ops.Recurrent) and node.op.has_lengths:
        yield _Mask(origins[node.inputs[-1]].inputs)
    elif isinstance(node.op, ops.Matmul):  # a masked sum
        left, right = node.inputs
        for value, other, depth in ((left, right, right.rank - 2), (right, left, left.rank - 1)):
            if value.data is None and origins[value].may_mask and depth in pixels[other]:
                yield _mask_of(value, origins[value])


def _drops_what_is_not_finite(select: Node) -> bool:
    """Whether a select replaces NaN or infinity, except in attention's fully masked rows."""
    test = select.inputs[0].producer
    while test and function_of(test) in ("not", "or", "and"):
        test = test.inputs[0].producer
    if not test or function_of(test) != "equal" or not tests_finiteness(test):
        return False
    tested = test.inputs[0]
    return tested in select.inputs and not is_op(tested.producer, ops.Softmax)
