"""How far the reference itself moves when its arithmetic is rounded in another way.

Every disturbance is relative, so a sum of zeros stays zero, and a value is moved only by the terms
that it is made of.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.frontend.onnx_order import names_read
from tvmdeploy.verification.bodies import bodies_of, copy_of, with_bounded_loops
from tvmdeploy.verification.comparison import distance
from tvmdeploy.verification.model import Arrays, ReferenceModel
from tvmdeploy.verification.pieces import by_pieces
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.sensitive import FLOAT_TYPES, INEXACT, PRODUCTS, SUMS, TRANSFORMS
from tvmdeploy.verification.tolerance import MOVEMENT_MARGIN, scale_of

_TRIALS = 8
# In float16 hundreds of a tensor's elements need their leeway, and one would draw only small moves.
_HALF_TRIALS = 32
_FLOAT = onnx.TensorProto.FLOAT
_PREFIX = "tvmdeploy.verify/moved/"

_log = logging.getLogger(__name__)


class Leeway(dict[str, np.ndarray]):
    """How far each element of each tensor may be off. `resized` are those whose shape may be."""

    def __init__(self, distances: Arrays, resized: Collection[str]) -> None:
        super().__init__(distances)
        self.resized = resized


class Movement:
    """`expected` are the reference's results for `feeds`. Trials run only as they are needed."""

    def __init__(self, reference: Reference, feeds: Arrays, expected: Arrays) -> None:
        self._trials = _leeways(reference, feeds, expected)
        self._leeway: Leeway | None = None

    def allows(self, is_enough: Callable[[Leeway], bool], most_runs: int | None = None) -> bool:
        """Whether the leeway, which every run can only widen, comes to be enough."""
        if self._leeway is not None and is_enough(self._leeway):
            return True
        for leeway in itertools.islice(self._trials, most_runs):
            self._leeway = leeway
            if is_enough(leeway):
                return True
        return False

    def allows_size(self, name: str) -> bool:
        return self.allows(lambda leeway: name in leeway.resized)

    def exceeded(self, name: str, errors: np.ndarray, where: np.ndarray) -> np.ndarray | None:
        """Which of the elements `where` are off by more. None if that cannot be measured."""
        self.allows(lambda leeway: not (where & (errors > leeway[name])).any())
        return None if self._leeway is None else where & (errors > self._leeway[name])


def _leeways(reference: Reference, feeds: Arrays, expected: Arrays) -> Iterator[Leeway]:
    """That of the runs so far. It is infinite where rounding alone decides the result."""
    moves = {name: np.zeros(each.shape, np.float32) for name, each in expected.items()}
    resized: set[str] = set()
    try:
        reaches = _reaches(reference, feeds)
    except CannotRunError as refusal:
        _log.info("how far the reference moves cannot be measured: %s", refusal)
        return
    if not reaches:
        yield Leeway(moves, resized)
    originals = with_bounded_loops(reference.nodes, reference.model.weights)
    trials = _HALF_TRIALS if reference.model.precision.name == "float16" else _TRIALS
    # Each disturbance goes both ways, so that one of the two crosses a near-tie.
    for trial, operator in itertools.product(range(trials if reaches else 0), ("Mul", "Div")):
        nodes = _disturbed(originals, reaches, trial, operator, reference.model.opset)
        try:
            results = Reference(reference.runtime, reference.model, [*moves], nodes).run(feeds)
        except CannotRunError as refusal:  # a size that it changes may fit nothing else
            _log.info("a disturbed run failed: %s", refusal)
            continue
        for name, move in moves.items():
            if results[name].shape == move.shape:
                np.maximum(move, distance(results[name], expected[name]), out=move)
            else:
                move[...] = np.inf
                resized.add(name)
        yield Leeway({n: _with_margin(move, expected[n]) for n, move in moves.items()}, resized)


def _with_margin(move: np.ndarray, expected: np.ndarray) -> np.ndarray:
    scale = scale_of(expected)

    def widen(moved: np.ndarray, values: np.ndarray) -> np.ndarray:
        allowed, sizes = MOVEMENT_MARGIN * moved, np.abs(values.astype(np.float64))
        # A huge value without one sure digit lies at a pole, where no multiple bounds the error.
        return np.where((sizes > scale) & (allowed >= sizes), np.inf, allowed)

    return by_pieces(widen, np.float32, move, expected)


def _reaches(reference: Reference, feeds: Arrays) -> dict[str, tuple[float, int]]:
    """The relative size and the element type of each disturbance, by its node's place."""
    varying, sizes = set(feeds), {}
    probes = [
        helper.make_node("Constant", [], [_PREFIX + name], value=numpy_helper.from_array(array))
        for name, array in (("flat", np.array([-1])), ("none", np.zeros(0, np.int64)))
    ]
    for position, node in enumerate(reference.nodes):
        if varying.isdisjoint(names_read(node)):
            continue
        varying.update(node.output)
        if reach := _reach(node, reference.model):
            sizes[str(position)] = reach
            # An empty part of the operand tells its type, which no annotation reliably does.
            flat, empty = f"{_PREFIX}{position}/flat", f"{_PREFIX}{position}"
            probes.append(helper.make_node("Reshape", [node.input[0], f"{_PREFIX}flat"], [flat]))
            probes.append(helper.make_node("Gather", [flat, f"{_PREFIX}none"], [empty]))
    names, nodes = [_PREFIX + place for place in sizes], [*reference.nodes, *probes]
    found = Reference(reference.runtime, reference.model, names, nodes).run(feeds) if names else {}
    return _reaches_in_bodies(reference, feeds) | {
        place: (size, helper.np_dtype_to_tensor_dtype(found[name].dtype))
        for name, (place, size) in zip(names, sizes.items(), strict=True)
        if found[name].dtype.kind == "f"
    }


