"""Opening and validating a package. A tar is read in place and never extracted."""

import dataclasses
import json
import os
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from tvmdeploy.errors import InputError
from tvmdeploy.files import FileSpan, StrPath
from tvmdeploy.package.checksums import Checksum, read_checksums
from tvmdeploy.package.encoding import FORMAT_VERSION, damaged, decode_manifest
from tvmdeploy.package.generation import file_tensor_name
from tvmdeploy.package.manifest import GRAPH, MEMBER_NAMES, PARAMS, PROGRAMS
from tvmdeploy.package.params import read_params
from tvmdeploy.package.plan import DEVICE_TYPES
from tvmdeploy.package.sealing import Seal, SealedSpan, is_sealed, read_key

MAX_GRAPH_BYTES = 256 << 20
MAX_TAR_MEMBERS = 1024

_RECOMPILE = "Make one with `tvmdeploy compile MODEL -o PACKAGE.tar`."
_COMPRESSED_MAGICS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_TVMC_ONLY_MEMBERS = frozenset(["mod.tar", "lib.so", "lib.tar"])


class Package:
    """A compiled model: a tar, or the folder unpacked from it. Raises InputError if unusable.

    `methods` are its entry points. `inputs` and `outputs`, in the model's order, are those of the
    first method, and `plans` has the devices (`cpu` or `opencl`) that its variants are for.
    `manifest` is all of mod.json as typed records, and `graph` the same as parsed JSON.
    A sealed package needs its `key_file`, unless `path` is a Package that was opened with it.
    """

    def __init__(self, path: StrPath, *, key_file: StrPath | None = None) -> None:
        seal: Seal | None = path.seal if isinstance(path, Package) else None
        self._open(path, seal if key_file is None else Seal(Path(path), read_key(key_file)))

    def _open(self, path: StrPath, seal: Seal | None) -> None:
        self.path, self.seal = Path(path), seal
        path = os.fspath(path)
        try:
            self.members = _find_members(self.path, self.seal)
            self.graph = _read_graph(self.path, self.members[GRAPH])
        except FileNotFoundError:
            raise InputError(f"package {path} does not exist. {_RECOMPILE}") from None
        except OSError as error:
            raise InputError(
                f"cannot read package {path}: {error.strerror}. Check the path and its permissions."
            ) from error
        _check_version(self.path, self.graph)
        self._checksums = _checked_checksums(self.path, self.graph)
        self.manifest = decode_manifest(self.graph, self.path)
        self.target, self.methods = self.manifest.target, self.manifest.methods
        default = self.methods[0]
        self.inputs, self.outputs = default.inputs, default.outputs
        devices = dict.fromkeys(variant.device for variant in default.variants)
        self.plans = tuple(device for device in devices if device in DEVICE_TYPES)
        if PROGRAMS not in self._checksums:
            self.members.pop(PROGRAMS, None)
        elif PROGRAMS not in self.members:
            raise damaged(self.path, f"it lacks {PROGRAMS}")
        for name, checksum in self._checksums.items():
            if (size := self.members[name].size) != checksum.size:
                raise damaged(self.path, f"{name} has {size} bytes instead of {checksum.size}")

    @classmethod
    def from_seal(cls, seal: Seal) -> "Package":
        """For a key that is in memory already."""
        package = cls.__new__(cls)
        package._open(seal.path, seal)
        return package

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
            raise damaged(self.path, f"{name} does not match its checksum")

    def read_file(self, name: str) -> bytes:
        """One of `manifest.generation.files`, such as tokenizer.json."""
        files = self.manifest.generation.files if self.manifest.generation else {}
        if name not in files:
            remedy = f"Name one of {', '.join(files)}." if files else "It carries none."
            raise InputError(f"package {self.path} has no file named {name!r}. {remedy}")
        try:
            with self.members[PARAMS].open() as reader:
                tensors = read_params(reader, self.members[PARAMS].size)
                content = next((data for each, data in tensors if each == files[name]), b"")
        except ValueError as error:
            raise damaged(self.path, f"in {PARAMS}, {error}") from error
        if file_tensor_name(content) != files[name]:
            raise damaged(self.path, f"{name} does not match its checksum")
        return content

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r})"


