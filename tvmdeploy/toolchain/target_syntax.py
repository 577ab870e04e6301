"""Reads tvmc's ways to write a target: a file, JSON, or text such as "opencl, llvm -mcpu=x"."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import read_text
from tvmdeploy.toolchain.target_options import (
    OPTION_TYPES,
    PORTABLE,
    PRESETS,
    Options,
    typed_option,
)

TargetLike = str | Path | Mapping[str, Any]
Kinds = dict[str, Options]
TagFinder = Callable[[str], Mapping[str, Any] | None]

_EXAMPLE = 'Write it like "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72".'
_HOST_NAME = "|".join(["llvm", r"[\w-]+/[\w./-]+", *PRESETS])
# A comma belongs to a word, as in -mattr=+a,+b, unless a space or the host's name follows it.
_TOKEN = re.compile(
    rf"""\s*(,|(?:[^\s,'"]|'[^']*'|"[^"]*"|,(?![\s,]|$|(?:{_HOST_NAME})(?:[\s,]|$)))+)"""
)


def read_kinds(
    target: TargetLike | None, host: TargetLike | None = None, find_tag: TagFinder | None = None
) -> Kinds:
    """The typed options of each kind. There is always an llvm kind, for the CPU's code."""
    reader = _Reader(find_tag)
    kinds = reader.read(target)
    _add_host(kinds, reader.read(host))
    return kinds


def as_json(kinds: Kinds) -> dict[str, Any]:
    """TVM's form of a target, which `read_kinds` also reads."""
    cpu = {"kind": "llvm", **kinds["llvm"]}
    return {"kind": "opencl", **kinds["opencl"], "host": cpu} if "opencl" in kinds else cpu


def _add_host(kinds: Kinds, host: Kinds) -> None:
    if "opencl" in host:
        raise UsageError('the host must be an llvm target. Write the device first: "opencl, llvm".')
    cpu = kinds.setdefault("llvm", {})
    for name, value in host.get("llvm", {}).items():
        if cpu.setdefault(name, value) != value:
            raise UsageError(
                f"the target and its host disagree on -{name}: {cpu[name]!r} and {value!r}. "
                "Give it once."
            )


class _Reader:
    def __init__(self, find_tag: TagFinder | None) -> None:
        self._find_tag = find_tag

    def read(self, target: TargetLike | None) -> Kinds:
        if target is None:
            return {}
        if isinstance(target, Mapping):
            return self._from_json(target)
        text = str(target)
        if isinstance(target, Path) or _names_a_file(text):
            try:
                text = read_text(text)
            except OSError as error:
                raise InputError(
                    f"cannot read the target file {target}: {error}. Check the path."
                ) from error
            except UnicodeError as error:
                raise InputError(
                    f"the target file {target} is not UTF-8 text. Save it as UTF-8."
                ) from error
        return self._from_string(text.strip())

    def _from_string(self, text: str) -> Kinds:
        if not text.startswith("{"):
            return self._from_text(text)
        try:
            return self._from_json(json.loads(text))
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(
                f'the target is not valid JSON: {error}. Write it like {{"kind": "llvm"}}.'
            ) from error

    def _from_json(self, entries: Mapping[str, Any]) -> Kinds:
        name = entries.get("kind") or entries.get("tag")
        if not isinstance(name, str):
            raise UsageError('the target has no "kind". Add "kind": "llvm" or "opencl".')
        # TVM derives the feature.* entries, and writes them when it exports a target.
        options = {
            key: value
            for key, value in entries.items()
            if key not in ("kind", "host") and not key.startswith("feature.")
        }
        kinds = self._named(name, options)
        if isinstance(host := entries.get("host"), Mapping):
            _add_host(kinds, self._from_json(host))
        elif host is not None:
            _add_host(kinds, self._from_string(str(host)))
        return kinds

    def _from_text(self, text: str) -> Kinds:
        device, *hosts = (self._named(words[0], _options(words[1:])) for words in _split(text))
        if len(hosts) > 1 or (hosts and "opencl" not in device):
            raise UsageError(
                f"the target {text!r} has its kinds repeated or out of order. "
                'Write "llvm" or "opencl, llvm".'
            )
        for host in hosts:
            _add_host(device, host)
        return device

    def _named(self, name: str, options: Mapping[str, Any]) -> Kinds:
        """A kind, a preset or one of TVM's tags, with `options` on top."""
        kinds: Kinds
        if name in OPTION_TYPES:
            kinds = {name: {}}
        elif name in PRESETS:
            kinds = {"llvm": dict(PRESETS[name])}
        elif self._find_tag and (tagged := self._find_tag(name)):
            kinds = self._from_json(tagged)
        else:
            raise UsageError(
                f"the target {name!r} is not supported. Use llvm, opencl, a file, or one of: "
                f"{', '.join(PRESETS)}."
            )
        kind = next(iter(kinds))
        kinds[kind] |= {key: typed_option(kind, key, value) for key, value in options.items()}
        if name in PRESETS and not options.keys() & {"mcpu", "mattr"}:
            kinds[kind]["keys"] = [*kinds[kind].get("keys", ()), PORTABLE]
        return kinds


def _names_a_file(text: str) -> bool:
    try:
        return Path(text).is_file() or text.endswith(".json")
    except OSError:  # Too long for a path.
        return False


def _split(text: str) -> list[list[str]]:
    """The words of each kind, without their quotes."""
    parts: list[list[str]] = [[]]
    position = 0
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token[1] == ",":
            parts.append([])
        else:
            lexer = shlex.shlex(token[1], posix=True)
            lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
            parts[-1] += lexer
    if position < len(text) or not all(parts):
        raise UsageError(f"cannot read the target {text!r}. {_EXAMPLE}")
    return parts


def _options(words: list[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for word in words:
        name, has_value, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            raise UsageError(f"the target has a stray word {word!r}. {_EXAMPLE}")
        if name in options:
            raise UsageError(f"the target has -{name} twice. Keep one.")
        options[name] = value if has_value else True
    return options