def _reach(node: onnx.NodeProto, model: ReferenceModel) -> float:
    if not model.exact.isdisjoint(node.output):
        return 0.0
    if node.op_type in PRODUCTS:
        return model.precision.product_jitter
    return model.precision.jitter if node.op_type in SUMS or node.op_type in INEXACT else 0.0


def _reaches_in_bodies(reference: Reference, feeds: Arrays) -> dict[str, tuple[float, int]]:
    """A body's tensors cannot be probed, so their types are inferred."""
    if not any(map(bodies_of, reference.nodes)):
        return {}
    try:
        proto = reference.model.build(reference.nodes, feeds, [])[0]
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except onnx.shape_inference.InferenceError:
        return {}
    reaches = {}

    def visit(graph: onnx.GraphProto, path: str) -> None:
        infos = (*graph.value_info, *graph.output)
        types = {info.name: info.type.tensor_type.elem_type for info in infos}
        for position, node in enumerate(graph.node):
            reach = _reach(node, reference.model) if path else 0
            if reach and types.get(node.output[0]) in FLOAT_TYPES:
                reaches[f"{path}{position}"] = reach, types[node.output[0]]
            for number, body in enumerate(bodies_of(node)):
                visit(body, f"{path}{position}.{number}.")

    visit(graph, "")
    return reaches


def _disturbed(
    originals: Sequence[onnx.NodeProto],
    reaches: Mapping[str, tuple[float, int]],
    trial: int,
    operator: str,
    opset: int,
    path: str = "",
) -> list[onnx.NodeProto]:
    nodes = []
    for position, original in enumerate(originals):
        place = f"{path}{position}"
        node = copy_of(original) if place in reaches or bodies_of(original) else original
        for number, body in enumerate(bodies_of(node)):
            inner = _disturbed([*body.node], reaches, trial, operator, opset, f"{place}.{number}.")
            del body.node[:]
            body.node.extend(inner)
        if place not in reaches:
            nodes.append(node)
            continue
        reach, dtype = reaches[place]
        between, random, factors = (f"{_PREFIX}{place}/{part}" for part in "brf")
        is_after = node.op_type in INEXACT or node.op_type in TRANSFORMS
        if is_after:
            exact, moved, node.output[0] = between, node.output[0], between
        else:
            exact, moved, node.input[0] = node.input[0], between, between
        seed = float(zlib.crc32(f"{trial}/{place}".encode()) >> 8)
        ends: dict[str, Any] = {"low": 1 - reach, "high": 1 + reach, "seed": seed}
        disturbance = [
            helper.make_node("RandomUniformLike", [exact], [random], dtype=_FLOAT, **ends),
            helper.make_node("Cast", [random], [factors], to=dtype),
        ]
        if node.op_type in TRANSFORMS:
            disturbance += _spread_over_bins(node, operator, opset, (exact, factors, moved))
        else:
            disturbance.append(helper.make_node(operator, [exact, factors], [moved]))
        nodes += [node, *disturbance] if is_after else [*disturbance, node]
    return nodes


def _spread_over_bins(
    transform: onnx.NodeProto, operator: str, opset: int, names: tuple[str, str, str]
) -> list[onnx.NodeProto]:
    """Sines and cosines are rounded too, so each bin is off by a share of the largest one."""
    exact, factors, moved = names
    default = 1 if transform.op_type == "DFT" and opset < 20 else -2
    axes = [next((each.i for each in transform.attribute if each.name == "axis"), default), -1]
    listed, sizes, peak, scaled, error = (f"{factors}/{part}" for part in "aspce")
    return [
        helper.make_node("Constant", [], [listed], value_ints=axes),
        helper.make_node("Abs", [exact], [sizes]),
        helper.make_node("ReduceMax", [sizes], [peak], axes=axes)
        if opset < 18
        else helper.make_node("ReduceMax", [sizes, listed], [peak]),
        helper.make_node(operator, [peak, factors], [scaled]),
        helper.make_node("Sub", [scaled, peak], [error]),
        helper.make_node("Add", [exact, error], [moved]),
    ]


class Injection:
    """The model, with errors added to some of its tensors."""

    def __init__(self, reference: Reference, inputs: Arrays, errors: Arrays) -> None:
        nodes = []
        for each in with_bounded_loops(reference.model.nodes, reference.model.weights):
            node = copy_of(each)
            node.output[:] = [f"{_PREFIX}exact/{n}" if n in errors else n for n in each.output]
            nodes.append(node)
            for name in filter(errors.__contains__, each.output):
                terms = [f"{_PREFIX}exact/{name}", f"{_PREFIX}error/{name}"]
                nodes.append(helper.make_node("Add", terms, [name]))
        self._reference = Reference(reference.runtime, reference.model, nodes=nodes)
        self._inputs, self._errors = inputs, errors

    def run(self, *names: str) -> Arrays | None:
        """The outputs, if only these tensors have their errors.

        None if one of the errors changes a size, so that another no longer fits its tensor.
        """
        is_open = self._reference.model.is_open
        errors = {
            f"{_PREFIX}error/{name}": error
            if name in names
            else np.zeros_like(error, shape=(1,) * error.ndim if is_open else None)
            for name, error in self._errors.items()
        }
        try:
            return self._reference.run({**self._inputs, **errors})
        except CannotRunError:
            if is_open and names:
                return None
            raise
