"""`run`: a package, or a model that is compiled first, on a device or on a tracker's."""

import os
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.api.options import (
    ArraysOrFile,
    CheckOptions,
    InputOptions,
    ModelOptions,
    OpenClOptions,
    TargetOptions,
    TrackerOptions,
    keywords_of,
)
from tvmdeploy.errors import UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.report import Result
from tvmdeploy.execution.rtvm import DriverChoice, RunnerOptions
from tvmdeploy.execution.run import run_plans
from tvmdeploy.extents import DimsLike, ShapesLike
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.formats import is_model_file
from tvmdeploy.options import (
    COMPARED_SEED,
    DEFAULT_TIMEOUT_S,
    EVERY_PLAN,
    OUTPUT_KEYS,
    check_choice,
)
from tvmdeploy.overwriting import refuse_overwriting
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import open_dimensions, sizes_set_by
from tvmdeploy.package.inputs import input_shapes_of, named_arrays, prepare_inputs, stated_sizes
from tvmdeploy.package.sealing import is_sealed
from tvmdeploy.progress import Progress, Step

_OPENCL_TARGET = "opencl, llvm"


@dataclass(frozen=True)
class CompileFirst:
    """How to compile a model that is given in place of a package."""

    target: str | None = None
    verify: bool = True
    accept_conversion: bool = False


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    package: Package | StrPath
    key_file: StrPath | None
    inputs: InputOptions
    runner: RunnerOptions
    access: DeviceAccess
    tracker: TrackerOptions
    compiling: CompileFirst
    # A model is compiled for these, and a package's inputs are made up to fit them.
    input_shapes: ShapesLike | None = None
    dims: DimsLike | None = None
    output_keys: str = OUTPUT_KEYS[0]

    def __post_init__(self) -> None:
        check_choice("output_keys", self.output_keys, OUTPUT_KEYS)
        if self.key_file is not None and self.is_model:
            raise UsageError(
                f"{os.fspath(self.package)} is a model, and --key-file opens a sealed package. "
                "Make one with `tvmdeploy compile --key-file`, and run that."
            )
        if self.tracker.is_given:
            self._check_for_tracker()
        elif self.compiling.target and not self.is_model:
            raise _not_a_model(self.package)

    def _check_for_tracker(self) -> None:
        if self.key_file is not None or is_sealed(self.package):
            raise UsageError(
                "a tracker's devices run no sealed packages, because RPC would carry the key "
                "in the clear. Use --on."
            )
        if self.access.is_remote:
            raise UsageError("--on and --rpc-tracker both choose the device. Keep one.")
        if self.is_model or self.compiling.target:
            raise UsageError(
                "a tracker's devices run only packages. Compile the model with --target first, "
                "and leave out --target here."
            )
        if not isinstance(self.runner.pre_compiled, bool):
            raise UsageError(
                "an RPC server keeps no program cache. Leave out --pre-compiled, or embed the "
                "programs with `compile --precompile`."
            )
        if not (wait_s := self.access.lock_timeout_s) >= 0:
            raise UsageError(f"lock_timeout is {wait_s!r}. Give seconds, from 0.")

    @property
    def is_model(self) -> bool:
        return not isinstance(self.package, Package) and is_model_file(self.package)


def run_package(  # noqa: PLR0913 (the public keywords)
    package: Package | StrPath,
    inputs: ArraysOrFile | None = None,
    *,
    key_file: StrPath | None = None,
    on: str = "local",
    ssh_config: StrPath | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    input_shapes: ShapesLike | None = None,
    dims: DimsLike | None = None,
    target: str | None = None,
    verify: bool = True,
    accept_conversion: bool = False,
    verify_weights: bool = True,
    device: str | None = None,
    variant: str | None = None,
    threads: int | None = None,
    cpus: str | None = None,
    fill_mode: str | None = None,
    seed: int | None = None,
    memory_limit: int | str | None = None,
    repeat: int | None = None,
    number: int | None = None,
    end_to_end: bool = False,
    profile: bool = False,
    zero_copy: bool = False,
    pre_compiled: StrPath | bool = True,
    opencl_library: str | None = None,
    opencl_device: str | int | None = None,
    output_keys: str = RunOptions.output_keys,
    timeout_s: float = RunnerOptions.timeout_s,
    lock_timeout_s: float = DeviceAccess.lock_timeout_s,
    progress: Progress | None = None,
) -> Result:
    """Run a package on `local`, `adb`, `adb:SERIAL` or `ssh://[user@]host[:port]`.

    With `rpc_tracker` (HOST[:PORT]) and `rpc_key`, it runs on a device leased from that tracker
    instead, for which it waits up to `lock_timeout_s`.

    A model file in place of the package is first compiled for that device, or for `target`, with
    `input_shapes`, `dims` and the shapes of the inputs that are given. `verify` and
    `accept_conversion` are as for `compile`.

    `key_file` holds the key of a sealed package. `verify_weights=False` skips the runner's check
    of the weights' CRC-32, so that damaged ones run.

    `inputs` holds arrays by name, or is the path of an npz file. It must have every input,
    unless `fill_mode` supplies the rest. Without `inputs`, all are seeded. An open dimension has
    the size that the given arrays set, or else that of `input_shapes` or `dims`, or else its
    typical one. `seed` decides what random operators draw. A run whose tensors would need more
    than `memory_limit` bytes, which may be written as "512M", raises InputError.

    The model runs once, unless one of these options asks for timing. It then gives `repeat`
    samples (10 by default), each the mean of `number` runs. `end_to_end` counts the copying of
    inputs and outputs too, and `profile` adds a separate pass that times each kernel. `cpus` is
    `big`, `little` or a list such as `0,4-7`.

    `device` is `cpu`, `cl`, or `all` to time each plan; by default the package's first plan runs.
    `variant` names one, such as `cpu-dotprod`, in place of the best that the device can run.
    `pre_compiled` is a file on this machine for the OpenCL program cache. True keeps the cache on
    the device, and False keeps none.
    """
    runner = RunnerOptions(
        device=device,
        threads=threads,
        cpus=cpus,
        timeout_s=timeout_s,
        repeat=repeat,
        number=number,
        end_to_end=end_to_end,
        profile=profile,
        zero_copy=zero_copy,
        pre_compiled=pre_compiled,
        verify_weights=verify_weights,
        seed=seed,
        memory_limit=memory_limit,
        variant=variant,
    )
    driver = DriverChoice(opencl_library, opencl_device)
    options = RunOptions(
        package=package,
        key_file=key_file,
        inputs=InputOptions(inputs, fill_mode),
        runner=runner,
        access=DeviceAccess(on, ssh_config, driver, lock_timeout_s, progress),
        tracker=TrackerOptions(rpc_tracker, rpc_key),
        compiling=CompileFirst(target, verify, accept_conversion),
        input_shapes=input_shapes,
        dims=dims,
        output_keys=output_keys,
    )
    return run_with(options)


