"""Keeps what LLVM makes of each kernel, which takes about a third of the tests' time.

The key is the kernel's whole TIR, so all of the project's own compiler still runs every time.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import secrets
import time
from pathlib import Path

import tvm

from tvmdeploy.backends.cpu import codegen

UNUSED_S = 7 * 24 * 3600


class KernelObjects:
    """Stands in for `codegen._object_code`. Processes and threads may share a folder."""

    def __init__(self, folder):
        self._folder, self.compile = folder, codegen._object_code
        versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
        self._compiler = [*versions, Path(codegen.__file__).read_text()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - UNUSED_S:
                    path.unlink()

    def __call__(self, module, target, path):
        key = "\0".join([*self._compiler, str(target), tvm.ir.save_json(module)])
        kept = self._folder / hashlib.sha256(key.encode()).hexdigest()
        with contextlib.suppress(FileNotFoundError):
            os.utime(kept)
            return kept.read_bytes()
        code = self.compile(module, target, path)
        draft = kept.with_suffix(f".{secrets.token_hex(8)}")
        draft.write_bytes(code)
        draft.replace(kept)
        return code
