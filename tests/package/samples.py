"""A package that is well formed for the host, though it holds no code that runs."""

import io
import tarfile

import numpy as np

LIBRARY = b"\x7fELF" + bytes(700)
WEIGHTS = {"w": np.arange(300, dtype=np.float32)}
GRAPH = {
    "metadata": {
        "target": {
            "description": "llvm -mcpu=x86-64-v3",
            "triple": "x86_64-linux-gnu",
            "arch": "x86_64",
            "cpu_features": ["avx2"],
        },
        "inputs": [{"name": "x", "dtype": "float32", "shape": [1, 3]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": []}],
        "plans": [],
    },
    "nodes": [],
}


def write_tar(path, files, extra=None):
    """A tar of `files`, then optionally the empty entry `extra`."""
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        if extra:
            archive.addfile(extra)
    return path
