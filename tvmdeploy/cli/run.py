"""Run a package or a model, here or on a device, and measure it."""

import argparse
import logging

from tvmdeploy import options
from tvmdeploy.cli.arguments import (
    add_conversion_argument,
    add_device_arguments,
    add_dim_argument,
    add_driver_arguments,
    add_key_argument,
    add_loading_arguments,
    add_lock_argument,
    add_timeout_argument,
    add_tracker_arguments,
    add_variant_argument,
    add_verify_argument,
    input_shapes,
    positive_int,
    record,
)

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "package", metavar="PKG|MODEL", help="a package (the tar or its folder), or a model"
    )
    add_key_argument(parser)
    add_device_arguments(parser)
    add_variant_argument(parser)
    parser.add_argument(
        "--device",
        choices=[*options.PROCESSORS, options.EVERY_PLAN],
        help="the plan to run; all times each of them (default: the package's first)",
    )
    add_timeout_argument(parser, "end the runner after this long")
    add_loading_arguments(parser)
    add_lock_argument(parser)
    add_tracker_arguments(parser)

    model = parser.add_argument_group("compiling a model")
    model.add_argument("--target", metavar="T", help="as for compile (default: the device)")
    add_verify_argument(model)
    add_conversion_argument(model)

    data = parser.add_argument_group("inputs and outputs")
    data.add_argument("-i", "--inputs", metavar="IN.npz", help="arrays under the inputs' names")
    data.add_argument(
        "--fill-mode",
        choices=options.FILL_MODES,
        help="make up the inputs that --inputs lacks (without --inputs: random, seeded)",
    )
    data.add_argument(
        "--input-shapes",
        type=input_shapes,
        metavar="SHAPES",
        help='as in "x:[1,3,224,224]" (default: the shapes of --inputs)',
    )
    add_dim_argument(data, "the size of an open dimension, as in length=128")
    data.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="for random operators (default: one from the system)",
    )
    data.add_argument("-o", "--outputs", metavar="OUT.npz", help="save the outputs")
    data.add_argument(
        "--output-keys",
        choices=options.OUTPUT_KEYS,
        default=options.OUTPUT_KEYS[0],
        help="the model's own names (the default), or output_0, output_1 and so on",
    )
    data.add_argument(
        "--print-top", type=positive_int, metavar="N", help="print the first output's N largest"
    )

    timing = parser.add_argument_group("measurement")
    timing.add_argument("--print-time", action="store_true", help="print the time of an inference")
    timing.add_argument(
        "--repeat",
        type=positive_int,
        metavar="N",
        help=f"timed samples (default: {options.DEFAULT_REPEAT})",
    )
    timing.add_argument(
        "--number", type=positive_int, metavar="N", help="runs averaged in a sample (default: 1)"
    )
    timing.add_argument(
        "--end-to-end", action="store_true", help="time the copying of inputs and outputs too"
    )
    timing.add_argument(
        "--zero-copy", action="store_true", help="bind inputs and outputs instead of copying them"
    )
    timing.add_argument("--profile", action="store_true", help="print the time of each kernel")
    timing.add_argument("--json", metavar="FILE", help="save the runner's report")

    opencl = parser.add_argument_group("OpenCL")
    cache = opencl.add_mutually_exclusive_group()
    cache.add_argument(
        "--pre-compiled",
        default=True,
        metavar="FILE",
        help="keep the program cache in this file (default: on the device)",
    )
    cache.add_argument(
        "--no-pre-compiled", dest="pre_compiled", action="store_false", help="keep no program cache"
    )
    add_driver_arguments(opencl)


def execute(arguments: argparse.Namespace) -> None:
    from tvmdeploy.api.run import RunOptions, run_with
    from tvmdeploy.cli import display
    from tvmdeploy.cli.progress import shown_progress
    from tvmdeploy.files import write_json
    from tvmdeploy.overwriting import check_outputs, refuse_overwriting
    from tvmdeploy.package.npz import write_npz

    outputs = [arguments.outputs, arguments.json]
    # A program cache that cannot be written costs only a warning.
    refuse_overwriting([*outputs, arguments.pre_compiled], vars(arguments))
    check_outputs(outputs)
    asks_for_timing = arguments.repeat or arguments.number or arguments.end_to_end
    is_comparison = arguments.device == options.EVERY_PLAN
    shows_times = arguments.print_time or arguments.profile or arguments.json or is_comparison
    if asks_for_timing and not shows_times:
        _log.warning("nothing shows the times; add --print-time or --json")
    with shown_progress() as progress:
        asked = record(
            RunOptions,
            arguments,
            repeat=arguments.repeat or (options.DEFAULT_REPEAT if arguments.print_time else None),
            verify=not arguments.no_verify,
            verify_weights=not arguments.no_verify_weights,
            progress=progress,
        )
        result = run_with(asked)

    # Files come first, so that a closed pipe cannot cost them.
    if arguments.outputs:
        write_npz(arguments.outputs, result.outputs)
    if arguments.json:
        document = dict(result.report.document)
        if is_comparison:
            document["plans"] = {name: plan.report.document for name, plan in result.plans.items()}
        write_json(arguments.json, document)

    if result.dims and (arguments.profile or arguments.print_time or is_comparison):
        display.print_sizes(result.dims)
    for name, plan in (result.plans or {"": result}).items():
        if is_comparison and (arguments.profile or arguments.print_time):
            print(f"Plan {name}:")
        if (
            arguments.profile or arguments.print_time
        ) and plan.report.variant != plan.report.device:
            display.print_variant(plan.report.variant)
        if arguments.profile:
            display.print_profile(plan.report.kernels)
        if arguments.print_time:
            display.print_times(plan.report.samples_ms)
    if is_comparison:
        display.print_plans(result)
    if arguments.print_top:
        display.print_top(next(iter(result.outputs.values())), arguments.print_top)
    printed = arguments.profile or arguments.print_time or arguments.print_top or is_comparison
    if not (printed or arguments.outputs or arguments.json):
        display.print_outputs(result)
