"""The file of tuning records (docs/tuning.md)."""

import json
import logging
import math
import os
import re
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from tvmdeploy.errors import InputError
from tvmdeploy.files import StrPath, atomic_write, open_text
from tvmdeploy.toolchain.target import Target

FORMAT_VERSION = 1
TRIAL, CHOICE = "trial", "choice"

_VERSION_KEY = "tvmdeploy_record"
_START = f'{{"{_VERSION_KEY}"'
# Concatenation can put several records on a line, and a byte order mark before any of them.
_JOINT = re.compile(rf"\ufeff|(?={re.escape(_START)})")
_REMEDY = "Make records with `tvmdeploy tune MODEL -o NEW_FILE.jsonl`."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceModel:
    """What decides a kernel's speed. `name` is the processor's, or for OpenCL the GPU's."""

    name: str
    cores: int
    threads: int
    cpus: str = ""  # the choice of cores, if one was made
    at: str = ""  # the sizes of the model's open dimensions

    def __str__(self) -> str:
        chosen = f", --cpus {self.cpus}" if self.cpus else ""
        chosen += f", at {self.at}" if self.at else ""
        return f"{self.name} ({self.threads} of {self.cores} cores{chosen})"


@dataclass(frozen=True)
class Record:
    """A trial is one measurement, with `ms` or an `error`. A choice is what to compile with."""

    kind: str
    target: str
    device: DeviceModel
    workload: dict[str, Any]
    config: dict[str, int]
    ms: float | None = None
    error: str | None = None
    time: float = field(default_factory=time.time)


def target_key(target: Target, runs_on: str) -> str:
    """A CPU kernel is the same whichever GPU is beside it. Maker and core only pick defaults."""
    opencl = target.opencl if runs_on == "opencl" else None
    return str(replace(target, opencl=opencl, is_amd=False, is_portable=False, core=""))


def read_records(path: StrPath) -> list[Record]:
    """The records, oldest first. Lines that a killed writer left unfinished are skipped."""
    records: list[Record] = []
    try:
        with open_text(path, errors="replace") as file:
            for number, line in enumerate(file, 1):
                parts = filter(None, map(str.strip, _JOINT.split(line)))
                records += filter(None, (_read_record(part, path, number) for part in parts))
    except FileNotFoundError:
        raise InputError(f"the tuning records {path} do not exist. {_REMEDY}") from None
    except OSError as error:
        raise InputError(
            f"cannot read the tuning records {path}: {error.strerror}. Check the path."
        ) from error
    return sorted(records, key=lambda record: record.time)


def _read_record(line: str, path: StrPath, number: int) -> Record | None:
    place = f"line {number} of {path}"
    try:
        document = json.loads(line)
    except (ValueError, RecursionError):
        if _START.startswith(line[: len(_START)]):
            _log.warning("skipping %s, which was cut short or is not valid JSON", place)
            return None
        document = None
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        if isinstance(document, dict) and document.keys() & {"input", "i"}:
            raise InputError(
                f"{path} is a log of AutoTVM or the auto-scheduler, whose schedules no longer "
                f"exist. {_REMEDY}"
            )
        raise InputError(f"{place} is not a tuning record. {_REMEDY}")
    if document[_VERSION_KEY] != FORMAT_VERSION:
        raise InputError(
            f"{place} has format version {document[_VERSION_KEY]!r}, and this tvmdeploy reads "
            f"{FORMAT_VERSION}. Upgrade tvmdeploy."
        )
    try:
        return _parse(document)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{place} is damaged ({error!r}). Delete that line.") from error


def _parse(document: dict[str, Any]) -> Record:
    device, ms = document["device"], document.get("ms")
    if ms is not None and not 0 < ms < math.inf:
        raise ValueError("ms is not a positive number")
    return Record(
        kind=str(document["kind"]),
        target=str(document["target"]),
        device=DeviceModel(
            str(device["name"]),
            int(device["cores"]),
            int(device["threads"]),
            str(device.get("cpus", "")),
            str(device.get("at", "")),
        ),
        workload=dict(document["workload"]),
        config=dict(document["config"]),
        ms=ms,
        error=document.get("error"),
        time=float(document["time"]),
    )


class RecordWriter:
    """Appends from any thread. A record has left the process when `append` returns."""

    def __init__(self, path: StrPath) -> None:
        self._path = Path(path)
        self._lock = threading.Lock()

    def append(self, *records: Record) -> None:
        text = b"".join(map(_encode, records))
        try:
            with self._lock, self._open() as file:
                if size := file.seek(0, os.SEEK_END):
                    file.seek(size - 1)
                    text = text if file.read(1) == b"\n" else b"\n" + text
                file.write(text)
        except OSError as error:
            raise InputError(
                f"cannot write {self._path}: {error.strerror or error}. "
                "Choose a writable file with enough free space."
            ) from error

    def _open(self) -> BinaryIO:
        """A file that was saved as UTF-16 becomes UTF-8 again, as the new records are."""
        if self._path.is_file():
            with open_text(self._path, errors="replace") as saved:
                if not saved.encoding.startswith("utf-8"):
                    with atomic_write(self._path) as file:
                        file.write(saved.read().encode())
        return self._path.open("a+b")


def _encode(record: Record) -> bytes:
    fields = vars(record) | {"device": {k: v for k, v in vars(record.device).items() if v != ""}}
    document = {_VERSION_KEY: FORMAT_VERSION} | {k: v for k, v in fields.items() if v is not None}
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"
