"""Checking and completing inputs on the host, before anything is sent to a device."""

import logging
import math
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.extents import DimsLike, ShapesLike, checked_shapes, checked_sizes, show_shapes
from tvmdeploy.files import StrPath
from tvmdeploy.options import FILL_MODES, check_choice
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.dimensions import (
    at_sizes,
    check_stated,
    choose_sizes,
    open_dimensions,
    sizes_set_by,
)
from tvmdeploy.package.input_roles import FACTORS, counted_axis, is_few_floats, is_named_lengths
from tvmdeploy.package.npz import open_npz
from tvmdeploy.sizes import evaluate

# Kernels index a tensor with 32 bits.
_MOST_ELEMENTS = (1 << 31) - 1

_log = logging.getLogger(__name__)


def prepare_inputs(
    specs: Sequence[TensorSpec],
    given: Mapping[str, ArrayLike],
    fill_mode: str | None = None,
    sizes: Mapping[str, int] | None = None,
) -> dict[str, np.ndarray]:
    """One array per input, of its dtype and of a shape that it takes.

    `fill_mode` supplies those not given, with `sizes` for the dimensions that `given` leaves open.
    """
    check_names(specs, given)
    arrays = {}
    # Shapes come first, since an array in a file has not been read yet.
    sizes = choose_sizes(specs, input_shapes_of(given), sizes or {})
    for declared, spec in zip(specs, at_sizes(specs, sizes), strict=True):
        if math.prod(spec.shape) > _MOST_ELEMENTS:
            raise InputError(
                f"input {spec.name!r} of shape {list(spec.shape)} has more than {_MOST_ELEMENTS} "
                "elements. Use smaller sizes."
            )
        if spec.name in given:
            arrays[spec.name] = _convert(spec, given[spec.name])
        elif fill_mode is not None:
            _log.info("input %r was not given; fill mode %r supplies it", spec.name, fill_mode)
            is_guessed = fill_mode == "random" and sizes
            usual = _usual_value(declared, specs, sizes) if is_guessed else None
            arrays[spec.name] = _fill(spec, fill_mode, usual)
    if missing := [spec for spec in specs if spec.name not in arrays]:
        raise InputError(
            f"the inputs lack {'; '.join(map(str, missing))}. Give an array for each input, or "
            "ask for made-up values with --fill-mode (fill_mode in Python and in a suite)."
        )
    return arrays


def check_names(specs: Sequence[TensorSpec], given: Iterable[str]) -> None:
    names = {spec.name for spec in specs}
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"the model has no input named {' or '.join(map(repr, unknown))}. "
            f"Use its own input names: {'; '.join(map(str, specs)) or 'it has none'}."
        )


def stated_sizes(
    specs: Sequence[TensorSpec], input_shapes: ShapesLike | None, dims: DimsLike | None
) -> dict[str, int]:
    """The sizes that `--input-shapes` and `--dim` choose among those that a package takes."""
    shapes = {}
    for name, extents in checked_shapes(input_shapes).items():
        shapes[name] = [extent for extent in extents if isinstance(extent, int)]
        if len(shapes[name]) < len(extents):
            raise UsageError(
                f"the shape {show_shapes({name: extents})} is open, which only a model can be "
                "compiled for. Give a number for every axis."
            )
    check_names(specs, shapes)
    by_shape, by_name = sizes_set_by(specs, shapes), checked_sizes(dims)
    if differing := [name for name, size in by_name.items() if by_shape.get(name, size) != size]:
        raise UsageError(f"--input-shapes and --dim disagree on {differing[0]!r}. Keep one.")
    check_stated(open_dimensions(specs), by_name)
    return by_shape | by_name


def choose_fill_mode(fill_mode: str | None, inputs: object) -> str | None:
    """Giving no inputs is a way to measure, and giving only some may be a slip."""
    if fill_mode is None:
        return "random" if inputs is None else None
    check_choice("fill_mode", fill_mode, FILL_MODES)
    return fill_mode


def before_seeding(
    specs: Sequence[TensorSpec],
    given: Mapping[str, ArrayLike],
    fill_mode: str | None,
    sizes: Mapping[str, int] | None = None,
) -> Mapping[str, ArrayLike]:
    """For callers that draw the values of `random` themselves, to suit the model."""
    return given if fill_mode == "random" else prepare_inputs(specs, given, fill_mode, sizes)


def input_shapes_of(given: Mapping[str, ArrayLike]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, value in given.items():
        try:
            shapes[name] = np.shape(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"input {name!r} is not an array ({error}). Pass one.") from error
    return shapes


def _transfer_dtype(spec: TensorSpec) -> np.dtype:
    # npz has no bfloat16, so those travel as float32 and the runner rounds them.
    return np.dtype("float32" if spec.dtype == "bfloat16" else spec.dtype)


def _convert(spec: TensorSpec, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {spec.name!r} is not an array ({error}). Pass {spec}.") from error
    if array.dtype.name == "bfloat16" or (spec.dtype == "bfloat16" and array.dtype == "V2"):
        # numpy saves bfloat16 as two opaque bytes, which are the upper half of a float32.
        array = np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"input {spec.name!r} has dtype {array.dtype}, which is not a real number. "
            f"Convert it to {spec.dtype}."
        )
    dtype = _transfer_dtype(spec)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, order="C", copy=False)
    if converted is not array and not _keeps_values(array, converted):
        raise InputError(
            f"input {spec.name!r} is {array.dtype.name} with values that {spec.dtype} cannot hold. "
            f"Convert it to {spec.dtype} yourself."
        )
    return converted


def _keeps_values(original: np.ndarray, converted: np.ndarray) -> bool:
    """Floats may round but not overflow. Integers and booleans have to be exact."""
    if converted.dtype.kind == "f":
        return np.array_equal(np.isfinite(original), np.isfinite(converted))
    return np.array_equal(original, converted)


def _usual_value(
    spec: TensorSpec, specs: Sequence[TensorSpec], sizes: Mapping[str, int]
) -> float | None:
    """For an input that may decide how much an open model computes."""
    if is_named_lengths(spec) and (axis := counted_axis(spec, specs)):
        return min(evaluate(axis, sizes), np.iinfo(spec.dtype).max)
    return FACTORS[1] if spec.dims is None and is_few_floats(spec) else None


def _fill(spec: TensorSpec, fill_mode: str, usual: float | None) -> np.ndarray:
    dtype = _transfer_dtype(spec)
    if usual is not None:
        return np.full(spec.shape, usual, dtype)
    if fill_mode != "random":
        return np.full(spec.shape, {"zeros": 0, "ones": 1}[fill_mode], dtype)
    # Seeded by name, so that an input's values do not depend on which others were given.
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    if dtype.kind == "f":
        return np.asarray(random.uniform(-1, 1, spec.shape), dtype)
    if dtype.itemsize == 1:
        return np.asarray(random.integers(2 if dtype.kind == "b" else 128, size=spec.shape), dtype)
    # Wide integers are usually indices, and 0 is the only index that is always in range.
    return np.zeros(spec.shape, dtype)


def named_arrays(inputs: Mapping[str, ArrayLike] | StrPath | None) -> Mapping[str, ArrayLike]:
    if inputs is None:
        return {}
    if isinstance(inputs, Mapping):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return open_npz(inputs)
    raise UsageError(
        f"inputs is of type {type(inputs).__name__}. "
        "Pass a dict of arrays by input name, or the path of an npz file."
    )
