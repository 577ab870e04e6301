"""Checks of a suite's single values. Each returns the value to use, or raises an Error."""

import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tvmdeploy.compiler.pass_names import OPTIONAL_PASSES, pass_names
from tvmdeploy.devices.info import parse_cpus
from tvmdeploy.errors import InputError
from tvmdeploy.extents import checked_shapes, show_extent
from tvmdeploy.options import PROCESSORS
from tvmdeploy.regression.suite.source import suggest
from tvmdeploy.toolchain.target import parse_target

# Takes the value as written and the suite's folder.
Check = Callable[[Any, Path], Any]


def _wrong(value: Any, wanted: str) -> InputError:
    shown = str(value).lower() if isinstance(value, bool) else repr(value)
    if isinstance(value, list) and "list" not in wanted:
        wanted += ", or move the list into a matrix"
    return InputError(f"cannot use {shown}. Give {wanted}.")


def text(value: Any, folder: Path) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _wrong(value, "text in quotes")
    return value


def texts(value: Any, folder: Path) -> tuple[str, ...]:
    return tuple(text(each, folder) for each in (value if isinstance(value, list) else [value]))


def flag(value: Any, folder: Path) -> bool:
    if not isinstance(value, bool):
        raise _wrong(value, "true or false, without quotes")
    return value


def whole(least: int, most: int = 1_000_000) -> Check:
    def check(value: Any, folder: Path) -> int:
        if type(value) is not int or not least <= value <= most:
            quotes = ", without quotes" if isinstance(value, str) else ""
            raise _wrong(value, f"a whole number from {least} to {most}{quotes}")
        return value

    return check


def number(*, zero: bool = False) -> Check:
    def check(value: Any, folder: Path) -> float:
        if type(value) not in (int, float) or not 0 <= value < 1e15 or not (value or zero):
            unit = ", without quotes or a unit" if isinstance(value, str) else ""
            raise _wrong(value, f"a number {'from' if zero else 'above'} 0{unit}")
        return float(value)

    return check


def choice(choices: Iterable[str]) -> Check:
    def check(value: Any, folder: Path) -> str:
        if text(value, folder) not in choices:
            raise InputError(f"cannot use {value!r}. {suggest(value, choices)}")
        return str(value)

    return check


def path(value: Any, folder: Path) -> Path:
    """A file or a folder that exists."""
    found = folder / os.path.expanduser(text(value, folder))  # noqa: PTH111 (never raises)
    remedy = "Paths are relative to the suite's file, and are written with /."
    try:
        found.stat()
    except FileNotFoundError:
        if found.parent.is_dir() and os.access(found.parent, os.R_OK):
            remedy = suggest(found.name, sorted(p.name for p in found.parent.iterdir()), remedy)
        raise InputError(f"there is no {str(found)!r}. {remedy}") from None
    except OSError as error:
        raise InputError(f"cannot read {str(found)!r}: {error.strerror}. {remedy}") from None
    return found


def model(value: Any, folder: Path) -> Path:
    """A path, or a name on Hugging Face, which stays relative."""
    from tvmdeploy.frontend.generative.kinds import is_generative

    owner = text(value, folder).partition("/")[0]
    is_path = any(os.path.lexists(each) for each in (folder / owner, owner))
    if not is_path and is_generative(value, None):
        return Path(value)
    return path(value, folder)


def file(value: Any, folder: Path) -> Path:
    if (found := path(value, folder)).is_dir():
        raise InputError(f"{str(found)!r} is a folder. Name a file.")
    return found


def program(value: Any, folder: Path) -> str | Path:
    return file(value, folder) if "/" in text(value, folder) else value


def where(value: Any, folder: Path) -> str:
    if text(value, folder) == "local" or re.fullmatch(r"adb(:\S+)?", value):
        return str(value)
    if value.startswith("ssh://"):
        # Imported here because paramiko is slow to load.
        from tvmdeploy.devices.ssh_config import parse_address

        parse_address(value)
        return str(value)
    forms = "Choose local, adb, adb:SERIAL or ssh://[user@]host[:port]."
    if value in PROCESSORS:
        forms += f' For the processor, write device = "{value}".'
    elif address := re.fullmatch(r"ssh:/?(.+)|([^:/]+@.+)", value):
        forms = f"Did you mean {'ssh://' + (address[1] or address[2])!r}?"
    raise InputError(f"cannot run on {value!r}. {suggest(value, ['local', 'adb'], forms)}")


def processor(value: Any, folder: Path) -> str:
    if text(value, folder) not in PROCESSORS:
        remedy = 'Choose cpu or cl. A phone or board goes in the key "on".'
        raise InputError(f"cannot use {value!r}. {suggest(value, PROCESSORS, remedy)}")
    return "cpu" if PROCESSORS[value] == "cpu" else "cl"


def cpus(value: Any, folder: Path) -> str:
    written = str(value) if type(value) is int else value
    if not (isinstance(written, str) and (written in ("big", "little") or parse_cpus(written))):
        raise _wrong(value, '"big", "little" or a list in quotes, such as "0,4-7"')
    return written


def text_or_index(value: Any, folder: Path) -> str | int:
    return value if type(value) is int and value >= 0 else text(value, folder)


def any_tag(name: str) -> dict[str, str] | None:
    """Only TVM knows its tags, such as raspberry-pi/4b-aarch64, so compiling checks them."""
    return {"kind": "llvm"} if "/" in name else None


def target(value: Any, folder: Path) -> str | Path:
    is_file = text(value, folder).endswith(".json") or os.path.isfile(folder / value)  # noqa: PTH113
    found = file(value, folder) if is_file else value
    parse_target(found, find_tag=any_tag)
    return found


def passes(value: Any, folder: Path) -> tuple[str, ...]:
    return tuple(sorted(pass_names(texts(value, folder), OPTIONAL_PASSES, "disable")))


def shapes(value: Any, folder: Path) -> dict[str, tuple[int | str, ...]]:
    if not isinstance(value, dict) or not all(
        isinstance(shape, list) and all(isinstance(size, str) or _is_size(size) for size in shape)
        for shape in value.values()
    ):
        raise _wrong(value, 'a table such as { x = [1, 3, 224, 224], "input.1" = [1, "1..512"] }')
    return {
        name: tuple(size if isinstance(size, int) else show_extent(size) for size in shape)
        for name, shape in checked_shapes(value).items()
    }


def dims(value: Any, folder: Path) -> dict[str, int]:
    if not isinstance(value, dict) or not all(map(_is_size, value.values())):
        raise _wrong(value, "a table of sizes, such as { batch = 1, length = 128 }")
    return value


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def constants(value: Any, folder: Path) -> dict[str, Any] | Path:
    if isinstance(value, str):
        return file(value, folder)
    if not isinstance(value, dict) or not all(map(_is_numeric, value.values())):
        raise _wrong(value, "an npz file, or a table such as { rate = 16000 }")
    return value


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))


def options(value: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(
        isinstance(each, str | int | float) for each in value.values()
    ):
        raise _wrong(value, 'a table with quoted keys, such as { "tirx.disable_vectorize" = true }')
    return value
