"""What a user may say of a dimension: a number, a range such as 1..512, or that it stays open."""

import operator
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from tvmdeploy.errors import UsageError

Extent = int | range | None  # None is open, and a range up to NO_LIMIT has no upper limit
ShapesLike = Mapping[str, Sequence[Extent | str]]
DimsLike = Mapping[str, int | range | str]

NO_LIMIT = sys.maxsize
_MOST_DIGITS = 18
_NUMBER = rf"[0-9]{{1,{_MOST_DIGITS}}}"
_SPELLINGS = "a number, a range such as 1..512 or 8.., or ?"


def extent_of(given: object) -> Extent:
    """The one form of all that mean the same. Raises ValueError with the end of a sentence."""
    if isinstance(given, str):
        given = _parse(given.strip())
    if isinstance(given, range):
        if given.step != 1 or not 0 <= given.start < given.stop:
            raise ValueError("is an empty range, or has a step or a negative size")
        is_single = given.stop - given.start == 1
        return given.start if is_single else range(given.start, min(given.stop, NO_LIMIT))
    try:
        number = -1 if given is None else operator.index(given)  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(f"is not {_SPELLINGS}") from None
    if number < -1:
        raise ValueError("is negative")
    # tvmc and TensorFlow write -1 for an open dimension.
    return None if number == -1 else number


def _parse(text: str) -> Extent:
    if text == "?":
        return None
    if re.fullmatch(rf"-?{_NUMBER}", text):
        return int(text)
    if not (ends := re.fullmatch(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})?", text)):
        raise ValueError(f"is not {_SPELLINGS}")
    return range(int(ends[1]), int(ends[2]) + 1 if ends[2] else NO_LIMIT)


def show_extent(extent: Extent) -> str:
    if isinstance(extent, range):
        return f"{extent.start}..{'' if extent.stop == NO_LIMIT else extent.stop - 1}"
    return "?" if extent is None else str(extent)


def show_shapes(shapes: Mapping[str, Iterable[Extent]]) -> str:
    """As `--input-shapes` takes them."""
    return " ".join(f"{name}:[{','.join(map(show_extent, each))}]" for name, each in shapes.items())


def show_dims(dims: Mapping[str, Extent]) -> str:
    return ", ".join(f"{name}={show_extent(extent)}" for name, extent in dims.items())


def checked_shapes(shapes: ShapesLike | None) -> dict[str, tuple[Extent, ...]]:
    checked = {}
    for name, shape in _items("input_shapes", shapes, '{"x": (1, "1..512")}'):
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise UsageError(f"the shape of {name!r} is {shape!r}. Give a list of dimensions.")
        checked[name] = tuple(_checked(each, f"dimension {each!r} of {name!r}") for each in shape)
    return checked


def checked_dims(dims: DimsLike | None) -> dict[str, int | range]:
    """Without those that are said to stay open, which they do anyway."""
    given = _items("dims", dims, '{"batch": 1, "length": "1..512"}')
    extents = {name: _checked(each, f"the size {each!r} for {name!r}") for name, each in given}
    return {name: extent for name, extent in extents.items() if extent is not None}


def checked_sizes(dims: DimsLike | None, flag: str = "--dim") -> dict[str, int]:
    """For the flags that only choose among the sizes that are compiled for."""
    sizes = {}
    for name, extent in checked_dims(dims).items():
        if isinstance(extent, range):
            raise UsageError(
                f"{flag} {name}={show_extent(extent)} is a range, which only a model can be "
                "compiled for. Give one size."
            )
        sizes[name] = extent
    return sizes


def _items(keyword: str, given: object, example: str) -> list[tuple[str, object]]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{keyword} is {given!r}. Give a dict such as {example}.")
    return list((given or {}).items())


def _checked(given: object, subject: str) -> Extent:
    try:
        return extent_of(given)
    except ValueError as error:
        raise UsageError(f"{subject} {error}. Write it as 224, '1..512' or '?'.") from None
