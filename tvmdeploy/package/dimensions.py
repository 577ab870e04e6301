"""The sizes that a run gives to a method's open dimensions."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.package.manifest import TensorSpec
from tvmdeploy.sizes import OpenSize, Symbol, evaluate

_log = logging.getLogger(__name__)


def open_dimensions(inputs: Iterable[TensorSpec]) -> dict[str, Symbol]:
    """The symbols that the inputs' shapes set, by name."""
    found = (size.symbol for spec in inputs for size in spec.sizes if isinstance(size, OpenSize))
    return {symbol.name: symbol for symbol in found if symbol}


def show_range(symbol: Symbol) -> str:
    return f"{symbol.low}..{'' if math.isinf(symbol.high) else symbol.high}"


def sizes_set_by(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Raises InputError unless each shape fits its input, and they agree on what they share."""
    sizes: dict[str, int] = {}
    setters: dict[str, str] = {}
    for spec in (each for each in inputs if each.name in shapes):
        shape = shapes[spec.name]
        _check_fixed_axes(spec, shape)
        for axis, (size, found) in enumerate(zip(spec.sizes, shape, strict=True)):
            if not (isinstance(size, OpenSize) and (symbol := size.symbol)):
                continue
            place = f"axis {axis} of input {spec.name!r}"
            if not symbol.low <= found <= symbol.high:
                raise InputError(
                    f"{place} has the size {found}, and the package takes {show_range(symbol)} "
                    f"for the dimension {symbol.name!r}. {_out_of_range_remedy(symbol)}"
                )
            if sizes.setdefault(symbol.name, found) != found:
                raise InputError(
                    f"{place} has the size {found}, and {setters[symbol.name]} has "
                    f"{sizes[symbol.name]}, but both are the dimension {symbol.name!r}. "
                    "Give them the same size."
                )
            setters.setdefault(symbol.name, place)
    return sizes


def choose_sizes(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]], stated: Mapping[str, int]
) -> dict[str, int]:
    """A size for every open dimension: from `shapes`, or else as `stated`, or else typical."""
    symbols, given = open_dimensions(inputs), sizes_set_by(inputs, shapes)
    check_stated(symbols, stated)
    typical = {name: symbol.typical for name, symbol in symbols.items()}
    return typical | still_open(stated, given) | given


def still_open(stated: Mapping[str, int], given: Mapping[str, int]) -> dict[str, int]:
    """The `stated` sizes of the dimensions that the `given` inputs leave open."""
    for name, size in stated.items():
        if given.get(name, size) != size:
            _log.warning(
                "the inputs make %s %d, so --dim %s=%d is unused", name, given[name], name, size
            )
    return {name: size for name, size in stated.items() if name not in given}


def check_stated(
    symbols: Mapping[str, Symbol],
    stated: Mapping[str, int],
    flag: str = "--dim",
    owner: str = "package",
) -> None:
    for name, size in stated.items():
        if name not in symbols:
            known = ", ".join(map(repr, symbols))
            remedy = (
                f"Choose among {known} for {flag}."
                if known
                else f"Its shapes are fixed: leave out {flag}."
            )
            raise UsageError(f"the {owner} has no open dimension named {name!r}. {remedy}")
        if not (symbol := symbols[name]).low <= size <= symbol.high:
            raise InputError(
                f"{flag} {name}={size} is outside the {owner}'s range {show_range(symbol)} for the "
                f"dimension {name!r}. {_out_of_range_remedy(symbol)}"
            )


def at_sizes(inputs: Iterable[TensorSpec], sizes: Mapping[str, int]) -> list[TensorSpec]:
    return [
        TensorSpec(spec.name, spec.dtype, tuple(evaluate(size, sizes) for size in spec.sizes))
        for spec in inputs
    ]


def _out_of_range_remedy(symbol: Symbol) -> str:
    return f"Keep within that, or compile again with --dim {symbol.name}=LOW..HIGH."


def _check_fixed_axes(spec: TensorSpec, shape: Sequence[int]) -> None:
    pairs = enumerate(zip(spec.sizes, shape, strict=False))
    wrong = [axis for axis, (size, found) in pairs if isinstance(size, int) and size != found]
    if len(shape) == len(spec.shape) and not wrong:
        return
    if spec.dims is None:
        detail = ""
    elif len(shape) != len(spec.shape):
        detail = f", of rank {len(spec.shape)}"
    else:
        detail = f", whose axis {wrong[0]} is fixed"
    raise InputError(
        f"input {spec.name!r} has shape {list(shape)}, and the package takes "
        f"{list(spec.sizes)}{detail}. Reshape it, or compile again with --input-shapes."
    )
