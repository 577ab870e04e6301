"""Find the fastest kernels for a model by measuring them on a device."""

import argparse
import logging
import re
import shlex
from typing import TYPE_CHECKING, Any

from tvmdeploy.cli.arguments import (
    add_conversion_argument,
    add_dim_argument,
    add_driver_arguments,
    add_lock_argument,
    add_pin_argument,
    add_ssh_config_argument,
    add_variant_argument,
    positive_int,
    record,
)
from tvmdeploy.cli.model_arguments import add_model_arguments, model_flags
from tvmdeploy.cli.precision_arguments import (
    add_precision_arguments,
    is_mixed_precision,
    precision_flags,
)
from tvmdeploy.cli.target_arguments import add_target_arguments, merged_target
from tvmdeploy.cli.tvmc_flags import add_old_tune_arguments, check_old_tune_arguments
from tvmdeploy.errors import UsageError
from tvmdeploy.extents import checked_shapes, show_shapes
from tvmdeploy.toolchain.target_options import typed_option
from tvmdeploy.tuning.options import DEFAULT_TRIALS, TUNERS, PoolOptions, SearchOptions, Timing

if TYPE_CHECKING:
    from tvmdeploy.api.tune import TuneOptions

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_MAX_DESCRIPTION = 100
# tvmc's hints for its auto-scheduler, and the options of an OpenCL target that they stand for.
_TARGET_HINTS = {
    "--max-shared-memory-per-block": "max_shared_memory_per_block",
    "--max-threads-per-block": "max_threads_per_block",
    "--warp-size": "thread_warp_size",
}

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model, as for compile")
    parser.add_argument(
        "-o", "--output", metavar="RECORDS.jsonl", help="appended to; running again resumes"
    )
    add_model_arguments(parser)
    add_dim_argument(parser, "measures with this size for a dimension that stays open", "--at")
    parser.add_argument("--method", help="of a speech or T5 model: decode (the default) or encode")
    add_conversion_argument(parser)
    parser.add_argument(
        "-i",
        "--inputs",
        metavar="IN.npz",
        help="for the runs of the whole model (default: as for run)",
    )
    _add_device_arguments(parser.add_argument_group("devices"))
    add_ssh_config_argument(parser)
    add_lock_argument(parser)
    add_driver_arguments(parser.add_argument_group("OpenCL driver"))
    _add_search_arguments(parser.add_argument_group("search"))
    _add_timing_arguments(parser.add_argument_group("timing a candidate"))
    add_precision_arguments(parser)
    add_target_arguments(parser)
    add_variant_argument(parser)
    add_pin_argument(parser.add_argument_group('OpenCL (with --target "opencl, llvm")'))
    add_old_tune_arguments(parser)
    for flag in _TARGET_HINTS:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)


def _add_device_arguments(group: Any) -> None:
    group.add_argument(
        "--on",
        action="append",
        metavar="WHERE",
        help="local (the default), adb, adb:SERIAL or ssh://[user@]host[:port]; "
        "repeat it for several devices of one model",
    )
    group.add_argument("--rpc-tracker", metavar="HOST[:PORT]", help="use an existing farm instead")
    group.add_argument("--rpc-key", metavar="KEY", help="the key of its devices")
    group.add_argument(
        "--parallel", type=positive_int, metavar="N", help="devices to use at once (default: all)"
    )
    group.add_argument(
        "--threads",
        "--num-cores",
        type=positive_int,
        metavar="N",
        help="as the model will run (default: one for each of --cpus, or else for each big core)",
    )
    group.add_argument(
        "--cpus", metavar="big|little|LIST", help="the cores to run on; a list is like 0,4-7"
    )


def _add_search_arguments(group: Any) -> None:
    group.add_argument(
        "--trials",
        type=positive_int,
        metavar="N",
        help="for the whole model, with those already recorded "
        f"(default: {DEFAULT_TRIALS}, or no limit with --time-budget)",
    )
    group.add_argument(
        "--time-budget", type=_duration, metavar="TIME", help="for the whole run, as in 90s or 5m"
    )
    group.add_argument(
        "--early-stopping",
        type=lambda text: 0 if text == "0" else positive_int(text),
        metavar="N",
        help="leave a kernel after N trials with no gain (default: 0, never)",
    )
    group.add_argument(
        "--tasks",
        default=SearchOptions.tasks,
        help="the kernels to tune, as in 0,2-4,7-; `list` shows them",
    )
    group.add_argument(
        "--tuner",
        type=_tuner,
        choices=TUNERS,
        default=SearchOptions.tuner,
        help="default: %(default)s",
    )
    group.add_argument("--tuning-records", metavar="FILE", help="earlier records to start from")


