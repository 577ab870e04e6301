"""Reading parts of files, and writing files so that a failure never leaves half of one."""

import contextlib
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tvmdeploy.errors import InputError

StrPath = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class FileSpan:
    """A range of bytes in a file, such as one member of a tar."""

    path: Path
    offset: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "FileSpan":
        return cls(path, 0, path.stat().st_size)

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            remaining = self.size
            while remaining and (chunk := file.read(min(remaining, _CHUNK_BYTES))):
                remaining -= len(chunk)
                yield chunk

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def check_writable(path: StrPath) -> None:
    """Raise now the error that writing `path` would raise after the long work."""
    with _explained(path):
        if _is_stream(Path(path)):
            return
        temporary = _temporary_beside(_resolve(path))
        temporary.touch(exist_ok=False)
        temporary.unlink()


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block succeeds, and vanishes otherwise."""
    with _explained(path):
        if _is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
            return
        destination = _resolve(path)
        temporary = _temporary_beside(destination)
        try:
            with temporary.open("xb") as file:
                yield file
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Pipes and devices such as /dev/null must be written into, never replaced."""
    try:
        mode = path.stat().st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)


def _resolve(path: StrPath) -> Path:
    """Follow links, so that the file behind a link is replaced and the link stays."""
    destination = Path(os.path.realpath(path))
    if destination.is_dir():
        raise InputError(f"cannot write {path}: it is a folder. Name a file instead.")
    if not destination.parent.is_dir():
        raise InputError(
            f"cannot write {path}: there is no folder {destination.parent}. "
            "Create it, or choose another path."
        )
    return destination


def _temporary_beside(destination: Path) -> Path:
    return destination.with_name(f".tvmdeploy-{secrets.token_hex(8)}.part")


@contextlib.contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}. "
            "Choose a writable path with enough free space."
        ) from error
