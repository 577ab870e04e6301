"""Opening and validating a package. A tar is read in place and never extracted."""

import json
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

from tvmdeploy.errors import InputError
from tvmdeploy.files import FileSpan, StrPath
from tvmdeploy.package.manifest import (
    FORMAT_VERSION,
    GRAPH,
    MEMBER_NAMES,
    PROGRAMS,
    Manifest,
    parse_manifest,
)

MAX_GRAPH_BYTES = 256 << 20
MAX_TAR_MEMBERS = 1024

_RECOMPILE = "Make one with `tvmdeploy compile MODEL -o PACKAGE.tar`."
_COMPRESSED_MAGICS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_TVMC_ONLY_MEMBERS = frozenset(["mod.tar", "lib.so", "lib.tar"])


class Package:
    """A compiled model: a tar, or the folder unpacked from it. Raises InputError if unusable.

    `inputs` and `outputs` are in the model's order, `plans` has the device of each plan (`cpu` or
    `opencl`), and `graph` is the parsed mod.json.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        try:
            self.members = _find_members(self.path)
            self.graph = _read_graph(self.path, self.members[GRAPH])
        except FileNotFoundError:
            raise InputError(f"package {path} does not exist. {_RECOMPILE}") from None
        except OSError as error:
            raise InputError(
                f"cannot read package {path}: {error.strerror}. Check the path and its permissions."
            ) from error
        manifest = _read_manifest(self.path, self.graph)
        self.target = manifest.target
        self.inputs = manifest.inputs
        self.outputs = manifest.outputs
        self.plans = manifest.plans
        self._checksums = manifest.checksums
        if PROGRAMS not in self._checksums:
            self.members.pop(PROGRAMS, None)
        elif PROGRAMS not in self.members:
            raise _damaged(self.path, f"it lacks {PROGRAMS}")
        for name, checksum in self._checksums.items():
            if (size := self.members[name].size) != checksum.size:
                raise _damaged(self.path, f"{name} has {size} bytes instead of {checksum.size}")

    @property
    def size(self) -> int:
        """Bytes of code, graph and weights."""
        return sum(member.size for member in self.members.values())

    def sha256(self, name: str) -> str:
        """A member's digest. The code's and the weights' are as recorded, not computed."""
        recorded = self._checksums.get(name)
        return recorded.sha256 if recorded else self.members[name].sha256()

    def verify(self, name: str) -> None:
        """Read a member in full, and raise InputError unless it has its recorded digest."""
        if self.members[name].sha256() != self.sha256(name):
            raise _damaged(self.path, f"{name} does not match its checksum")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r})"


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(
        f"package {path} is truncated or damaged: {reason}. Copy or compile it again."
    )


def _foreign(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is not a tvmdeploy package: {reason}. {_RECOMPILE}")


def _from_tvmc(path: Path) -> InputError:
    return InputError(
        f"{path} is an archive from the old tvmc, whose code needs a TVM runtime that no longer "
        "exists. Compile the original model again with `tvmdeploy compile`."
    )


def _find_members(path: Path) -> dict[str, FileSpan]:
    if path.is_dir():
        files = (path / name for name in (*MEMBER_NAMES, PROGRAMS, *_TVMC_ONLY_MEMBERS))
        members = {file.name: FileSpan.whole(file) for file in files if file.is_file()}
    elif path.exists() and not path.is_file():
        raise _foreign(path, "it is neither a file nor a folder")
    else:
        members = _find_tar_members(path)
    missing = [name for name in MEMBER_NAMES if name not in members]
    if missing and _TVMC_ONLY_MEMBERS & members.keys():
        raise _from_tvmc(path)
    if len(missing) == len(MEMBER_NAMES):
        raise _foreign(path, f"it holds none of {', '.join(missing)}")
    if missing:
        raise _damaged(path, f"it lacks {' and '.join(missing)}")
    return {name: members[name] for name in (*MEMBER_NAMES, PROGRAMS) if name in members}


def _find_tar_members(path: Path) -> dict[str, FileSpan]:
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(_COMPRESSED_MAGICS):
        raise InputError(f"{path} is compressed, and a package is a plain tar. Decompress it.")
    members: dict[str, FileSpan] = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for count, entry in enumerate(archive):
                if count == MAX_TAR_MEMBERS:
                    raise _foreign(path, f"it has more than {MAX_TAR_MEMBERS} entries")
                name = _checked_name(path, entry)
                if name in members:
                    raise _damaged(path, f"it holds {name!r} twice")
                if entry.isreg():
                    members[name] = FileSpan(path, entry.offset_data, entry.size)
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        if members or start.startswith(MEMBER_NAMES[0].encode()):
            raise _damaged(path, str(error)) from error
        raise _foreign(path, "it is not a tar archive" if start else "it is empty") from error
    return members


def _checked_name(path: Path, entry: tarfile.TarInfo) -> str:
    name = PurePosixPath(entry.name)
    if name.is_absolute() or ".." in name.parts:
        problem = "escapes the archive"
    elif entry.issparse() or not (entry.isreg() or entry.isdir()):
        problem = "is a link or a special file"
    else:
        return str(name)
    raise InputError(
        f"package {path} is unsafe: its entry {entry.name!r} {problem}. "
        "Do not unpack it; compile the model yourself with `tvmdeploy compile`."
    )


def _read_graph(path: Path, member: FileSpan) -> dict[str, Any]:
    if member.size > MAX_GRAPH_BYTES:
        raise _damaged(path, f"{GRAPH} is larger than {MAX_GRAPH_BYTES >> 20} MiB")
    try:
        with member.open() as reader:
            graph = json.load(reader)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"{GRAPH} is not valid JSON ({error})") from error
    if not isinstance(graph, dict) or "nodes" not in graph:
        raise _foreign(path, f"{GRAPH} does not describe a graph")
    return graph


def _read_manifest(path: Path, graph: dict[str, Any]) -> Manifest:
    metadata = graph.get("metadata")
    if not isinstance(metadata, dict) or "format_version" not in metadata:
        raise _from_tvmc(path)
    version = metadata["format_version"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"package {path} has format version {version}, and this tvmdeploy reads up to "
            f"{FORMAT_VERSION}. Upgrade tvmdeploy, or compile the model again with this version."
        )
    if version != FORMAT_VERSION:
        raise _damaged(path, f"{version!r} is not a format version")
    try:
        return parse_manifest(metadata)
    except ValueError as error:
        raise _damaged(path, f"in {GRAPH}, {error}") from error
