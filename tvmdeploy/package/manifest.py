"""The part of mod.json that the host needs. The runner validates the plan itself."""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

FORMAT_VERSION = 1
LIBRARY, GRAPH, PARAMS = "mod.so", "mod.json", "mod.params"
MEMBER_NAMES = (LIBRARY, GRAPH, PARAMS)
# A member only of the packages whose checksums list it.
PROGRAMS = "mod.programs"

DTYPES = frozenset(
    ["bool", "float16", "bfloat16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the model."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {list(self.shape)}"


@dataclass(frozen=True)
class PackageTarget:
    """The machine that a package was compiled for."""

    description: str
    triple: str
    arch: str
    cpu_features: tuple[str, ...]

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class Checksum:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    target: PackageTarget
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    plans: tuple[str, ...]
    checksums: dict[str, Checksum]


def parse_manifest(metadata: dict[str, Any]) -> Manifest:
    """Raises ValueError, naming the field, if `metadata` is malformed."""
    target = _field(metadata, "target", dict)
    checksums = _field(metadata, "checksums", dict)
    listed = (LIBRARY, PARAMS, PROGRAMS) if PROGRAMS in checksums else (LIBRARY, PARAMS)
    return Manifest(
        target=PackageTarget(
            description=_field(target, "description", str),
            triple=_field(target, "triple", str),
            arch=_field(target, "arch", str),
            cpu_features=_items(target, "cpu_features", str),
        ),
        inputs=tuple(_tensor(item) for item in _items(metadata, "inputs", dict)),
        outputs=tuple(_tensor(item) for item in _items(metadata, "outputs", dict)),
        plans=tuple(_field(plan, "device", str) for plan in _items(metadata, "plans", dict)),
        checksums={name: _checksum(_field(checksums, name, dict)) for name in listed},
    )


def _tensor(item: dict[str, Any]) -> TensorSpec:
    spec = TensorSpec(
        _field(item, "name", str), _field(item, "dtype", str), _items(item, "shape", int)
    )
    if spec.dtype not in DTYPES or any(extent < 0 for extent in spec.shape):
        raise ValueError(f"'{spec}' is not a valid tensor")
    return spec


def _checksum(item: dict[str, Any]) -> Checksum:
    checksum = Checksum(_field(item, "bytes", int), _field(item, "sha256", str))
    # The digest becomes a file name on the device.
    if not re.fullmatch("[0-9a-f]{64}", checksum.sha256):
        raise ValueError("'sha256' is not 64 hex digits")
    return checksum


def _field(parent: dict[str, Any], key: str, kind: type[_T]) -> _T:
    value = parent.get(key)
    if not isinstance(value, kind):
        raise ValueError(f"'{key}' is missing or is not of type {kind.__name__}")
    return value


def _items(parent: dict[str, Any], key: str, kind: type[_T]) -> tuple[_T, ...]:
    items = _field(parent, key, list)
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(f"'{key}' has an item that is not of type {kind.__name__}")
    return tuple(items)
