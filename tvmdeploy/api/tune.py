"""`tune`: build a model, search its kernels' configurations on devices, and record the best."""

import contextlib
import logging
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.api.building import build_model
from tvmdeploy.api.importing import check_generation_options, import_source, open_source
from tvmdeploy.api.options import (
    ArraysOrFile,
    ModelOptions,
    OpenClOptions,
    TargetOptions,
    TrackerOptions,
    keywords_of,
)
from tvmdeploy.api.request import BuildSettings
from tvmdeploy.backends.cpu.llvm_target import level_for
from tvmdeploy.compiler.build import Build, Model, machine_of, rebuild, smallest_work_group
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.compiler.records import Record, RecordWriter, read_records
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.rtvm import DriverChoice
from tvmdeploy.extents import DimsLike, ShapesLike, checked_sizes, show_dims
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, op_of
from tvmdeploy.isolation import one_child
from tvmdeploy.overwriting import check_outputs
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.dimensions import check_stated, choose_sizes, open_dimensions
from tvmdeploy.package.generation import POSITION, TOKENS
from tvmdeploy.package.inputs import input_shapes_of, named_arrays
from tvmdeploy.sizes import upper
from tvmdeploy.toolchain.target import Target, variant_name
from tvmdeploy.toolchain.target_syntax import TargetLike
from tvmdeploy.tuning.candidates import CandidateBuilder
from tvmdeploy.tuning.devices import FarmDevices, NamedDevices, check_same_model, identify
from tvmdeploy.tuning.journal import Journal
from tvmdeploy.tuning.model_timer import ModelTimer
from tvmdeploy.tuning.options import Budget, PoolOptions, SearchOptions, Timing
from tvmdeploy.tuning.pool import DevicePool
from tvmdeploy.tuning.result import Observer, Status, TuneResult
from tvmdeploy.tuning.search import SEARCHES
from tvmdeploy.tuning.session import TuningSession
from tvmdeploy.tuning.tasks import Task, find_tasks, select_tasks
from tvmdeploy.tuning.trials import TrialLoop

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    source: ModelOptions
    inputs: ArraysOrFile | None  # for the runs of the whole model
    at: DimsLike | None  # the sizes of open dimensions in every measurement
    method: str | None  # None is the model's first
    precision: Precision
    target: TargetOptions
    variant: str | None  # None is the best of the target's that the device can run
    opencl: OpenClOptions
    pool: PoolOptions
    access: DeviceAccess  # its `on` is not read, since `pool` names the devices
    tracker: TrackerOptions
    search: SearchOptions
    budget: Budget
    timing: Timing

    def __post_init__(self) -> None:
        checked_sizes(self.at, "--at")
        if self.tracker.is_given and (self.pool.on or self.pool.cpus or self.access.driver.flags()):
            raise UsageError(
                "--on, --cpus and the choice of an OpenCL driver do not go with --rpc-tracker. "
                "Give them to `tvmdeploy serve`."
            )

    def model(self) -> ModelOptions:
        """The given inputs fix their shapes, unless the dimensions are spoken of by name."""
        stays_open = self.at or self.source.dims
        return self.source if stays_open else self.source.with_shapes_of(named_arrays(self.inputs))

    def level(self, devices: NamedDevices | FarmDevices) -> Target:
        """The one CPU of the target whose kernels are tuned."""
        target = self.target.resolve(devices.target)
        device = "cpu" if target.opencl is None else "opencl"
        levels = {variant_name(device, name): each for name, each in target.levels().items()}
        if self.variant is None and len(levels) > 1:
            # A stock server does not say what its CPU has, and runs the baseline.
            with contextlib.suppress(UsageError):
                return level_for(target, devices.target())
        if (name := device if self.variant is None else self.variant) not in levels:
            raise UsageError(
                f"the target has no variant {name!r}. Choose among {', '.join(levels)}."
            )
        return levels[name]

    def devices(self) -> NamedDevices | FarmDevices:
        if self.tracker.is_given:
            return FarmDevices(self.tracker.farm())
        on = self.pool.on or ["local"]
        return NamedDevices(on, replace(self.access, on=on[0]), self.pool.cpus)


