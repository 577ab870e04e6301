"""Calibration data as a series of checked model inputs."""

import itertools
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.quantizing.stored_arrays import (
    CalibrationData,
    StoredArray,
    stored_groups,
)
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.dimensions import at_sizes, open_dimensions
from tvmdeploy.package.inputs import prepare_inputs
from tvmdeploy.sizes import OpenSize, Symbol

_log = logging.getLogger(__name__)

_Group = Mapping[str, StoredArray]


class Samples:
    """Each sample has one array that fits each input. Files are read at each pass."""

    def __init__(
        self, data: CalibrationData, specs: Sequence[TensorSpec], constant: Collection[str] = ()
    ) -> None:
        """Arrays for the `constant` tensors are expected, and not needed."""
        self._specs = specs
        self._groups: list[tuple[str, _Group, list[TensorSpec], int]] = []
        notes: dict[str, None] = {}
        for label, arrays in stored_groups(data):
            for group in _by_input(label, arrays, specs):
                sized = at_sizes(specs, _sizes_of(group, specs))
                self._groups.append((label, group, sized, _count(label, group, sized)))
                notes |= dict.fromkeys(_doubts(group, specs, constant))
        if not len(self):
            raise InputError("the calibration data has no samples. Give some typical inputs.")
        for note in notes:
            _log.warning("%s", note)

    def __len__(self) -> int:
        return sum(count for *_, count in self._groups)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for label, group, sized, count in self._groups:
            series = [_series(group[spec.name], spec, count) for spec in sized]
            for number, arrays in enumerate(zip(*series, strict=True)):
                yield self._checked(arrays, f"sample {number} of {label}")

    def _checked(self, arrays: Sequence[np.ndarray], label: str) -> dict[str, np.ndarray]:
        given = {spec.name: array for spec, array in zip(self._specs, arrays, strict=True)}
        for name, array in given.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(
                    f"{label} has {'NaN' if np.isnan(array).any() else 'infinity'} in {name!r}. "
                    "Remove the sample, or repair its preprocessing."
                )
        try:
            return prepare_inputs(self._specs, given, "zeros")
        except InputError as error:
            raise InputError(f"in {label}, {error}") from error


def _by_input(label: str, arrays: _Group, specs: Sequence[TensorSpec]) -> list[_Group]:
    missing = [spec.name for spec in specs if spec.name not in arrays]
    if not missing:
        return [arrays]
    if len(specs) == 1 and arrays and all(re.fullmatch(r"arr_\d+", name) for name in arrays):
        return [{specs[0].name: array} for array in arrays.values()]
    found = ", ".join(map(repr, itertools.islice(arrays, 8))) or "no arrays"
    raise InputError(
        f"{label} has no samples for the input {missing[0]!r}; it has {found}. "
        f"Name the arrays after the model's inputs: {'; '.join(map(str, specs))}."
    )


def _sizes_of(group: _Group, specs: Sequence[TensorSpec]) -> dict[str, int]:
    """The open dimensions of one sample, whose axes are the last ones of each array."""
    symbols, sizes = open_dimensions(specs), dict[str, int]()
    inner = {str(size) for spec in specs for size in spec.sizes[1:]}
    for spec in specs:
        for size, found in zip(spec.sizes[::-1], group[spec.name].shape[::-1], strict=False):
            if isinstance(size, OpenSize):
                sizes.setdefault(str(size), found)
    for name in (str(spec.sizes[0]) for spec in specs if spec.sizes[1:]):
        if name in symbols and name not in inner and _is_batch(symbols[name]):
            sizes[name] = max(int(symbols[name].low), 1)
    return {name: sizes.get(name, symbol.typical) for name, symbol in symbols.items()}


def _is_batch(symbol: Symbol) -> bool:
    return symbol.typical == max(symbol.low, 1) or "batch" in symbol.name.lower()


def _count(label: str, group: _Group, specs: Sequence[TensorSpec]) -> int:
    counts = {}
    for spec in specs:
        array = group[spec.name]
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{spec.name!r} in {label} has dtype {array.dtype}, which is not a real number. "
                f"Stack samples of one shape into an array of {spec.dtype}."
            )
        size = math.prod(array.shape)
        if size and not _fits(array.shape, spec.shape):
            raise InputError(
                f"{spec.name!r} in {label} has shape {list(array.shape)}, and the model takes "
                f"{list(spec.shape)}. {_shape_remedy(array.shape, spec.shape)}"
            )
        if math.prod(spec.shape):
            counts[spec.name] = -(-size // math.prod(spec.shape))
    if len(set(counts.values()) - {1}) > 1:
        listed = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
        raise InputError(
            f"{label} has different numbers of samples: {listed}. "
            "Give each input the same number, or one value that all samples share."
        )
    return min(set(counts.values()) - {1}, default=1)


def _fits(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether `given` is a stack of inputs, or of batches of any size, or one row of a batch."""
    if wanted in (given, given[1:]):
        return True
    if len(wanted) < 2:
        return len(given) == 1
    return wanted[1:] in (given, given[1:], given[2:])


def _shape_remedy(given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    row = wanted[1:] if len(wanted) > 1 else wanted
    remedy = f"Stack the samples as [{', '.join(['N', *map(str, row)])}]."
    if len(row) > 1 and sorted(given[-len(row) :]) == sorted(row):
        return f"The axes seem to be in another order. {remedy}"
    return remedy


def _doubts(group: _Group, specs: Sequence[TensorSpec], constant: Collection[str]) -> Iterator[str]:
    known = {*constant, *(spec.name for spec in specs)}
    for name in group:
        if name not in known:
            yield f"the calibration array {name!r} is not an input of the model, and is ignored"
    for spec in specs:
        if group[spec.name].dtype == np.uint8 and "float" in spec.dtype:
            yield (
                f"the calibration data for {spec.name!r} is uint8, and the model takes "
                f"{spec.dtype}. If your program scales its input, scale the samples likewise."
            )


def _series(array: StoredArray, spec: TensorSpec, count: int) -> Iterator[np.ndarray]:
    """A short batch is filled by repeating its rows, which leaves every range as it is."""
    size = math.prod(spec.shape)
    if not size or not count:
        return itertools.repeat(np.zeros(spec.shape, array.dtype), count)
    samples = (np.resize(piece, spec.shape) for piece in array.pieces(size))
    return itertools.repeat(next(samples), count) if math.prod(array.shape) <= size else samples
