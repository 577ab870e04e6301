"""Write the headers, libraries and CMake package that an application builds against."""

import argparse
import sys
from pathlib import Path

from tvmdeploy.compiler.target_tags import find_tag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        help="a preset such as android-arm64, or a triple's target (default: this machine)",
    )
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to fill")
    parser.add_argument(
        "--minimal", action="store_true", help="leave out OpenCL, npz files and sealed packages"
    )


def execute(arguments: argparse.Namespace) -> None:
    from tvmdeploy.toolchain.sdk import write_sdk
    from tvmdeploy.toolchain.target import parse_target

    def show(text: str) -> None:
        print(text, file=sys.stderr)

    target = parse_target(arguments.target, find_tag=find_tag)
    folder = Path(arguments.output)
    write_sdk(target, folder, minimal=arguments.minimal, progress=show)
    print(f"Wrote the SDK for {target.triple} to {folder}. Add it to CMAKE_PREFIX_PATH.")