def tune_model(  # noqa: PLR0913 (the public keywords)
    model: StrPath,
    output: StrPath,
    *,
    inputs: ArraysOrFile | None = None,
    input_shapes: ShapesLike | None = None,
    dims: DimsLike | None = None,
    at: Mapping[str, int] | None = None,
    context: int | None = None,
    method: str | None = None,
    input_values: ArraysOrFile | None = None,
    outputs: Sequence[str] | None = None,
    model_format: str | None = None,
    accept_conversion: bool = False,
    quantize: str | None = None,
    calibration: CalibrationData | None = None,
    mixed_precision: bool = False,
    weight_dtype: str | None = None,
    target: TargetLike | None = None,
    target_host: TargetLike | None = None,
    variant: str | None = None,
    on: str | Sequence[str] | None = None,
    ssh_config: StrPath | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    parallel: int | None = None,
    threads: int | None = None,
    cpus: str | None = None,
    trials: int | None = None,
    time_budget: float | None = None,
    early_stopping: int | None = None,
    tasks: str = SearchOptions.tasks,
    tuner: str = SearchOptions.tuner,
    tuning_records: StrPath | None = None,
    repeat: int | None = None,
    number: int = Timing.number,
    min_repeat_ms: float = Timing.min_repeat_ms,
    timeout: float = Timing.timeout_s,
    max_temperature: float = PoolOptions.max_temperature,
    cross_compiler: StrPath | None = None,
    cross_compiler_options: str | Sequence[str] | None = None,
    pin_cpu: Sequence[str] = (),
    opencl_library: str | None = None,
    opencl_device: str | int | None = None,
    lock_timeout_s: float = DeviceAccess.lock_timeout_s,
    progress: Observer | None = None,
) -> TuneResult:
    """Tune a model's kernels on a device, and append the records to `output`.

    The keywords are the options of `tvmdeploy tune` (docs/tuning.md); `time_budget` and `timeout`
    are in seconds. Give the records to `compile` as `tuning_records`.
    """
    source = ModelOptions(
        model,
        input_shapes,
        input_values,
        outputs,
        model_format,
        accept_conversion,
        calibration,
        dims,
        context,
    )
    devices = (on,) if isinstance(on, str) else tuple(on or ())
    driver = DriverChoice(opencl_library, opencl_device)
    options = TuneOptions(
        source=source,
        inputs=inputs,
        at=at,
        method=method,
        precision=Precision(mixed_precision, weight_dtype, quantize),
        target=TargetOptions(target, target_host, cross_compiler, cross_compiler_options),
        variant=variant,
        opencl=OpenClOptions(pin_cpu),
        pool=PoolOptions(devices, cpus, parallel, max_temperature),
        access=DeviceAccess(None, ssh_config, driver, lock_timeout_s),
        tracker=TrackerOptions(rpc_tracker, rpc_key),
        search=SearchOptions(tasks, tuner, tuning_records),
        budget=Budget(trials, time_budget, early_stopping),
        timing=Timing(threads, repeat, number, min_repeat_ms, timeout),
    )
    return tune_with(options, output, progress)


