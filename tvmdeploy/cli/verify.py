"""Compare a package's results with a reference runtime's."""

import argparse

from tvmdeploy import options
from tvmdeploy.cli.arguments import (
    add_conversion_argument,
    add_device_arguments,
    add_dim_argument,
    add_driver_arguments,
    add_key_argument,
    add_lock_argument,
    add_sqnr_argument,
    add_timeout_argument,
    add_variant_argument,
    record,
)
from tvmdeploy.cli.model_arguments import input_values
from tvmdeploy.errors import CheckError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model that PKG was compiled from")
    parser.add_argument("package", metavar="PKG", help="the tar or its folder")
    add_key_argument(parser)
    parser.add_argument(
        "-i", "--inputs", metavar="PATH", help="an npz file, or a folder of them (default: seeded)"
    )
    parser.add_argument(
        "--fill-mode", choices=options.FILL_MODES, help="make up the inputs that --inputs lacks"
    )
    add_dim_argument(parser, "the size of an open dimension in seeded inputs (default: several)")
    parser.add_argument(
        "--reference",
        choices=options.REFERENCES,
        default=options.REFERENCES[0],
        help="the runtime to compare with (default: %(default)s)",
    )
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by precision)")
    parser.add_argument("--atol", type=float, help="absolute tolerance (default: by output's size)")
    parser.add_argument("--json", metavar="FILE", help="save the report")
    parser.add_argument(
        "--differences",
        default="differences.csv",
        metavar="FILE",
        help="where a mismatch's indices and values go (default: %(default)s)",
    )
    parser.add_argument(
        "--input-values",
        type=input_values,
        metavar="VALUES",
        help="as for compile; only for frozen inputs too large for the package to record",
    )
    parser.add_argument("--model-format", metavar="FORMAT", help="default: by the file's suffix")
    add_conversion_argument(parser)

    loss = parser.add_argument_group("for a package in lower precision")
    loss.add_argument(
        "--float-model", metavar="FILE", help="the float32 original, if MODEL is already quantized"
    )
    loss.add_argument(
        "--calibration", metavar="DATA", help="compile's, for a package that lacks its scales"
    )
    add_sqnr_argument(loss)
    loss.add_argument("--per-node", action="store_true", help="show the loss at each node")

    add_device_arguments(parser)
    add_variant_argument(parser)
    parser.add_argument(
        "--device",
        choices=list(options.PROCESSORS),
        help="the plan to check (default: the package's first)",
    )
    add_timeout_argument(parser, "end each run after this long", dest="timeout")
    add_lock_argument(parser)
    add_driver_arguments(parser.add_argument_group("OpenCL"))


def execute(arguments: argparse.Namespace) -> None:
    from tvmdeploy.api.verify import VerifyOptions, verify_with
    from tvmdeploy.cli.progress import shown_progress
    from tvmdeploy.execution.rtvm import RunnerOptions
    from tvmdeploy.files import write_json
    from tvmdeploy.overwriting import check_outputs, refuse_overwriting
    from tvmdeploy.verification.tables import case_lines

    refuse_overwriting([arguments.json, arguments.differences], vars(arguments))
    check_outputs([arguments.json])
    runner = RunnerOptions(
        arguments.device,
        arguments.threads,
        arguments.cpus,
        arguments.timeout,
        variant=arguments.variant,
    )
    with shown_progress() as progress:
        recorded = dict.fromkeys(("input_shapes", "outputs", "context"))
        given = {"runner": runner, "progress": progress, **recorded}
        result = verify_with(record(VerifyOptions, arguments, **given))

    # Files come first, so that a closed pipe cannot cost them.
    if arguments.json is not None:
        write_json(arguments.json, result.document)
    saved = f"The differing values are in {arguments.differences}."
    if not result.passed:
        try:
            result.write_differences(arguments.differences)
        except InputError as error:  # the mismatch still decides the exit code
            saved = f"The differing values were not saved: {error}"

    for case in result.cases:
        print(*case_lines(case, result.kernels_checked), sep="\n")
    subject = f"{arguments.package} ({result.variant} on {result.on})"
    if not result.kernels_checked:
        print("Only the loss was judged. To check the kernels too, compile it again, unsealed.")
    if not result.passed:
        failed, total = [case for case in result.cases if not case.passed], len(result.cases)
        share = f" in {len(failed)} of {total} cases" if total > 1 else ""
        if all(case.shortfall and not case.divergence for case in failed):
            seeded = "Seeded inputs may be untypical, so give real --inputs. "
            raise CheckError(
                f"{subject} loses too much accuracy{share}. "
                f"{seeded * (arguments.inputs is None)}--min-sqnr sets the limit."
            )
        if arguments.calibration is not None:
            saved += " Is --calibration the data that it was compiled with?"
        raise CheckError(f"{subject} does not match {result.reference}{share}. {saved}")
    verdict = f"matches {result.reference}" if result.kernels_checked else "is close to float32"
    print(f"{subject} {verdict}.")
