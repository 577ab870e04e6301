"""The option records that several verbs share. Each field is named as its public keyword is.

The others are `compiler.precision.Precision`, `execution.access.DeviceAccess` and
`execution.rtvm.RunnerOptions`, which lie beside the code that reads them. A record gives equal
spellings of a value one form, so that they share an entry of the compile cache.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from tvmdeploy.compiler.pass_names import MAX_OPT_LEVEL, disabled_passes
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.compiler.target_tags import find_tag
from tvmdeploy.errors import UsageError
from tvmdeploy.extents import DimsLike, ShapesLike, checked_dims, checked_shapes
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.options import DEFAULT_TIMEOUT_S, check_timeout
from tvmdeploy.package.inputs import choose_fill_mode, input_shapes_of
from tvmdeploy.toolchain.link import CrossCompiler, find_cross_compiler
from tvmdeploy.toolchain.target import Target, parse_target
from tvmdeploy.toolchain.target_syntax import TargetLike

if TYPE_CHECKING:
    from tvmdeploy.frontend.source import ModelSource
    from tvmdeploy.rpc import Farm

ArraysOrFile = Mapping[str, ArrayLike] | StrPath


@dataclass(frozen=True)
class ModelOptions:
    """A model file, and how to read it."""

    model: StrPath
    input_shapes: ShapesLike | None = None
    input_values: ArraysOrFile | None = None
    outputs: Sequence[str] | None = None
    model_format: str | None = None
    accept_conversion: bool = False
    calibration: CalibrationData | None = None
    dims: DimsLike | None = None
    context: int | None = None  # for a model that generates tokens

    def __post_init__(self) -> None:
        if self.context is not None and not (isinstance(self.context, int) and self.context > 1):
            raise UsageError(f"the context is {self.context!r}. Give a number of tokens, from 2.")
        object.__setattr__(self, "input_shapes", checked_shapes(self.input_shapes) or None)
        object.__setattr__(self, "dims", dict(sorted(checked_dims(self.dims).items())) or None)

    def with_shapes_of(self, arrays: Mapping[str, ArrayLike]) -> Self:
        """Fix the shapes that `input_shapes` leaves out to those of `arrays`."""
        return replace(self, input_shapes={**input_shapes_of(arrays), **(self.input_shapes or {})})

    def open(self, precision: Precision) -> "ModelSource":
        # This loads ONNX, which a cache hit does without.
        from tvmdeploy.frontend.source import open_model

        keywords: dict[str, Any] = vars(self) | {"quantize": precision.quantize}
        if keywords.pop("context") is not None:
            raise UsageError(
                f"--context is for the folder or name of a language or speech model, and "
                f"{self.model} is neither. Give that folder, or bound a length with --dim."
            )
        return open_model(**keywords)


@dataclass(frozen=True)
class InputOptions:
    """The arrays that a run is fed, and what supplies those that are missing."""

    inputs: ArraysOrFile | None = None
    fill_mode: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fill_mode", choose_fill_mode(self.fill_mode, self.inputs))


@dataclass(frozen=True)
class TargetOptions:
    """What to compile for, and what links the code."""

    target: TargetLike | None = None
    target_host: TargetLike | None = None
    cross_compiler: StrPath | None = None
    cross_compiler_options: str | Sequence[str] | None = None

    def resolve(self, default: Callable[[], Target]) -> Target:
        """`default` is called only if the options leave the system or the CPU open."""
        return parse_target(self.target, self.target_host, default=default, find_tag=find_tag)

    def linker(self) -> CrossCompiler | None:
        return find_cross_compiler(self.cross_compiler, self.cross_compiler_options)


@dataclass(frozen=True)
class OpenClOptions:
    """What a package for an OpenCL target holds."""

    pin_cpu: Sequence[str] = ()
    cpu_fallback: bool = False
    precompile: bool = False

    def __post_init__(self) -> None:
        pins = (self.pin_cpu,) if isinstance(self.pin_cpu, str) else tuple(self.pin_cpu)
        object.__setattr__(self, "pin_cpu", pins)

    def check_target(self, target: Target) -> None:
        given = [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value]
        if given and target.opencl is None:
            verb = "need" if given[1:] else "needs"
            raise UsageError(f'{" and ".join(given)} {verb} OpenCL. Add --target "opencl, llvm".')


@dataclass(frozen=True)
class PassSelection:
    """Which optional passes run, and the settings of TVM's own."""

    opt_level: int = MAX_OPT_LEVEL
    disabled_pass: Sequence[str] = ()
    pass_config: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        names = disabled_passes(self.opt_level, self.disabled_pass)
        object.__setattr__(self, "disabled_pass", tuple(sorted(names)))
        object.__setattr__(self, "pass_config", self.pass_config or None)


@dataclass(frozen=True)
class CheckOptions:
    """The limits of the check that `compile` makes against a reference runtime."""

    verify: bool = True
    min_sqnr: float | None = None
    check_timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        check_timeout("the check's timeout", self.check_timeout_s)
        object.__setattr__(self, "min_sqnr", checked_sqnr(self.min_sqnr))
        if self.min_sqnr is not None and not self.verify:
            raise UsageError("--min-sqnr is a limit of the check that --no-verify skips. Keep one.")


@dataclass(frozen=True)
class CacheOptions:
    cache: bool = True
    cache_dir: StrPath | None = None
    cache_key: str | None = None


@dataclass(frozen=True)
class TrackerOptions:
    """An RPC tracker to lease devices from, in place of `--on`."""

    rpc_tracker: str | None = None
    rpc_key: str | None = None

    def __post_init__(self) -> None:
        if (self.rpc_tracker is None) != (self.rpc_key is None):
            raise UsageError("--rpc-tracker and --rpc-key go together. Give both or neither.")

    @property
    def is_given(self) -> bool:
        return self.rpc_tracker is not None

    def farm(self) -> "Farm":
        # Imported late, so that other runs and cache hits start sooner.
        from tvmdeploy.rpc import existing_farm

        assert self.rpc_tracker is not None and self.rpc_key is not None
        return existing_farm(self.rpc_tracker, self.rpc_key)


def checked_sqnr(min_sqnr: float | None) -> float | None:
    if min_sqnr is None:
        return None
    if not (isinstance(min_sqnr, Real) and math.isfinite(min_sqnr)):
        raise UsageError(f"min_sqnr is {min_sqnr!r}. Give a finite number of decibels.")
    return float(min_sqnr)


def keywords_of(record: Any) -> dict[str, object]:
    """The values in a record and in the records inside it, by keyword."""
    keywords: dict[str, object] = {}
    for name, value in vars(record).items():
        # A caller's path or callback may be a dataclass too.
        is_record = (
            is_dataclass(value) and not isinstance(value, os.PathLike) and not callable(value)
        )
        keywords |= keywords_of(value) if is_record else {name: value}
    return keywords