@one_child(start_now=True)
def tune_with(options: TuneOptions, output: StrPath, progress: Observer | None) -> TuneResult:
    start, devices, notify = time.monotonic(), options.devices(), progress or (lambda status: None)
    search, threads = options.search, options.timing.threads
    budget_s = options.budget.seconds or math.inf
    # Appending loses no records, so the output may be the file of earlier records.
    check_outputs([output], keywords_of(options) | {"tuning_records": None})
    earlier = _earlier_records(output, search.tuning_records)
    options.target.linker()  # refuses a missing one before the model's import, which is slow

    notify(Status("Compiling the untuned model"))
    target = options.level(devices)
    graph, given = _import(options, target)
    inputs = {name: x for name, x in graph.inputs.items() if name not in graph.state}
    if options.inputs is not None and (missing := [n for n in inputs if n not in given]):
        _log.warning("timing with seeded values for %s", ", ".join(map(repr, missing)))
    specs = [TensorSpec.of(name, x.dtype, x.shape) for name, x in inputs.items()]
    _check_at(options, specs)
    sizes = choose_sizes(specs, input_shapes_of(given), checked_sizes(options.at))
    compiling = time.monotonic()
    build = _untuned_build(graph, target, options, devices)
    build_s = time.monotonic() - compiling
    tasks = select_tasks(find_tasks(build.preferred.program), search.tasks)
    nodes = {node for task in tasks for node in task.nodes}

    with contextlib.ExitStack() as stack:
        notify(Status("Connecting"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvmdeploy-")))
        farm = stack.enter_context(devices.open(target, threads))
        models = identify(farm, target, threads)
        pool = DevicePool(
            farm,
            min(farm.size, options.pool.parallel or farm.size),
            options.pool.max_temperature,
            lambda worker: check_same_model(worker, target, threads, models),
        )
        stack.callback(pool.close)

        notify(Status("Profiling the untuned model"))
        cpus = options.pool.cpus or ""
        recorded = {
            name: replace(each, cpus=cpus, at=show_dims(sizes)) for name, each in models.items()
        }
        journal = Journal(earlier, RecordWriter(output), target, recorded)
        session = TuningSession(
            ModelTimer(build, given, sizes, pool, threads, folder), journal, nodes
        )
        builder, tuner = CandidateBuilder(target, build.linker, folder), SEARCHES[search.tuner]()
        loop = TrialLoop(
            session.tasks, tuner, builder, pool, journal, options.timing, options.budget
        )
        reserve_s = min(session.concluding_s(build_s), budget_s / 2)

        def report(stage: str, seconds_left: float) -> None:
            count = loop.resumed + loop.done
            notify(Status(stage, count, session.untuned_ms, session.estimated_ms, seconds_left))

        searching = time.monotonic()
        deadline = start + budget_s - reserve_s
        loop.run(deadline, lambda seconds: report("Searching", seconds + reserve_s))
        search_s = time.monotonic() - searching
        report("Timing the winners in the whole model", reserve_s)
        verdict = session.conclude()
    return TuneResult(
        records=Path(output),
        target=str(target),
        device=str(recorded.get("opencl", recorded["cpu"])),
        trials=loop.done,
        failed_trials=loop.failed,
        resumed_trials=loop.resumed,
        search_s=search_s,
        dims=sizes,
        **vars(verdict),
    )


@one_child(start_now=True)
def list_tasks(options: TuneOptions) -> list[Task]:
    """The tasks that `--tasks` numbers from 0."""
    devices = options.devices()
    target = options.level(devices)
    build = _untuned_build(_import(options, target)[0], target, options, devices)
    return find_tasks(build.preferred.program)


def _import(options: TuneOptions, target: Target) -> tuple[Graph, dict[str, ArrayLike]]:
    """The graph of the method to tune, and those of the given inputs that it reads."""
    check_generation_options(options.source, target)
    source = open_source(options.model(), options.precision)
    graphs = import_source(source, options.precision, machine_of(target)).graphs
    if (graph := graphs.get(options.method or next(iter(graphs)))) is None:
        raise UsageError(
            f"{options.source.model} has no method {options.method!r}. "
            f"Choose among {', '.join(graphs)}."
        )
    given = {**_cache_lengths(graph), **named_arrays(options.inputs)}
    return graph, {name: array for name, array in given.items() if name in graph.inputs}


def _cache_lengths(graph: Graph) -> dict[str, ArrayLike]:
    """A decoder's scalar inputs set sizes, so seeded values would not do."""
    lengths: dict[str, ArrayLike] = {}
    for node in graph.nodes if graph.is_stepwise else ():
        if op := op_of(node, ops.ReadSize):
            name, symbol = node.inputs[0].name, op.symbol
            room = symbol.high + 1 - upper(graph.inputs[TOKENS].size) * (name == POSITION)
            lengths[name] = np.int64(min(symbol.typical, room))
    return lengths


def _check_at(options: TuneOptions, inputs: Sequence[TensorSpec]) -> None:
    try:
        check_stated(open_dimensions(inputs), checked_sizes(options.at), "--at", "model")
    except InputError as error:
        # The same command line sets the range, so no file is at fault.
        raise UsageError(str(error)) from None


def _untuned_build(
    graph: Graph, target: Target, options: TuneOptions, devices: NamedDevices | FarmDevices
) -> Build:
    options.opencl.check_target(target)
    gpu = devices.gpu(target) if target.opencl is not None else None
    # An RPC server cannot be asked for its driver's limits.
    access, driver = options.access, None
    if isinstance(devices, NamedDevices):
        access, driver = devices.access, devices.access.driver
    settings = BuildSettings(
        target, options.target.linker(), options.precision, options.opencl, gpu, driver
    )
    return _with_common_limit(build_model(Model.of(graph), settings, access, Choices(), Trace()))


def _with_common_limit(build: Build) -> Build:
    """Tuning's later builds skip the driver, so every kernel gets the smallest work-group limit."""
    offload = build.options.offload
    if offload is None or not build.calls_on("opencl"):
        return build
    if (limit := smallest_work_group(build)) == offload.gpu.max_work_group:
        return build
    offload = replace(offload, gpu=offload.gpu.limited_to(limit))
    return rebuild(build, replace(build.options, offload=offload))


def _earlier_records(output: StrPath, others: StrPath | None) -> list[Record]:
    """Reading the output first also keeps records from being appended to some other file."""
    own = read_records(output) if Path(output).is_file() else []
    return own + ([] if others is None else read_records(others))
