"""Writes the one OpenCL program of a package, with each distinct kernel in it once."""

import zlib
from collections.abc import Hashable, Iterable
from typing import Any

from tvmdeploy.compiler.steps import Call
from tvmdeploy.kernels.opencl.builder import OpenClBuilder
from tvmdeploy.kernels.opencl.device import Gpu
from tvmdeploy.kernels.opencl.generic import emit_generic
from tvmdeploy.kernels.opencl.source import kernel_source
from tvmdeploy.kernels.template import Kernel


def write_program(calls: Iterable[Call]) -> dict[str, str]:
    """Give each call its symbol and launches. The result is mod.json's `metadata.opencl`."""
    written: dict[Hashable, Call] = {}
    parts = []
    for call in calls:
        first = written.setdefault(call.code_key, call)
        if first is call:
            call.symbol = call.symbol_for(len(written) - 1)
            parts += _write_kernels(call)
        call.symbol, call.launches = first.symbol, first.launches
    return program_entry("\n".join(parts))


def program_entry(source: str) -> dict[str, str]:
    # Some drivers print their warnings about generated code, which no user can act on.
    return {"source": source, "options": "-w", "crc32": f"{zlib.crc32(source.encode()):08x}"}


def _write_kernels(call: Call) -> list[str]:
    assert isinstance(call.machine, Gpu)
    code = OpenClBuilder(call.machine)
    if isinstance(call.kernel, Kernel):
        call.kernel.write(code)
    else:
        emit_generic(code, call.kernel)
    launches: list[dict[str, Any]] = [
        {
            "function": f"{call.symbol}_{stage}",
            "global": launch.global_size,
            "local": launch.local_size,
        }
        for stage, launch in enumerate(code.launches)
    ]
    call.launches = launches
    return [
        kernel_source(entry["function"], code.parameters, launch.body)
        for entry, launch in zip(launches, code.launches, strict=True)
    ]
