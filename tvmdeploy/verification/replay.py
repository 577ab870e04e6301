"""Has the reference compute each kernel's result from the package's own intermediate tensors.

An error then shows in the kernel that makes it and in no other, and rounding cannot build up.
"""

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from tvmdeploy.verification.comparison import Comparison, beyond, compare
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.references import Reference
from tvmdeploy.verification.tolerance import SATURATION_ATOL, Tolerance

# The last bit of the first input of these can change their result by a whole step.
_STEP_FUNCTIONS = frozenset(
    [
        "Cast",
        "CastLike",
        "Ceil",
        "DynamicQuantizeLinear",
        "Floor",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "Mod",
        "QuantizeLinear",
        "Round",
        "Shrink",
        "Sign",
        "ThresholdedRelu",
    ]
)
_SATURATING = frozenset(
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
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_JITTERS, _JITTER_EPSILONS, _NOISE_MARGIN = 3, 2, 8
_PREFIX = "tvmdeploy.verify/"


class Replay:
    """`traced` has the package's values of some of the model's tensors."""

    def __init__(self, reference: Reference, inputs: Arrays, traced: Arrays) -> None:
        model = reference.model
        self._precision = model.precision
        computed = {name for node in model.nodes for name in node.output}
        names = [name for name in traced if name in computed]
        edges = [node.input[0] for node in model.nodes if _is_step_function(node)]
        edges = [name for name in edges if name in computed and name not in traced]
        own = Reference(reference.runtime, model, [*names, *edges, *model.outputs]).run(inputs)

        forced = {
            name: traced[name].astype(own[name].dtype)
            for name in names
            if traced[name].shape == own[name].shape
        }
        self._margins = {
            f"{_PREFIX}nudge/{name}": np.array(self._precision.kernel.absolute(own[name]), dtype)
            for name in edges
            if (dtype := own[name].dtype).kind == "f"
        }
        self._feeds = {**inputs, **{_PREFIX + name: value for name, value in forced.items()}}
        # The tensors that such a function has a part in, since the last traced ones.
        self._saturated: set[str] = set()
        self._stepped: set[str] = set()
        nodes = self._rewire(model.nodes, forced)
        self._reference = Reference(reference.runtime, model, [*names, *model.outputs], nodes)
        self.expected = self._run(self._feeds)

    def fault(self, name: str, actual: np.ndarray) -> Comparison | None:
        """How `actual` differs, if rounding within its own kernel does not account for it."""
        expected, kernel = self.expected[name], self._precision.kernel
        floor = SATURATION_ATOL if name in self._saturated else 0.0
        if actual.shape == expected.shape:
            rtol, atol = kernel.rtol, floor + kernel.absolute(expected)
            if not beyond(actual, expected, rtol, atol).any():
                return None
            floor += _NOISE_MARGIN * self._noise(name)
            if not beyond(actual, self._nearest(name, actual), rtol, atol + floor).any():
                return None
        return compare(name, actual, expected, Tolerance(kernel.rtol, kernel.share, floor))

    def _nearest(self, name: str, actual: np.ndarray) -> np.ndarray:
        """The closest to `actual` of the results that near-ties allow."""
        results = [each[name] for each in (self.expected, *self._nudged)]
        results = [each for each in results if each.shape == actual.shape]
        low, high = np.minimum.reduce(results), np.maximum.reduce(results)
        nearest = np.minimum(np.maximum(actual, low), high)
        return np.where(np.isfinite(nearest), nearest, self.expected[name])

    def _noise(self, name: str) -> float:
        """How much the last bits of its inputs move a result. It matters where terms cancel."""
        expected, changes = self.expected[name], [0.0]
        for jittered in self._jittered if expected.dtype.kind == "f" else ():
            if jittered[name].shape == expected.shape:
                with np.errstate(invalid="ignore"):
                    change = np.abs(jittered[name].astype(np.float64) - expected)
                if (finite := change[np.isfinite(change)]).size:
                    changes.append(float(np.median(finite)))
        # A step function's jump is not noise, and would excuse any error of that size.
        return 0.0 if name in self._stepped else max(changes)

    @functools.cached_property
    def _nudged(self) -> list[Arrays]:
        return [self._run(self._feeds, sign) for sign in (-1, 1) if self._margins]

    @functools.cached_property
    def _jittered(self) -> list[Arrays]:
        random = np.random.default_rng(0)
        reach = _JITTER_EPSILONS * self._precision.epsilon

        def jitter(array: np.ndarray) -> np.ndarray:
            if array.dtype.kind != "f":
                return array
            with np.errstate(over="ignore"):
                return np.array(
                    array * (1 + random.uniform(-reach, reach, array.shape)), array.dtype
                )

        return [self._run({n: jitter(a) for n, a in self._feeds.items()}) for _ in range(_JITTERS)]

    def _run(self, feeds: Arrays, nudge: int = 0) -> Arrays:
        nudges = {name: np.array(nudge * size, size.dtype) for name, size in self._margins.items()}
        return self._reference.run({**feeds, **nudges})

    def _rewire(self, originals: Sequence[onnx.NodeProto], forced: Arrays) -> list[onnx.NodeProto]:
        nodes = []
        for position, original in enumerate(originals):
            node = onnx.NodeProto()
            node.CopyFrom(original)
            node.input[:] = [_PREFIX + name if name in forced else name for name in node.input]
            if node.op_type in _SATURATING or self._saturated.intersection(node.input):
                self._saturated.update(filter(None, node.output))
            if _is_step_function(node) or self._stepped.intersection(node.input):
                self._stepped.update(filter(None, node.output))
            if (
                _is_step_function(node)
                and (by := f"{_PREFIX}nudge/{node.input[0]}") in self._margins
            ):
                nudged = f"{_PREFIX}nudged/{position}"
                nodes.append(onnx.helper.make_node("Add", [node.input[0], by], [nudged]))
                node.input[0] = nudged
            nodes.append(node)
        return nodes


def _is_step_function(node: onnx.NodeProto) -> bool:
    to_float = any(each.name == "to" and each.i in _FLOAT_TYPES for each in node.attribute)
    return node.op_type in _STEP_FUNCTIONS and not to_float
