"""What mod.json says: the package's methods, their variants, and what they share."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tvmdeploy.package.generation import Generation
from tvmdeploy.package.json_fields import json_key
from tvmdeploy.package.plan import DEVICE_TYPES, Plan
from tvmdeploy.package.sizes import DTYPES, UNBOUNDED, bounds
from tvmdeploy.sizes import Shape, Symbol, is_open

LIBRARY, GRAPH, PARAMS = "mod.so", "mod.json", "mod.params"
MEMBER_NAMES = (LIBRARY, GRAPH, PARAMS)
# A member only of the packages whose checksums list it.
PROGRAMS = "mod.programs"

MAIN = "main"
# The names in `Requirements.runner_features` whose part of the format this schema covers.
RUNNER_FEATURES = frozenset(["symbols", "state", "derived_weights", "delegates", "images"])


@dataclass(frozen=True)
class Length:
    """In format 1, the plan's head that holds the true extent of an output's axis."""

    head: int
    axis: int


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a method, or a block of state.

    `shape` holds the largest extents, or UNBOUNDED. With an open axis, `dims` has the true sizes.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    dims: Shape | None = field(default=None, repr=False)
    length: Length | None = field(default=None, repr=False)

    @staticmethod
    def of(name: str, dtype: str, shape: Shape) -> "TensorSpec":
        return TensorSpec(name, dtype, bounds(shape), shape if is_open(shape) else None)

    @property
    def sizes(self) -> Shape:
        return self.shape if self.dims is None else self.dims

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {list(self.sizes)}"

    def is_bounded(self, axis: int) -> bool:
        """Whether a run can find this axis shorter than `shape` says."""
        is_symbolic = self.dims is not None and not isinstance(self.dims[axis], int)
        return is_symbolic or (self.length is not None and self.length.axis == axis)


@dataclass(frozen=True)
class FrozenInput:
    """An input that was made constant. `hex` has its row-major bytes, unless they are many."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    sha256: str
    hex: str | None = None


@dataclass(frozen=True)
class PackageTarget:
    """The machine that a package was compiled for. Every variant needs its `cpu_features`."""

    description: str
    triple: str
    arch: str
    cpu_features: tuple[str, ...]

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class OpenClProgram:
    source: str
    options: str
    crc32: str
    extensions: tuple[str, ...] = ()

    @staticmethod
    def of(source: str, options: str, extensions: Iterable[str] = ()) -> "OpenClProgram":
        crc32 = f"{zlib.crc32(source.encode()):08x}"
        return OpenClProgram(source, options, crc32, tuple(extensions))


@dataclass(frozen=True)
class Requirements:
    """What a variant needs beyond the package's target."""

    cpu_features: tuple[str, ...] = ()
    opencl_extensions: tuple[str, ...] = ()
    runner_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Delegate:
    """A part of the model that another runtime runs."""

    name: str
    provider: str
    model: str  # the tensor of mod.params that holds that part, as bytes
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """One build of a method. A reader gives a function for its plan, which is decoded on use."""

    name: str = field(metadata=json_key("variant"))
    device: str
    plan_source: Plan | Callable[[], Plan] = field(compare=False, repr=False)
    requires: Requirements = field(default_factory=Requirements)
    opencl: OpenClProgram | None = field(default=None, repr=False)  # None for the manifest's
    delegates: tuple[Delegate, ...] = ()

    @functools.cached_property
    def plan(self) -> Plan:
        """In an opened package, raises InputError if the plan is damaged or too new."""
        return self.plan_source if isinstance(self.plan_source, Plan) else self.plan_source()

    @property
    def unknown_features(self) -> list[str]:
        """What it needs of a later release. Its plan cannot be decoded if there is any."""
        unknown = set(self.requires.runner_features) - RUNNER_FEATURES
        return sorted(unknown | ({self.device} - DEVICE_TYPES.keys()))


@dataclass(frozen=True)
class Method:
    """A named entry point. Its variants are in order of preference."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variants: tuple[Variant, ...]
    symbols: tuple[Symbol, ...] = ()

    def __post_init__(self) -> None:
        if not self.variants:
            raise ValueError(f"the method {self.name!r} has no plan")
        _check_unique("variants", self.variants)
        _check_unique("symbols", self.symbols)


@dataclass(frozen=True)
class Manifest:
    """The methods share mod.so, mod.params and `state`. The first one is the default."""

    target: PackageTarget
    methods: tuple[Method, ...]
    state: tuple[TensorSpec, ...] = ()
    weight_alignment: int = 64
    opencl: OpenClProgram | None = field(default=None, repr=False)
    generation: Generation | None = None
    # The runner reads none of the rest.
    producer: str = ""
    frozen_inputs: tuple[FrozenInput, ...] = ()
    checks: dict[str, str] = field(default_factory=dict)  # a way of `checks.py`, by variant
    # Reports, whose keys belong to the parts of the compiler that make them.
    placement: dict[str, Any] = field(default_factory=dict)
    precision: dict[str, Any] = field(default_factory=dict)
    quantization: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not self.methods:
            raise ValueError("there is no method")
        _check_unique("methods", self.methods)
        _check_unique("blocks of state", self.state)
        _check_specs(self.state)
        for method in self.methods:
            # A method that only a later release can run may have types that are unknown here.
            if method is self.methods[0] or not all(v.unknown_features for v in method.variants):
                _check_specs(method.inputs + method.outputs)


def _check_unique(what: str, items: Iterable[Variant | Symbol | Method | TensorSpec]) -> None:
    for name, count in Counter(item.name for item in items).items():
        if count > 1 or not name:
            raise ValueError(f"among the {what}, the name {name!r} is empty or listed twice")


def _check_specs(specs: Iterable[TensorSpec]) -> None:
    for spec in specs:
        has_axis = spec.length is None or 0 <= spec.length.axis < len(spec.shape)
        has_shape = len(spec.sizes) == len(spec.shape) and all(
            bound >= 0 or (bound == UNBOUNDED and is_open(size))
            for bound, size in zip(spec.shape, spec.sizes, strict=True)
        )
        if not (has_axis and has_shape and spec.dtype in DTYPES):
            raise ValueError(f"'{spec}' is not a valid tensor")
