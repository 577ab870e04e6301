"""Has the back ends generate each distinct kernel once, and collects their code."""

import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path

from tvmdeploy.backends.backend import Job, KernelCode
from tvmdeploy.backends.cpu.codegen import support_code
from tvmdeploy.backends.opencl.program import program_of
from tvmdeploy.compiler.steps import Call
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.package.manifest import OpenClProgram
from tvmdeploy.toolchain.link import CrossCompiler, link_library
from tvmdeploy.toolchain.target import Target

# What a package asks of its weights' addresses: all that zipalign gives an asset of an APK.
# Kernels assume only that the elements are aligned.
WEIGHT_ALIGNMENT = 4


def build_library(
    calls: Sequence[Call],
    target: Target,
    linker: CrossCompiler | None,
    known: dict[Hashable, KernelCode] | None = None,
    trace: Trace | None = None,
) -> tuple[bytes, int]:
    """mod.so with the kernels of the CPU's `calls`, and the workspace that a thread needs.

    Builds that share `known` compile each kernel only once.
    """
    timing = (trace or Trace()).timing
    with timing("generate"):
        _generate(calls, target, {} if known is None else known)
    # Each object has TVM's float16 conversions as weak symbols, built with its own extensions.
    # The first one's serve every variant, so the lowest CPU level goes first.
    by_level = sorted(calls, key=lambda call: len(call.generator.cpu_features))
    kernels = list({call.code.symbol: call.code for call in by_level}.values())
    with timing("link"), tempfile.TemporaryDirectory(prefix="tvmdeploy-") as name:
        machines = {call.job("").processor for call in calls}
        kernels += support_code(machines, target, Path(name))
        objects = {Path(name, f"{each.symbol}.o"): each.object_file for each in kernels}
        for path, content in objects.items():
            path.write_bytes(content)
        library = link_library(list(objects), target, Path(name), linker)
    needs = [each.workspace_bytes for each in kernels]
    return library, max((n for n in needs if isinstance(n, int)), default=0)


def write_program(calls: Sequence[Call], target: Target) -> OpenClProgram:
    """The program with the kernels of OpenCL's `calls`."""
    return program_of(_generate(calls, target, {}))


def _generate(
    calls: Sequence[Call], target: Target, known: dict[Hashable, KernelCode]
) -> list[KernelCode]:
    """The distinct kernels of one device's calls. Also gives each call its code."""
    keys = [(call.generator, call.kernel) for call in calls]
    new: dict[Hashable, Job] = {}
    for key, call in zip(keys, calls, strict=True):
        if key not in known and key not in new:
            new[key] = call.job(call.symbol_for(len(known) + len(new)))
    if new:
        backend = calls[0].backend
        assert backend is not None
        known.update(zip(new, backend.generate(list(new.values()), target), strict=True))
    kernels = [known[key] for key in keys]
    for call, code in zip(calls, kernels, strict=True):
        call.code = code
    return list({code.symbol: code for code in kernels}.values())
