"""Writes kernels as OpenCL C, and the one program of a package that holds them all."""

from collections.abc import Sequence

from tvmdeploy.backends.backend import Job, KernelCode, with_sizes
from tvmdeploy.backends.failures import blaming, in_child
from tvmdeploy.backends.opencl.builder import DIVIDE_FUNCTION, OpenClBuilder
from tvmdeploy.backends.opencl.generic import emit_generic
from tvmdeploy.backends.opencl.source import kernel_source
from tvmdeploy.backends.opencl.source_half import HALF_EXTENSION, half_preamble
from tvmdeploy.backends.template import Kernel
from tvmdeploy.package.manifest import OpenClProgram
from tvmdeploy.package.plan import Launch


def write_kernel(job: Job) -> KernelCode:
    if isinstance(job.kernel, Kernel):  # A template's code meets none of TVM's passes.
        return _write(job)
    with blaming(job.sources, job.symbol):
        return in_child(_write, job)


def program_of(kernels: Sequence[KernelCode]) -> OpenClProgram:
    source = "\n".join(each.source for each in kernels if each.source)
    in_half = any(each.computes_in_half for each in kernels)
    preamble = half_preamble(source, in_half) + DIVIDE_FUNCTION * ("divide_index(" in source)
    # -w, since some drivers print their warnings about generated code, which no user can act on.
    return OpenClProgram.of(preamble + source, "-w", [HALF_EXTENSION] * in_half)


def _write(job: Job) -> KernelCode:
    """Each launch has a function of its own."""
    code = OpenClBuilder(job.processor)
    if isinstance(job.kernel, Kernel):
        job.kernel.write(code)
    else:
        emit_generic(code, job.kernel.function)
    symbol, sources, launches = with_sizes(job.symbol, len(code.sizes)), [], []
    for number, stage in enumerate(code.stages):
        name = f"{symbol}_{number}"
        sources.append(kernel_source(name, code, stage))
        launches.append(Launch(name, stage.global_size, stage.local_size))
    return KernelCode(
        symbol,
        source="\n".join(sources),
        launches=tuple(launches),
        computes_in_half=code.computes_in_half,
        sizes=tuple(atom.size for atom in code.sizes),
    )
