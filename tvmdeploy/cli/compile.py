"""Compile a model to a package."""

import argparse
import json
import sys
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from tvmdeploy.cli.arguments import (
    add_conversion_argument,
    add_driver_arguments,
    add_lock_argument,
    add_pin_argument,
    add_sqnr_argument,
    add_verify_argument,
    record,
)
from tvmdeploy.cli.model_arguments import add_model_arguments
from tvmdeploy.cli.pass_arguments import add_pass_arguments, print_pass_times
from tvmdeploy.cli.precision_arguments import add_precision_arguments, is_mixed_precision
from tvmdeploy.cli.target_arguments import add_target_arguments, merged_target
from tvmdeploy.cli.tvmc_flags import add_old_compile_arguments, check_old_compile_arguments
from tvmdeploy.compiler.trace import IrPrinting
from tvmdeploy.options import DEFAULT_OUTPUT, DEFAULT_TIMEOUT_S
from tvmdeploy.progress import Progress

if TYPE_CHECKING:
    from tvmdeploy.api.compile import Compilation, CompileOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="ONNX, TFLite, Keras, SavedModel, .pt2, or a Hugging Face folder or name",
    )
    parser.add_argument(
        "-o", "--output", default=DEFAULT_OUTPUT, metavar="PKG.tar", help="default: %(default)s"
    )
    parser.add_argument(
        "--on",
        metavar="WHERE",
        help="the device to compile for and check on: local (the default), adb, adb:SERIAL or ssh://HOST",
    )
    parser.add_argument("--ssh-config", metavar="FILE", help="default: ~/.ssh/config")
    add_lock_argument(parser)
    add_model_arguments(parser)
    add_conversion_argument(parser)
    parser.add_argument(
        "--tuning-records", metavar="FILE", help="use the kernels that `tvmdeploy tune` chose"
    )
    parser.add_argument(
        "-f", "--output-format", choices=["so"], default="so", help="accepted for tvmc's scripts"
    )
    parser.add_argument(
        "--key-file", metavar="FILE", help="seal the package with this key of 64 hex digits"
    )
    check = parser.add_argument_group("the check against ONNX Runtime")
    add_verify_argument(check)
    add_sqnr_argument(check)
    check.add_argument(
        "--check-timeout",
        dest="check_timeout_s",
        type=float,
        default=DEFAULT_TIMEOUT_S,
        metavar="SECONDS",
        help="fail if one of its runs takes longer (default: %(default)g)",
    )
    add_precision_arguments(parser)
    add_target_arguments(parser)
    opencl = parser.add_argument_group('OpenCL (with --target "opencl, llvm")')
    add_pin_argument(opencl)
    opencl.add_argument(
        "--cpu-fallback", action="store_true", help="add a CPU plan, for devices without OpenCL"
    )
    opencl.add_argument(
        "--precompile", action="store_true", help="embed the binaries built by the --on device"
    )
    opencl.add_argument(
        "--dump-offloads",
        metavar="FILE",
        help="write each node's device and why, as JSON; - prints it",
    )
    add_driver_arguments(opencl)
    cache = parser.add_argument_group("compile cache")
    cache.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    cache.add_argument("--cache-dir", metavar="DIR", help="default: ~/.cache/tvmdeploy")
    cache.add_argument(
        "--cache-key", metavar="TEXT", help="reuse only packages that were compiled with this text"
    )
    add_pass_arguments(parser)
    add_old_compile_arguments(parser)


def execute(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    check_old_compile_arguments(arguments)
    from tvmdeploy.api.compile import compile_with
    from tvmdeploy.cli.progress import shown_progress

    prints_report = arguments.dump_offloads == "-"
    # The report has standard output to itself, so that it stays JSON.
    debug_file = sys.stderr if prints_report else sys.stdout
    with shown_progress() as progress:
        compilation = compile_with(_options(arguments, progress, debug_file))
    if arguments.print_pass_times:
        print_pass_times(compilation.pass_seconds, debug_file)
    if prints_report:
        compilation.warn_of_gap(arguments.model)
        print(json.dumps(compilation.placement_report, indent=2))
    else:
        _print_summary(compilation, time.perf_counter() - start)


def _options(
    arguments: argparse.Namespace, progress: Progress, debug_file: TextIO
) -> "CompileOptions":
    from tvmdeploy.api.compile import CompileOptions, DebugOptions
    from tvmdeploy.overwriting import refuse_overwriting

    report = None if arguments.dump_offloads == "-" else arguments.dump_offloads
    # The library protects the other inputs, but gets only the contents of these files.
    read_here = {name: getattr(arguments, name) for name in ("config", "target", "target_host")}
    refuse_overwriting([arguments.output, report], read_here)
    show = partial(print, file=debug_file)
    ir = IrPrinting(arguments.print_ir_before, arguments.print_ir_after, show)
    return record(
        CompileOptions,
        arguments,
        mixed_precision=is_mixed_precision(arguments),
        target=merged_target(arguments),
        target_host=None,
        pass_config=dict(arguments.pass_config),
        progress=progress,
        verify=not arguments.no_verify,
        cache=not arguments.no_cache,
        debug=DebugOptions(arguments.dump_code, report, ir, arguments.print_pass_times),
    )


def _print_summary(compilation: "Compilation", seconds: float) -> None:
    from tvmdeploy.inspection.precision import precision_summary
    from tvmdeploy.inspection.shapes import dimensions_of, tensor_of
    from tvmdeploy.inspection.wording import dimension_text, tensor_text

    package, placement = compilation.package, compilation.placement_report
    source = ", from the cache" if compilation.from_cache else ""
    print(f"Compiled {package.path} ({package.size / 1e6:.2f} MB) in {seconds:.1f} s{source}")
    print(f"  target  {package.target}")
    for tensor in package.inputs:
        print(f"  input   {tensor}")
    for tensor in package.outputs:
        print(f"  output  {tensor_text(tensor_of(tensor))}")
    for dimension in dimensions_of(package.inputs):
        print(f"  dim     {dimension_text(dimension)}")
    if precisions := precision_summary(placement["nodes"]):
        print(f"  types   {precisions}")
    if package.seal:
        print("  sealed  with AES-256-GCM")
    print(f"  check   {compilation.verdict}")
    if tuning := package.manifest.tuning:
        devices = "".join(f", for {device}" for device in tuning["devices"])
        print(f"  tuning  found {tuning['found']} of {tuning['kernels']} kernels{devices}")
    if package.manifest.opencl:
        _print_placement(placement)


def _print_placement(placement: dict[str, Any]) -> None:
    counts = {device: summary["nodes"] for device, summary in placement["devices"].items()}
    print("  nodes   {opencl} on OpenCL, {cpu} on the CPU, {none} folded away".format(**counts))
    on_cpu = [node for node in placement["nodes"] if node["device"] == "cpu"]
    for reason in dict.fromkeys(node["reason"] for node in on_cpu):
        operators = Counter(node["operator"] for node in on_cpu if node["reason"] == reason)
        listed = ", ".join(f"{count} {operator}" for operator, count in operators.most_common())
        print(f"  cpu     {listed}: {reason}")
