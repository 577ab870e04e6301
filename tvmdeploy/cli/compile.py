"""Compile an ONNX model to a package."""

import argparse
import time

from tvmdeploy.cli.arguments import input_shapes
from tvmdeploy.cli.target_arguments import add_target_arguments, target_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "-o", "--output", default="module.tar", metavar="PKG.tar", help="default: %(default)s"
    )
    parser.add_argument(
        "--on",
        default="local",
        metavar="WHERE",
        help="the device to compile for: local (the default), adb, adb:SERIAL or ssh://HOST",
    )
    parser.add_argument("--ssh-config", metavar="FILE", help="default: ~/.ssh/config")
    parser.add_argument(
        "--input-shapes",
        type=input_shapes,
        metavar="SHAPES",
        help='fixes dynamic dimensions, as in "x:[1,3,224,224] y:[1,10]"',
    )
    parser.add_argument(
        "-f", "--output-format", choices=["so"], default="so", help="accepted for tvmc's scripts"
    )
    add_target_arguments(parser)


def execute(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    from tvmdeploy.compiler.driver import compile_model

    package = compile_model(
        arguments.model,
        arguments.output,
        input_shapes=arguments.input_shapes,
        on=arguments.on,
        ssh_config=arguments.ssh_config,
        **target_keywords(arguments),
    )
    seconds = time.perf_counter() - start
    print(f"Compiled {package.path} ({package.size / 1e6:.2f} MB) in {seconds:.1f} s")
    print(f"  target  {package.target}")
    for label, tensors in (("input", package.inputs), ("output", package.outputs)):
        for tensor in tensors:
            print(f"  {label:<6}  {tensor}")