def run_with(options: RunOptions) -> Result:
    runner, access = options.runner, options.access
    refuse_overwriting([runner.pre_compiled], keywords_of(options))
    given = named_arrays(options.inputs.inputs)
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        if options.is_model:
            package, stated = _compile_first(options, given, Path(folder, "model.tar")), {}
        else:
            # A Package is reopened too, since its file may have been compiled over.
            package = Package(options.package, key_file=options.key_file)
            _refuse_generative(package)
            stated = _stated_sizes(package, options)
        arrays = prepare_inputs(package.inputs, given, options.inputs.fill_mode, stated)
        if runner.device == EVERY_PLAN and runner.seed is None and package.methods[0].symbols:
            runner = replace(runner, seed=COMPARED_SEED)
        if options.tracker.is_given:
            # Imported late, so that other runs start sooner.
            from tvmdeploy.rpc.run import run_on_farm

            by_plan = run_on_farm(package, arrays, runner, access, options.tracker.farm())
        else:
            by_plan = run_plans(package, arrays, runner, access)
    dims = sizes_set_by(package.inputs, input_shapes_of(arrays))
    results = {
        plan: replace(
            result, outputs=_keyed(result.outputs, package, options.output_keys), dims=dims
        )
        for plan, result in by_plan.items()
    }
    first = next(iter(results.values()))
    return replace(first, plans=results) if runner.device == EVERY_PLAN else first


def _not_a_model(package: StrPath) -> UsageError:
    return UsageError(
        f"{os.fspath(package)} is not a model, and this package's shapes and target are fixed. "
        "Leave out --input-shapes and --target, or run the model file."
    )


def _refuse_generative(package: Package) -> None:
    if generation := package.manifest.generation:
        source = "--audio FILE" if generation.source == "audio" else "--prompt TEXT"
        raise UsageError(
            f"package {package.path} generates tokens, which takes many runs. "
            f"Use: tvmdeploy generate {shlex.quote(str(package.path))} {source}"
        )


def _stated_sizes(package: Package, options: RunOptions) -> dict[str, int]:
    if options.input_shapes and not open_dimensions(package.inputs):
        raise _not_a_model(package)
    return stated_sizes(package.inputs, options.input_shapes, options.dims)


def _compile_first(options: RunOptions, given: Mapping[str, ArrayLike], output: Path) -> Package:
    # Imported late, so that running a package starts sooner.
    from tvmdeploy.api.compile import CompileOptions, compile_with

    model, asked = options.package, options.compiling
    runner, access = options.runner, options.access
    target = asked.target
    if target is None and "opencl" in runner.choose_plans(["cpu", "opencl"]):
        target = _OPENCL_TARGET
    access.notify(Step(f"Compiling {os.fspath(model)} for {target or access.name}"))
    source = ModelOptions(
        model, options.input_shapes, accept_conversion=asked.accept_conversion, dims=options.dims
    )
    has_both_plans = runner.device == EVERY_PLAN and "opencl" in str(target)
    compilation = compile_with(
        CompileOptions(
            source=source.with_shapes_of(given),
            output=output,
            target=TargetOptions(target),
            opencl=OpenClOptions(cpu_fallback=has_both_plans),
            access=access,
            check=CheckOptions(asked.verify, None, max(runner.timeout_s, DEFAULT_TIMEOUT_S)),
        )
    )
    compilation.warn_of_gap(model)
    return compilation.package


def _keyed(outputs: Mapping[str, np.ndarray], package: Package, keys: str) -> dict[str, np.ndarray]:
    return {
        spec.name if keys == "name" else f"output_{position}": outputs[spec.name]
        for position, spec in enumerate(package.outputs)
    }
