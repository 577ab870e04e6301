"""Has the reference compute each kernel's result from the package's own intermediate tensors.

An error then shows in the kernel that makes it and in no other, and rounding cannot build up.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from tvmdeploy.frontend.onnx_order import all_nodes, names_read
from tvmdeploy.verification.bodies import constants_of, copy_of, rename_reads
from tvmdeploy.verification.comparison import (
    Comparison,
    beyond,
    compare,
    distance,
    rms,
    squeezed_like,
)
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.quantized import QUANTIZERS, RESULT_SCALES, operand, with_signedness
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.sensitive import MIXING, SATURATING, THRESHOLDS, is_step_function
from tvmdeploy.verification.tolerance import RESULT_SCALE_RTOL, SATURATION_ATOL, Tolerance
from tvmdeploy.verification.variations import Variations, nudges

_NOISE_MARGIN, _SCATTER_MARGIN = 8, 3
_LEAST_AVERAGED = 256
_PREFIX = "tvmdeploy.verify/"


class Replay:
    """`traced` has the package's values of some of the model's tensors."""

    def __init__(self, reference: Reference, inputs: Arrays, traced: Arrays) -> None:
        model = reference.model
        self._precision, self._exact = model.precision, model.exact
        self._squeezes = model.squeezes_open_axes
        computed = {name for node in model.nodes for name in node.output}
        names = [name for node in model.nodes for name in node.output if name in traced]
        steps = (node for node in model.nodes if is_step_function(node))
        edges = [node.input[0] for node in steps if model.exact.isdisjoint(node.output)]
        edges = [name for name in edges if name in computed and name not in traced]
        own = Reference(reference.runtime, model, [*names, *edges, *model.outputs]).run(inputs)
        self.unforced = {name: own[name] for name in names}
        traced = {name: self.in_own_rank(name, traced[name]) for name in names}
        # Quantizing may multiply by the reciprocal, so it has near-ties even on the same floats.
        known = {**inputs, **own}
        edges += [
            n.input[0] for n in model.nodes if n.op_type in QUANTIZERS and n.input[0] in known
        ]

        self._margins = {
            f"{_PREFIX}nudge/{name}": np.array(self._precision.kernel.absolute(known[name]), dtype)
            for name in dict.fromkeys(edges)
            if (dtype := known[name].dtype).kind == "f"
        }
        for node in model.nodes:
            if (at := RESULT_SCALES.get(node.op_type)) is not None:
                name = operand(node, at)
                if (scale := model.weights.get(name, inputs.get(name))) is not None:
                    # A smaller scale gives a larger result.
                    margin = np.array(-RESULT_SCALE_RTOL * scale, scale.dtype)
                    self._margins[f"{_PREFIX}nudge/{name}"] = margin
        weights = {**model.weights, **constants_of(model.nodes), **known}
        for node in model.nodes:
            if (at := THRESHOLDS.get(node.op_type)) and (name := operand(node, at)) in weights:
                # A threshold has to stay between 0 and 1.
                room = np.minimum(weights[name], 1 - weights[name])
                self._margins[f"{_PREFIX}nudge/{name}"] = np.array(
                    room * self._precision.kernel.rtol
                )

        resized = [name for name in names if traced[name].shape != own[name].shape]
        if model.is_open and resized:
            # After a near-tie has changed a size, the package's tensors still fit each other.
            with contextlib.suppress(CannotRunError):
                self._force(reference, inputs, traced, names)
                return
            resized = names[names.index(resized[0]) :]
        self._force(reference, inputs, traced, [name for name in names if name not in resized])

    def _force(
        self, reference: Reference, inputs: Arrays, traced: Arrays, names: Sequence[str]
    ) -> None:
        """Have the nodes read these of the traced tensors in place of the reference's own."""
        model, dtypes = reference.model, {name: self.unforced[name].dtype for name in names}
        forced = {
            n: with_signedness(traced[n], dtype).astype(dtype, copy=False)
            for n, dtype in dtypes.items()
        }
        self._feeds = {**inputs, **{_PREFIX + name: value for name, value in forced.items()}}
        # The tensors that such a function has a part in, since the last traced ones.
        self._saturated: set[str] = set()
        self._stepped: set[str] = set()
        self._quantized: set[str] = set()
        self._scattered: set[str] = set()  # mixed after quantizing
        nodes = self._rewire(model.nodes, forced)
        results = [*self.unforced, *model.outputs]
        self._reference = Reference(reference.runtime, model, results, nodes)
        self.expected = self._reference.run(self._feeds | nudges(self._margins, 0))
        self._last: Variations | None = None

    def in_own_rank(self, name: str, traced: np.ndarray) -> np.ndarray:
        return squeezed_like(traced, self.unforced[name]) if self._squeezes else traced

    def fault(self, name: str, actual: np.ndarray) -> Comparison | None:
        """How `actual` differs, if rounding within its own kernel does not account for it."""
        expected, kernel = self.expected[name], self._precision.kernel
        actual = with_signedness(actual, expected.dtype)
        floor = SATURATION_ATOL if name in self._saturated else 0.0
        if actual.shape == expected.shape:
            if limit := self._exceeded_rms(name, actual, floor):
                return compare(name, actual, expected, Tolerance(0, 0, limit))
            rtol, atol = kernel.rtol, floor + kernel.absolute(expected)
            if not beyond(actual, expected, rtol, atol).any():
                return None
            floor += _NOISE_MARGIN * self._noise(name)
            nearest = self._nearest(name, actual)
            if not (wrong := beyond(actual, nearest, rtol, atol + floor)).any():
                return None
            if name in self._scattered and self._is_scatter(name, actual):
                return None
            # One rounding that flips in a quantized kernel moves whole rows, and would excuse them.
            if name not in self._quantized:
                left = self._varied(name).movement.exceeded(name, distance(actual, nearest), wrong)
                if left is not None and not left.any():
                    return None
        if self._is_near_tie(name, actual, floor):
            return None
        return compare(name, actual, expected, Tolerance(kernel.rtol, kernel.share, floor))

    def _is_near_tie(self, name: str, actual: np.ndarray, floor: float) -> bool:
        """Whether `actual` has another size than expected, and rounding may give it that one."""
        if actual.shape == self.expected[name].shape or not self._reference.model.is_open:
            return False
        allowed = replace(self._precision.kernel, atol=floor)
        varied = self._varied(name)
        is_nudged = any(compare(name, actual, each, allowed).matches for each in varied.nudged)
        return is_nudged or varied.movement.allows_size(name)

    def residue(self, name: str, actual: np.ndarray) -> np.ndarray | None:
        """The errors that pass only because other elements of the tensor are large, if any."""
        expected = self.expected[name]
        if expected.dtype.kind != "f" or actual.shape != expected.shape:
            return None
        floor = max(SATURATION_ATOL * (name in self._saturated), self._precision.tiny)
        nearest = self._nearest(name, actual)
        wrong = beyond(actual, nearest, self._precision.kernel.rtol, floor)
        errors = distance(actual, nearest)
        wrong &= np.isfinite(errors)
        left = self._varied(name).movement.exceeded(name, errors, wrong) if wrong.any() else None
        if left is None:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            residue = np.where(left, actual - nearest, 0).astype(expected.dtype)
        return residue if residue.any() else None

    def _nearest(self, name: str, actual: np.ndarray) -> np.ndarray:
        """The closest to `actual` of the results that near-ties allow."""
        results = [self.expected[name], *self._varied(name).nudged]
        results = [each for each in results if each.shape == actual.shape]
        low, high = np.minimum.reduce(results), np.maximum.reduce(results)
        nearest = np.minimum(np.maximum(actual, low), high)
        return np.where(np.isfinite(nearest), nearest, self.expected[name])

    def _exceeded_rms(self, name: str, actual: np.ndarray, floor: float) -> float | None:
        """The bound on the RMS error, if there is one and `actual` is beyond it."""
        expected, share = self.expected[name], self._precision.kernel_rms
        is_smooth = expected.dtype.kind == "f" and name not in self._stepped
        if share == np.inf or not is_smooth or expected.size < _LEAST_AVERAGED:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            error, limit = rms(actual - expected), floor + share * rms(expected)
            if error > limit:  # terms may cancel
                limit += max((rms(each - expected) for each in self._jittered(name)), default=0)
        return limit if error > limit else None

    def _is_scatter(self, name: str, actual: np.ndarray) -> bool:
        """Whether the error is like the one that near-ties cause, in RMS and at its largest."""
        expected = self.expected[name].astype(np.float64)
        with np.errstate(invalid="ignore"):
            errors = [
                np.where(each == expected, 0, np.abs(each - expected))
                for each in (actual, *self._varied(name).nudged)
                if each.shape == expected.shape
            ]
        sizes = np.array([(rms(each), each.max(initial=0)) for each in errors])
        limits = _SCATTER_MARGIN * sizes[1:].max(axis=0, initial=0)
        return bool((sizes[0] <= limits).all() and np.isfinite(limits).all())

    def _noise(self, name: str) -> float:
        """How much the last bits of its inputs move a result. It matters where terms cancel."""
        expected, changes = self.expected[name], [0.0]
        # A step function's jump is not noise, and would excuse any error of that size.
        if expected.dtype.kind != "f" or name in self._stepped:
            return 0.0
        for jittered in self._jittered(name):
            with np.errstate(invalid="ignore"):
                change = np.abs(jittered.astype(np.float64) - expected)
            if (finite := change[np.isfinite(change)]).size:
                changes.append(float(np.median(finite)))
        return max(changes)

    def _varied(self, name: str) -> Variations:
        """Only the last tensor's are kept, since tensors are judged one after another."""
        if self._last is None or self._last.name != name:
            expected = self.expected[name]
            self._last = Variations(self._reference, name, expected, self._feeds, self._margins)
        return self._last

    def _jittered(self, name: str) -> list[np.ndarray]:
        exact = [*self._exact, *(_PREFIX + each for each in self._exact)]
        shape = self.expected[name].shape
        return [each for each in self._varied(name).jittered(exact) if each.shape == shape]

    def _rewire(self, originals: Sequence[onnx.NodeProto], forced: Arrays) -> list[onnx.NodeProto]:
        nodes, renamed = [], {name: _PREFIX + name for name in forced}
        for position, original in enumerate(originals):
            node = copy_of(original)
            rename_reads(node, renamed)
            kind = node.op_type
            is_step = is_step_function(node) or kind in RESULT_SCALES or kind in THRESHOLDS
            saturates = any(inner.op_type in SATURATING for inner in all_nodes([node]))
            is_rounded = kind in QUANTIZERS or not self._quantized.isdisjoint(node.input)
            for tensors, starts in (
                (self._saturated, saturates),
                (self._stepped, is_step),
                (self._quantized, kind in QUANTIZERS or kind in RESULT_SCALES),
                (self._scattered, kind in MIXING and is_rounded),
            ):
                if starts or tensors.intersection(names_read(node)):
                    tensors.update(filter(None, node.output))
            at = RESULT_SCALES.get(kind, THRESHOLDS.get(kind, 0))
            is_step &= self._exact.isdisjoint(node.output)
            if is_step and (by := f"{_PREFIX}nudge/{operand(original, at)}") in self._margins:
                nudged = f"{_PREFIX}nudged/{position}"
                nodes.append(onnx.helper.make_node("Add", [node.input[at], by], [nudged]))
                node.input[at] = nudged
            nodes.append(node)
        return nodes
