"""Options that several verbs share, and the parsers of their values."""

import argparse
import dataclasses
import re
from typing import Any, TypeVar, get_type_hints

from tvmdeploy.extents import Extent, extent_of
from tvmdeploy.options import DEFAULT_LOCK_TIMEOUT_S, DEFAULT_TIMEOUT_S, DEFAULT_TRACKER_PORT

# A name runs up to the last colon before its bracket, so it may hold colons, slashes and spaces.
_SHAPE_ENTRY = re.compile(r"(?P<name>.+?)\s*:\s*\[(?P<dimensions>[^\[\]]*)\][\s,;]*", re.DOTALL)
_SHAPES_EXAMPLE = 'Write it as "x:[1,3,224,224] y:[1,1..512] z:[?,4]".'
_DIM_EXAMPLE = "Write it as batch=1, or as a range such as length=1..512."

_Record = TypeVar("_Record")


def record(kind: type[_Record], arguments: argparse.Namespace, **others: Any) -> _Record:
    """One of the library's option records, with the records inside it.

    Each field comes from `others`, or else from the argument of the same name. No field falls
    back on its default, so a flag cannot be dropped unnoticed.
    """
    values, found = vars(arguments) | others, {}
    for name, wanted in get_type_hints(kind).items():
        is_record = isinstance(wanted, type) and dataclasses.is_dataclass(wanted)
        if is_record and not isinstance(values.get(name), wanted):
            found[name] = record(wanted, arguments, **others)
        else:
            found[name] = values[name]
    return kind(**found)


def add_place_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on",
        default="local",
        metavar="WHERE",
        help="local (the default), adb, adb:SERIAL or ssh://[user@]host[:port]",
    )
    add_ssh_config_argument(parser)


def add_ssh_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ssh-config", metavar="FILE", help="instead of ~/.ssh/config")


def add_timeout_argument(
    parser: argparse.ArgumentParser, meaning: str, dest: str = "timeout_s"
) -> None:
    parser.add_argument(
        "--timeout",
        dest=dest,
        type=float,
        default=DEFAULT_TIMEOUT_S,
        metavar="SECONDS",
        help=f"{meaning} (default: %(default)g)",
    )


def add_verify_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--no-verify",
        action="store_true",
        help="do not compare the compiled model with ONNX Runtime",
    )


def add_sqnr_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--min-sqnr",
        type=float,
        metavar="DB",
        help="fail below this ratio against float32 (default: 10 for int8, 20 for 16-bit floats)",
    )


def add_conversion_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--accept-conversion",
        action="store_true",
        help="go on although the model's conversion to ONNX gives other results than its framework",
    )


def add_key_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--key-file", metavar="FILE", help="holds the 64 hex digits that open a sealed package"
    )


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-verify-weights",
        action="store_true",
        help="load without checking the weights' CRC-32, so that damaged ones run",
    )
    parser.add_argument(
        "--memory-limit",
        metavar="BYTES",
        help="refuse sizes that need more, such as 512M (default: half of the device's memory)",
    )


def add_lock_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lock-timeout",
        dest="lock_timeout_s",
        type=float,
        default=DEFAULT_LOCK_TIMEOUT_S,
        metavar="SECONDS",
        help="how long to wait for a device that another job is using (default: %(default)g)",
    )


def add_tracker_arguments(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument(
        "--rpc-tracker",
        required=required,
        metavar="HOST[:PORT]",
        help=f"a running TVM RPC tracker (default port: {DEFAULT_TRACKER_PORT})",
    )
    parser.add_argument(
        "--rpc-key", required=required, metavar="KEY", help="the devices' name at that tracker"
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of every verb that times a device."""
    add_place_arguments(parser)
    parser.add_argument(
        "--threads",
        type=positive_int,
        metavar="N",
        help="default: one for each of --cpus, or else for each big core",
    )
    parser.add_argument(
        "--cpus", metavar="big|little|LIST", help="the cores to run on; a list is like 0,4-7"
    )


def add_variant_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--variant",
        metavar="NAME",
        help="such as cpu, cpu-dotprod or cpu-avx2 (default: the best that the device can run)",
    )


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def input_shapes(text: str) -> dict[str, tuple[Extent, ...]]:
    """Parse tvmc's `name:[d,d] name2:[d]`, and refuse whatever is left over."""
    shapes: dict[str, tuple[Extent, ...]] = {}
    rest = text.strip()
    while rest or not shapes:
        entry = _SHAPE_ENTRY.match(rest)
        if not entry or entry["name"].count("[") != entry["name"].count("]"):
            raise argparse.ArgumentTypeError(f"cannot read {rest!r}. {_SHAPES_EXAMPLE}")
        name = entry["name"]
        if name in shapes:
            raise argparse.ArgumentTypeError(f"input {name!r} appears twice. Keep one.")
        shapes[name] = _dimensions(name, entry["dimensions"])
        rest = rest[entry.end() :]
    return shapes


def _dimensions(name: str, text: str) -> tuple[Extent, ...]:
    items = text.strip().removesuffix(",").split(",") if text.strip() else []
    extents = []
    for item in items:
        try:
            extents.append(extent_of(item))
        except ValueError as error:
            raise argparse.ArgumentTypeError(
                f"dimension {item.strip()!r} of {name!r} {error}. {_SHAPES_EXAMPLE}"
            ) from None
    return tuple(extents)


class _AddDim(argparse._AppendAction):
    """Collects `NAME=N` and `NAME=LOW..HIGH` in a dict. A name may hold equals signs."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        name, _, size = (part.strip() for part in text.rpartition("="))
        dims = dict(getattr(namespace, self.dest) or {})
        if not name:
            raise argparse.ArgumentError(self, f"cannot read {text!r}. {_DIM_EXAMPLE}")
        if name in dims:
            raise argparse.ArgumentError(self, f"dimension {name!r} appears twice. Keep one.")
        try:
            dims[name] = extent_of(size)
        except ValueError as error:
            message = f"the size {size!r} for {name!r} {error}. {_DIM_EXAMPLE}"
            raise argparse.ArgumentError(self, message) from None
        setattr(namespace, self.dest, dims)


def add_dim_argument(parser: argparse._ActionsContainer, purpose: str, flag: str = "--dim") -> None:
    dest = "dims" if flag == "--dim" else None
    parser.add_argument(
        flag, dest=dest, action=_AddDim, metavar="NAME=SIZE", help=f"{purpose} (repeatable)"
    )


def add_driver_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--opencl-library", metavar="PATH", help="its path on the device")
    group.add_argument(
        "--opencl-device", metavar="N|NAME", help="a position or a part of a name (default: a GPU)"
    )


def add_pin_argument(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--pin-cpu",
        action="append",
        default=[],
        metavar="NODE",
        help="keep an operator type or a node on the CPU; names may hold * (repeatable)",
    )
