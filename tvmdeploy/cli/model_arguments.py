"""The options that say how a model file is read."""

import argparse
import json
import re
from typing import Any

from tvmdeploy.cli.arguments import add_dim_argument, input_shapes
from tvmdeploy.extents import show_extent

# A name runs up to the first colon or equals sign that a whole value follows.
_VALUE_ENTRY = re.compile(
    r"""(?P<name>.+?) \s*[:=]\s*
        (?P<value> \[[^:=]*\] | true | false | [-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)? )
        (?:[\s,;]+|$)""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_VALUES_EXAMPLE = 'Write it as "rate:16000 training:false size:[2,2]", or name an .npz file.'


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-shapes",
        type=input_shapes,
        metavar="SHAPES",
        help='narrows open dimensions, as in "x:[1,3,?,?] ids:[1,1..512]"',
    )
    add_dim_argument(parser, "narrows an open dimension by name, as in batch=1 or length=1..512")
    parser.add_argument(
        "--input-values",
        type=input_values,
        metavar="VALUES",
        help='makes inputs constant, as in "rate:16000 size:[2,2]", or from an .npz file',
    )
    parser.add_argument(
        "--outputs",
        nargs="+",
        action="extend",
        metavar="TENSOR",
        help="end the model at these tensors",
    )
    parser.add_argument("--model-format", metavar="FORMAT", help="default: by the file's suffix")
    parser.add_argument(
        "--context",
        type=int,
        metavar="TOKENS",
        help="what a language model's cache holds (default: its own limit, up to 4096)",
    )
    parser.add_argument(
        "--quantize",
        choices=["int4", "int8"],
        help="store weights in 4-bit blocks, or compute with 8-bit integers",
    )
    parser.add_argument(
        "--calibration",
        metavar="DATA",
        help="typical inputs for --quantize: an .npz file, or a folder of them",
    )


def model_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("input_shapes", "input_values", "outputs", "model_format", "quantize", "calibration")
    return {name: getattr(arguments, name) for name in (*names, "dims", "context")}


def model_flags(arguments: argparse.Namespace) -> list[str]:
    """The options other than the shapes, to be repeated in another command."""
    values = arguments.input_values
    if isinstance(values, dict):
        values = " ".join(f"{name}:{json.dumps(value)}" for name, value in values.items())
    flags = ["--input-values", values] if values else []
    # Joined to the option, a name may start with a dash, and what follows is not taken for one.
    flags += [f"--outputs={name}" for name in arguments.outputs or ()]
    flags += [f"--dim={name}={show_extent(size)}" for name, size in (arguments.dims or {}).items()]
    for name in ("model_format", "context", "quantize", "calibration"):
        if value := getattr(arguments, name):
            flags += [f"--{name.replace('_', '-')}", str(value)]
    return flags


def input_values(text: str) -> dict[str, Any] | str:
    """Parse `name:value name2:[v,v]`. The path of an npz file passes through."""
    if text.lower().endswith(".npz"):
        return text
    values: dict[str, Any] = {}
    rest = text.strip()
    while rest or not values:
        entry = _VALUE_ENTRY.match(rest)
        if not entry:
            raise argparse.ArgumentTypeError(f"cannot read {rest!r}. {_VALUES_EXAMPLE}")
        if entry["name"] in values:
            raise argparse.ArgumentTypeError(f"input {entry['name']!r} appears twice. Keep one.")
        values[entry["name"]] = _value(entry["value"])
        rest = rest[entry.end() :]
    return values


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        try:
            return float(text)  # JSON has no "+1", ".5" or "2."
        except ValueError:
            message = f"cannot read the value {text!r}. {_VALUES_EXAMPLE}"
            raise argparse.ArgumentTypeError(message) from None