def _foreign(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is not a tvmdeploy package: {reason}. {_RECOMPILE}")


def _from_tvmc(path: Path) -> InputError:
    return InputError(
        f"{path} is an archive from the old tvmc, whose code needs a TVM runtime that no longer "
        "exists. Compile the original model again with `tvmdeploy compile`."
    )


def _find_members(path: Path, seal: Seal | None) -> dict[str, FileSpan]:
    if path.is_dir():
        if seal:
            raise InputError(f"package {path} is a folder, so it is not sealed. Give no key.")
        files = (path / name for name in (*MEMBER_NAMES, PROGRAMS, *_TVMC_ONLY_MEMBERS))
        members = {file.name: FileSpan.whole(file) for file in files if file.is_file()}
    elif path.exists() and not path.is_file():
        raise _foreign(path, "it is neither a file nor a folder")
    elif not seal and is_sealed(path):
        raise InputError(
            f"package {path} is sealed. Give its --key-file to `run`, `generate`, `verify` or "
            "`inspect`; `bench` and a tracker's devices take only packages that are not sealed."
        )
    else:
        members = _find_tar_members(seal.plain_text() if seal else FileSpan.whole(path))
    missing = [name for name in MEMBER_NAMES if name not in members]
    if missing and _TVMC_ONLY_MEMBERS & members.keys():
        raise _from_tvmc(path)
    if len(missing) == len(MEMBER_NAMES):
        raise _foreign(path, f"it holds none of {', '.join(missing)}")
    if missing:
        raise damaged(path, f"it lacks {' and '.join(missing)}")
    return {name: members[name] for name in (*MEMBER_NAMES, PROGRAMS) if name in members}


def _find_tar_members(tar: FileSpan) -> dict[str, FileSpan]:
    path = tar.path
    with _open_whole(tar) as file:
        start = file.read(tarfile.BLOCKSIZE)
    if start.startswith(_COMPRESSED_MAGICS):
        raise InputError(f"{path} is compressed, and a package is a plain tar. Decompress it.")
    members: dict[str, FileSpan] = {}
    try:
        with _open_whole(tar) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, entry in enumerate(archive):
                if count == MAX_TAR_MEMBERS:
                    raise _foreign(path, f"it has more than {MAX_TAR_MEMBERS} entries")
                name = _checked_name(path, entry)
                if name in members:
                    raise damaged(path, f"it holds {name!r} twice")
                if entry.isreg():
                    members[name] = dataclasses.replace(
                        tar, offset=entry.offset_data, size=entry.size
                    )
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        if members or start.startswith(MEMBER_NAMES[0].encode()):
            raise damaged(path, str(error)) from error
        raise _foreign(path, "it is not a tar archive" if start else "it is empty") from error
    return members


def _open_whole(tar: FileSpan) -> BinaryIO:
    """A plain span's own reader cannot seek."""
    return tar.open() if isinstance(tar, SealedSpan) else tar.path.open("rb")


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
        raise damaged(path, f"{GRAPH} is larger than {MAX_GRAPH_BYTES >> 20} MiB")
    try:
        with member.open() as reader:
            graph = json.load(reader)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{GRAPH} is not valid JSON ({error})") from error
    if not isinstance(graph, dict) or "nodes" not in graph:
        raise _foreign(path, f"{GRAPH} does not describe a graph")
    return graph


def _check_version(path: Path, graph: dict[str, Any]) -> None:
    metadata = graph.get("metadata")
    if not isinstance(metadata, dict) or "format_version" not in metadata:
        raise _from_tvmc(path)
    version = metadata["format_version"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"package {path} has format version {version}, and this tvmdeploy reads up to "
            f"{FORMAT_VERSION}. Upgrade tvmdeploy, or compile the model again with this version."
        )
    if type(version) is not int or version < 1:
        raise damaged(path, f"{version!r} is not a format version")


def _checked_checksums(path: Path, graph: dict[str, Any]) -> dict[str, Checksum]:
    try:
        return read_checksums(graph)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"in {GRAPH}, {error}") from error