def _add_timing_arguments(group: Any) -> None:
    group.add_argument(
        "--repeat", type=positive_int, metavar="N", help="samples (default: 3 to 20, by its speed)"
    )
    group.add_argument(
        "--number",
        type=positive_int,
        default=Timing.number,
        metavar="N",
        help="runs in a sample (default: %(default)s)",
    )
    group.add_argument(
        "--min-repeat-ms",
        type=float,
        default=Timing.min_repeat_ms,
        metavar="MS",
        help="the least time of a sample",
    )
    group.add_argument(
        "--timeout",
        dest="timeout_s",
        type=float,
        default=Timing.timeout_s,
        metavar="SECONDS",
        help="after which it counts as hung (default: %(default)g)",
    )
    group.add_argument(
        "--max-temperature",
        type=float,
        default=PoolOptions.max_temperature,
        metavar="CELSIUS",
        help="pause while the device is hotter (default: %(default)g)",
    )


def _duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smh]?)", text)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time. Write it as 90s, 5m or 1.5h.")
    return float(match[1]) * _SECONDS[match[2]]


def _tuner(name: str) -> str:
    if name in ("ga", "gridsearch") or name.startswith("xgb_"):
        raise UsageError(
            f"--tuner {name} is not supported: it belonged to AutoTVM, which TVM no longer has. "
            f"Choose among {', '.join(TUNERS)}."
        )
    return name


def execute(arguments: argparse.Namespace) -> None:
    check_old_tune_arguments(arguments)
    if {"list", "help"} & set(arguments.tasks.split(",")):
        _print_tasks(_options(arguments))
        return
    if arguments.output is None:
        raise UsageError("tune needs a file for its records. Add -o RECORDS.jsonl.")
    from tvmdeploy.api.tune import tune_with
    from tvmdeploy.cli.tune_display import print_result, shown_status

    options = _options(arguments)
    with shown_status() as progress:
        result = tune_with(options, arguments.output, progress)
    print_result(result)
    command = ["tvmdeploy", "compile", arguments.model, "--target", result.target]
    for flag, value in (
        ("--on", arguments.on and arguments.on[0]),
        ("--ssh-config", arguments.ssh_config),
        ("--opencl-library", arguments.opencl_library),
        ("--opencl-device", arguments.opencl_device),
    ):
        command += [flag, str(value)] if value else []
    if shapes := checked_shapes(options.model().input_shapes):
        command += ["--input-shapes", show_shapes(shapes)]
    command += [*model_flags(arguments), *(f"--pin-cpu={pin}" for pin in arguments.pin_cpu)]
    command += precision_flags(options.precision)
    command += ["--accept-conversion"] * arguments.accept_conversion
    print(f"Next: {shlex.join([*command, '--tuning-records', arguments.output])}")


def _options(arguments: argparse.Namespace) -> "TuneOptions":
    from tvmdeploy.api.options import OpenClOptions
    from tvmdeploy.api.tune import TuneOptions

    return record(
        TuneOptions,
        arguments,
        mixed_precision=is_mixed_precision(arguments),
        target=_hinted_target(arguments),
        target_host=None,
        opencl=OpenClOptions(arguments.pin_cpu),
        pool=record(PoolOptions, arguments, on=tuple(arguments.on or ())),
        on=None,
        progress=None,
        seconds=arguments.time_budget,
    )


def _hinted_target(arguments: argparse.Namespace) -> dict[str, Any]:
    target = merged_target(arguments)
    for flag, option in _TARGET_HINTS.items():
        if (value := getattr(arguments, flag)) is None:
            continue
        if target["kind"] == "opencl":
            target[option] = typed_option("opencl", option, value)
        else:
            _log.warning("ignoring %s: it describes a GPU, and the target is a CPU", flag)
    return target


def _print_tasks(options: "TuneOptions") -> None:
    from tvmdeploy.api.tune import list_tasks

    tasks = list_tasks(options)
    print("Available Tasks for tuning:")
    for number, task in enumerate(tasks):
        print(f"  {number}. {str(task)[:_MAX_DESCRIPTION]} (len={task.space.size})")
