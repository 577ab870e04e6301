"""An AArch64 Python with the peers' own wheels, which qemu runs as one of the modelled cores."""

import functools
import getpass
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.arm.cores import Core
from benchmarks.arm.products import hollow
from benchmarks.peers.runtimes import LITERT, MNN, ONNX_RUNTIME
from benchmarks.processes import made, run_command
from tvmdeploy.errors import MissingDependencyError

WHEELS = {
    LITERT: "ai-edge-litert==2.4.1",
    MNN: "MNN==3.6.1",
    ONNX_RUNTIME: "onnxruntime==1.32.0",
}
# The libraries with each peer's kernels.
_KERNELS = {
    LITERT: ("ai_edge_litert/libLiteRt.so", "ai_edge_litert/libpywrap_litert_common.so"),
    MNN: ("_mnncengine.*.so",),
    ONNX_RUNTIME: ("onnxruntime/capi/onnxruntime_pybind11_state.*.so",),
}
_SUITE, _PYTHON = "bookworm", "3.11"
_PLATFORMS = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_ORIGINALS = "originals.npy"


class PeerMachine:
    """Whatever is in the folder already is kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def python(self, peer: str, core: Core, *, exact: bool) -> list[object]:
        """qemu's arguments, up to the interpreter's own. Unless `exact`, the kernels are hollow."""
        debian = made(self.folder / "debian", _unpack_debian)
        root = made(self.folder / core.name, functools.partial(_link_root, debian, core))
        shared = self._wheels("numpy", "numpy==2.4.6", "ml_dtypes==0.6.0")
        own = self._exact(peer) if exact else self._hollow(peer)
        variables = {
            "PYTHONHOME": debian / "usr",
            "PYTHONPATH": f"{own}:{shared}:{Path(__file__).parents[2]}",
            "PYTHONPYCACHEPREFIX": self.folder / "bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONHASHSEED": 0,
            "OPENBLAS_NUM_THREADS": 1,
        }
        settings = [word for pair in variables.items() for word in ("-E", "{}={}".format(*pair))]
        return ["-L", root, *settings, debian / f"usr/bin/python{_PYTHON}", "-P", "-S"]

    def originals(self, peer: str) -> np.ndarray:
        return np.asarray(np.load(self._hollow(peer) / _ORIGINALS))

    def _exact(self, peer: str) -> Path:
        return self._wheels(WHEELS[peer].replace("==", "-"), WHEELS[peer])

    def _hollow(self, peer: str) -> Path:
        exact = self._exact(peer)

        def make(draft: Path) -> None:
            shutil.copytree(exact, draft)
            files = [file for pattern in _KERNELS[peer] for file in draft.glob(pattern)]
            libraries, originals = hollow([file.read_bytes() for file in files])
            for file, library in zip(files, libraries, strict=True):
                file.write_bytes(library)
            np.save(draft / _ORIGINALS, originals)

        return made(exact.with_name(f"{exact.name}-hollow"), make)

    def _wheels(self, name: str, *requirements: str) -> Path:
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", f"--python-version={_PYTHON}", *requirements]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        return made(self.folder / name, lambda draft: run_command([*command, "--target", draft]))


def _unpack_debian(root: Path) -> None:
    """From this machine's mirror, with apt's state in a folder of its own."""
    targets = ["indextargets", "--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {_SUITE}"]
    if not (mirrors := shutil.which("apt-get") and run_command(["apt-get", *targets]).stdout):
        raise MissingDependencyError(
            "the peers' AArch64 Python comes from Debian 12's mirror, and none is known. "
            "Use Debian 12, and run apt-get update."
        )
    apt = root.with_name("apt")
    for part in ("lists", "archives"):
        (apt / part / "partial").mkdir(parents=True)
    sources = f"deb [signed-by={_KEYRING}] {mirrors.split()[0]} {_SUITE} main\n"
    (apt / "sources.list").write_text(sources)
    (apt / "status").touch()
    settings = {
        "Dir::Etc::SourceList": apt / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": getpass.getuser(),
    }
    get = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    run_command([*get, "update"])
    wanted = [f"python{_PYTHON}", "libstdc++6", "libgomp1"]
    run_command([*get, "install", "--download-only", "--no-install-recommends", *wanted])
    for package in (apt / "archives").glob("*.deb"):
        run_command(["dpkg-deb", "-x", package, root])


def _link_root(debian: Path, core: Core, root: Path) -> None:
    """qemu looks for each file in the root first, so the peers see this core in /proc/cpuinfo."""
    (root / "proc").mkdir(parents=True)
    (root / "proc/cpuinfo").write_text(core.cpuinfo(os.cpu_count() or 1))
    for name in ("lib", "usr"):
        (root / name).symlink_to(Path("..", debian.name, name))
