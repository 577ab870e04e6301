"""`--config`: a JSON file of options for compile and tune, in tvmc's format."""

import argparse
import contextlib
import difflib
import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tvmdeploy.cli.tvmc_flags import refuse_dropped
from tvmdeploy.errors import InputError, UsageError

_FOLDER_VARIABLE = "TVM_CONFIGS_JSON_DIR"
_DEFAULT = "default"

_log = logging.getLogger(__name__)


def add_config_argument(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "--config",
        dest=name,
        metavar="NAME|FILE",
        help="a JSON file of options for compile and tune; the command line wins",
    )


def configured_options(
    path: Path | None, verb: str, parsers: Mapping[str, argparse.ArgumentParser]
) -> dict[str, Any]:
    """The parsed values for `verb`, by attribute. Options of the other `parsers` are skipped."""
    if path is None:
        return {}
    _log.info("reading options from %s", path)
    flags = {each: _flags_of(parser) for each, parser in parsers.items()}
    known = {key for each in flags.values() for key in each}
    options: dict[str, Any] = {}
    try:
        for written, value in _entries(_read(path)):
            key = _normal(written)
            if key not in known:
                raise UsageError(_unknown(written, known))
            if key in flags[verb] and value is not None:
                flag, action = flags[verb][key]
                if action.dest in options:
                    raise UsageError(f"{flag} is set twice. Keep one.")
                options[action.dest] = _parse(parsers[verb], flag, action, value)
    except (UsageError, argparse.ArgumentError) as error:
        raise UsageError(f"in {path}: {error}") from error
    return options


def find_config(name: str | None) -> Path | None:
    name = _DEFAULT if name is None else name
    if name != _DEFAULT and Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    # Only a folder that the user has named may change a command that has no --config.
    folder = os.environ.get(_FOLDER_VARIABLE) or (None if name == _DEFAULT else "configs")
    found = sorted(Path(folder).rglob("*.json")) if folder else []
    matching = [path for path in found if name in (path.name, path.stem)]
    if matching or name == _DEFAULT:
        return min(matching, key=lambda path: len(path.parts), default=None)
    has = f" That folder has {', '.join(path.stem for path in found)}." if found else ""
    raise InputError(
        f"the config {name!r} is neither a file nor a name in {folder}.{has} "
        f"Give a JSON file's path, or set {_FOLDER_VARIABLE} to its folder."
    )


def _read(path: Path) -> dict[str, Any]:
    example = 'Write a JSON object, such as {"target": "android-arm64", "opt-level": 2}.'
    try:
        # From bytes, json takes a byte order mark and UTF-16 too.
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read the config {path}: {error}. {example}") from error
    if not isinstance(document, dict):
        raise InputError(f"the config {path} is not an object. {example}")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise UsageError(f"{key!r} is set twice. Keep one.")
        document[key] = value
    return document


def _normal(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _flags_of(parser: argparse.ArgumentParser) -> dict[str, tuple[str, argparse.Action]]:
    return {
        _normal(flag): (flag, action)
        for action in parser._actions
        for flag in action.option_strings
        if flag.startswith("--") and flag not in ("--help", "--config", "--verbose")
    }


def _unknown(key: str, known: set[str]) -> str:
    close = difflib.get_close_matches(_normal(key).lower(), [*sorted(known), "targets"], 1, 0.75)
    if not (close and close[0].startswith("target")):
        refuse_dropped(f"--{_normal(key)}")
    remedy = f"Did you mean {close[0]!r}?" if close else "Keys are the long flags of --help."
    return f"{key!r} is no option of compile or tune. {remedy}"


def _entries(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Spell tvmc's special keys as ordinary options."""
    for key, value in document.items():
        if key == "targets" and value is not None:
            yield "target", _joined_targets(value)
        elif key in ("executor", "runtime") and isinstance(value, dict):
            for name, item in value.items():
                yield key if name == "kind" else f"{key}-{value.get('kind')}-{name}", item
        else:
            yield key, value


def _joined_targets(targets: Any) -> dict[str, Any]:
    if not (
        isinstance(targets, list)
        and len(targets) in (1, 2)
        and all(isinstance(each, dict) and "kind" in each for each in targets)
    ):
        raise UsageError(
            "'targets' must list a target and at most a host, each with its kind. "
            'Write it as [{"kind": "opencl"}, {"kind": "llvm", "mcpu": "cortex-a76"}].'
        )
    return dict(targets[0], host=targets[1]) if targets[1:] else dict(targets[0])


def _parse(parser: argparse.ArgumentParser, flag: str, action: argparse.Action, value: Any) -> Any:
    """Through the verb's own parser, so that a file is checked just as a command line is."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{flag} is {value!r}. Give true or false.")
        return value
    words = _words(flag, value)
    if action.nargs == "+":
        return words
    if isinstance(action, argparse._AppendAction):
        line = [f"{flag}={word}" for word in words]
    elif flag == "--cross-compiler-options" and isinstance(value, list):
        line = [f"{flag}={shlex.join(words)}"]
    elif len(words) == 1 or flag.startswith(("--input-", "--target-", "--tasks", "--cpus")):
        line = [f"{flag}={','.join(words)}"]
    else:
        raise UsageError(f"{flag} is {value!r}. Give one value.")
    with _raising(parser):
        return getattr(parser.parse_args(["MODEL", *line]), action.dest)


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, dict) and flag not in ("--target", "--target-host"):
        if flag == "--input-shapes":
            value = {name: _shape_text(shape) for name, shape in value.items()}
        separator = ":" if flag.startswith("--input-") else "="
        return [f"{name}{separator}{_text(item)}" for name, item in value.items()]
    return [_text(item) for item in (value if isinstance(value, list) else [value])]


def _shape_text(shape: Any) -> Any:
    if not isinstance(shape, list):
        return shape
    return f"[{','.join('?' if size is None else _text(size) for size in shape)}]"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@contextlib.contextmanager
def _raising(parser: argparse.ArgumentParser) -> Iterator[None]:
    parser.exit_on_error = False
    try:
        yield
    finally:
        parser.exit_on_error = True
