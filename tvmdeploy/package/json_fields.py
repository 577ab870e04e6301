"""Converts the schema's records to and from JSON values, as their type annotations say.

A dataclass is an object, and a tuple or a named tuple is a list. A field that has its default
value is left out. Keys that no field has are ignored. Open sizes are read through a `SizeReader`,
and left in the result for a `SizeWriter`.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from tvmdeploy.package.sizes import INT64, SizeReader
from tvmdeploy.sizes import OpenSize

_T = TypeVar("_T")
_NO_SIZES = SizeReader()


class _Field(NamedTuple):
    name: str
    key: str
    annotation: Any
    default: Any


def json_key(key: str) -> dict[str, str]:
    """The `metadata` of a field whose key in the file is not its name."""
    return {"key": key}


def to_json(value: Any, *, without: tuple[str, ...] = ()) -> Any:
    """`without` names the fields of a dataclass that the caller stores elsewhere."""
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    kind: type = type(value)
    return {
        field.key: to_json(item)
        for field in _fields(kind)
        if field.name not in without and (item := getattr(value, field.name)) != field.default
    }


def from_json(
    kind: type[_T], entry: Mapping[str, Any], sizes: SizeReader = _NO_SIZES, /, **given: Any
) -> _T:
    """The dataclass `kind`, with the fields that are not `given` read from `entry`."""
    for name, key, annotation, default in _fields(typing.cast(type, kind)):
        if name not in given and (key in entry or default is dataclasses.MISSING):
            given[name] = read(entry, key, annotation, sizes)
    return kind(**given)


def read(
    parent: Mapping[str, Any], key: str, annotation: Any, sizes: SizeReader = _NO_SIZES
) -> Any:
    """Raises ValueError, naming the key, if its value does not fit the annotation."""
    return _convert(parent.get(key), annotation, key, sizes)


def _convert(value: Any, annotation: Any, key: str, sizes: SizeReader) -> Any:
    if annotation is Any:
        return value
    choices = _choices(annotation)
    if type(value) not in choices:
        raise ValueError(f"'{key}' is missing or has the wrong type")
    kind, arguments = choices[type(value)]
    if kind is OpenSize:
        return sizes.read(value)
    if kind is int and value not in INT64:
        raise ValueError(f"'{key}' is out of range")
    if kind is str and not value.isascii():
        value.encode()  # JSON can spell a lone surrogate, which cannot be printed.
    if kind is dict:
        return {
            _convert(name, str, key, sizes): _convert(item, arguments[1], name, sizes)
            for name, item in value.items()
        }
    if kind is tuple:
        return tuple([_convert(item, arguments[0], key, sizes) for item in value])
    if isinstance(value, list):
        if len(value) != len(arguments):
            raise ValueError(f"'{key}' has a list of {len(value)} items, not {len(arguments)}")
        return kind(*(_convert(*pair, key, sizes) for pair in zip(value, arguments, strict=True)))
    return from_json(kind, value, sizes) if isinstance(value, dict) else value


@functools.cache
def _choices(annotation: Any) -> dict[type, tuple[Any, tuple[Any, ...]]]:
    """For each JSON type that `annotation` allows: the class to make, and its items' types."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (types.UnionType, typing.Union):
        return {json: choice for each in arguments for json, choice in _choices(each).items()}
    if kind is OpenSize:
        return {str: (kind, ()), list: (kind, ())}
    if dataclasses.is_dataclass(kind):
        return {dict: (kind, ())}
    if issubclass(kind, tuple):
        return {list: (kind, arguments or tuple(typing.get_type_hints(kind).values()))}
    return {kind: (kind, arguments)}


@functools.cache
def _fields(kind: Any) -> list[_Field]:
    return [
        _Field(
            each.name,
            each.metadata.get("key", each.name),
            each.type,
            each.default if each.default_factory is dataclasses.MISSING else each.default_factory(),
        )
        for each in dataclasses.fields(kind)
    ]
