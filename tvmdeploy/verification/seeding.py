"""Seeded inputs that exercise a model, and that it accepts."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.package import TensorSpec
from tvmdeploy.package.dimensions import at_sizes
from tvmdeploy.package.input_roles import FACTORS
from tvmdeploy.package.inputs import prepare_inputs
from tvmdeploy.sizes import evaluate
from tvmdeploy.verification.bodies import has_loop, with_bounded_loops
from tvmdeploy.verification.input_uses import SMALL, Uses
from tvmdeploy.verification.model import Arrays, ReferenceModel
from tvmdeploy.verification.pieces import pieces
from tvmdeploy.verification.quantized import grid_of
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.undefined import count_undefined, partial_nodes

# Caps on the length of the ranges that the model suggests, for a limit that it does not show.
_MOST_INTEGERS = (2**63, 512, 64)
# The range of floats, and the range of integers where the model does not suggest one. Each is
# tamer than the one before: logarithms and roots need positive numbers, and indices small ones.
_RANGES = (
    ((-1.0, 1.0), None),
    ((0.1, 1.0), None),
    ((-1.0, 1.0), SMALL),
    ((0.1, 1.0), SMALL),
    ((-1.0, 1.0), (0, 2)),
    ((0.1, 1.0), (1, 2)),
    ((-1.0, 1.0), (0, 1)),
    ((0.001, 0.01), (0, 2)),
)
_MOST_FLIPS = 3
_LEAST_ZEROED_AXIS = 4


@dataclass(frozen=True)
class Seeded:
    inputs: Arrays
    outputs: Arrays  # the reference's
    sizes: dict[str, int]
    flaws: int  # the results that are not finite, and the arguments that ONNX leaves undefined


class Seeder:
    """Keeps one session of the reference for all sizes and values."""

    def __init__(self, reference: Reference) -> None:
        self.reference, model = reference, reference.model
        self._uses, self._partial = Uses(model), partial_nodes(model.nodes)
        self._watcher = reference
        if self._partial or has_loop(model.nodes):
            watched = [*model.outputs, *(node.input[0] for node in self._partial)]
            nodes = with_bounded_loops(model.nodes, model.weights)
            self._watcher = Reference(reference.runtime, model, watched, nodes)

    def complete(
        self, given: Mapping[str, ArrayLike], sizes: Mapping[str, int], number: int = 0
    ) -> Seeded:
        """`given` with seeded values for the other inputs. `sizes` has every open dimension.

        It takes the first values that have no flaws, or else those that come closest. Switches
        alternate with the case's `number`, so that both sides of a branch run.
        """
        model = self.reference.model
        if all(spec.name in given for spec in model.inputs):
            inputs = prepare_inputs(model.inputs, given)
            return Seeded(inputs, self.reference.run(inputs), dict(sizes), 0)
        return self._best(_candidates(model, self._uses, given, sizes, number), dict(sizes))

    def zeroed(self, seeded: Seeded) -> Seeded | None:
        """The same with regions of zeros, as padding and silence make.

        None if there is no room for any, or the model is not defined there.
        """
        zeroed = {
            name: _with_bands(array)
            for name, array in seeded.inputs.items()
            if (array.dtype.kind == "f" or array.dtype.name in ("uint8", "int16"))
            and max(array.shape, default=0) >= _LEAST_ZEROED_AXIS
            and not (_is_mask(name) or self._uses.divides(name) or self._uses.scales_a_size(name))
        }
        try:
            found = self._best([{**seeded.inputs, **zeroed}], seeded.sizes) if zeroed else None
        except CannotRunError:
            return None
        return None if found is None or found.flaws else found

    def _best(self, candidates: Iterable[Arrays], sizes: dict[str, int]) -> Seeded:
        best, refusals = None, []
        for inputs in candidates:
            try:
                tensors = self._watcher.run(inputs)
            except CannotRunError as refusal:
                refusals.append(refusal)
                continue
            outputs = {name: tensors[name] for name in self.reference.model.outputs}
            flaws = sum(int((~np.isfinite(each)).sum()) for each in outputs.values())
            flaws += sum(count_undefined(node, tensors[node.input[0]]) for node in self._partial)
            if best is None or flaws < best.flaws:
                best = Seeded(inputs, outputs, sizes, flaws)
            if not flaws:
                break
        if best is None:
            raise refusals[0]
        return best


def _with_bands(array: np.ndarray) -> np.ndarray:
    """One across each long axis, so that any layout has places that are zero in all channels."""
    result = array.copy()
    for axis, length in enumerate(array.shape):
        if length >= _LEAST_ZEROED_AXIS:
            # It starts at an odd place, and so inside a kernel's tile.
            start = length // 4 | 1
            np.moveaxis(result, axis, 0)[start : start + 2 * (length + 1) // 5] = 0
    return result


def _candidates(
    model: ReferenceModel,
    uses: Uses,
    given: Mapping[str, ArrayLike],
    sizes: Mapping[str, int],
    number: int,
) -> Iterator[Arrays]:
    missing = [spec for spec in at_sizes(model.inputs, sizes) if spec.name not in given]
    suggested = {spec.name: uses.integer_range(spec) for spec in missing if "int" in spec.dtype}
    lengths = {name: evaluate(n, sizes) for name in suggested if (n := uses.axis_counted_by(name))}
    factors = {spec.name for spec in missing if uses.scales_a_size(spec.name)}
    switches = [spec.name for spec in missing if spec.dtype == "bool" and set(spec.shape) <= {1}]
    flips = [[], *([name] for name in switches[:_MOST_FLIPS]), switches]
    has_floats, tried = any("float" in spec.dtype for spec in missing), []
    for (floats, tame), most, flipped in itertools.product(_RANGES, _MOST_INTEGERS, flips):
        integers = {
            name: tame or (low, min(high, max(low, 0) + most))
            for name, (low, high) in suggested.items()
        }
        # Masks keep their pattern until the integers are tamer than any that a model suggests.
        masks = tame in (None, SMALL) or not suggested
        if (choice := (has_floats and floats, integers, masks, flipped)) in tried:
            continue
        tried.append(choice)
        is_first, seeded = floats == _RANGES[0][0], {}
        for spec in missing:
            if spec.name in lengths and masks:
                seeded[spec.name] = _lengths(spec, lengths[spec.name])
            elif spec.name in factors:
                seeded[spec.name] = _seeded(spec, FACTORS if is_first else (1, 1))
            elif _is_mask(spec.name) and (masks or "float" in spec.dtype):
                seeded[spec.name] = _padding_mask(spec.shape)
            elif spec.name in switches:
                seeded[spec.name] = (_seeded(spec, floats) + number + (spec.name in flipped)) % 2
            elif "float" in spec.dtype and is_first:
                calibrated = _calibrated_range(model, uses, spec.name)
                seeded[spec.name] = _seeded(spec, calibrated or floats)
            else:
                seeded[spec.name] = _seeded(spec, integers.get(spec.name, floats))
        yield prepare_inputs(model.inputs, {**seeded, **given})


def _lengths(spec: TensorSpec, longest: int) -> np.ndarray:
    """The first sequence fills its tensor, as the longest of a batch does."""
    longest = min(longest, np.iinfo(spec.dtype).max)
    values = _seeded(spec, (longest - longest // 2, longest + 1))
    values.flat[:1] = longest
    return values


def _seeded(spec: TensorSpec, ends: tuple[float, float]) -> np.ndarray:
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    if "float" in spec.dtype:
        values = np.empty(spec.shape, spec.dtype.replace("bfloat16", "float32"))
        for (piece,) in pieces(values):
            piece[...] = random.uniform(*ends, piece.size)
        return values
    if spec.dtype == "bool":
        return np.asarray(random.integers(2, size=spec.shape))
    low, high = map(int, ends)
    values = np.asarray(random.integers(low, high, spec.shape))
    if values.size and high > SMALL[1]:  # a lone position would else seldom be a late one
        values.flat[-1] = high - 1
    return values


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _calibrated_range(model: ReferenceModel, uses: Uses, name: str) -> tuple[float, float] | None:
    """The middle third of what a quantized input can hold, since its ends are those of outliers."""
    for node, position in uses.of(name):
        grid = grid_of(node, model.weights) if node.op_type == "QuantizeLinear" else None
        if grid and position == 0 and np.isfinite(grid.range).all():
            low, high = grid.range
            return (2 * low + high) / 3, (low + 2 * high) / 3
    return None


def _padding_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Ones, then a quarter of zeros, as for a sequence that is shorter than its tensor."""
    mask = np.ones(shape, np.uint8)
    if shape:
        mask[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask
