"""Writes a build's code as text beside its package, for `--dump-code`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from tvmdeploy.backends.backend import Job
from tvmdeploy.backends.cpu.codegen import compile_module, lower_kernel
from tvmdeploy.backends.cpu.llvm_target import kernel_target
from tvmdeploy.backends.failures import blaming, in_child
from tvmdeploy.compiler.build import Build
from tvmdeploy.compiler.listing import graph_listing
from tvmdeploy.compiler.pass_names import comma_list
from tvmdeploy.errors import UsageError
from tvmdeploy.files import StrPath, atomic_write
from tvmdeploy.package.manifest import MAIN

# The formats that show kernels, and how each begins a comment.
_KERNEL_FORMATS = {"asm": "//", "ll": ";", "tir": "#"}
_GRAPH_FORMATS = ("relax", "relay")
_OPENCL = "opencl"


def dump_paths(output: StrPath, formats: str | Sequence[str], has_opencl: bool) -> dict[str, Path]:
    """The file for each format. As in tvmc, asm and ll bring the device's source with them."""
    names, valid = comma_list(formats), (*_KERNEL_FORMATS, *_GRAPH_FORMATS, _OPENCL)
    for name in names:
        if name not in valid:
            raise UsageError(f"cannot dump code as {name!r}. Choose among {', '.join(valid)}.")
    if _OPENCL in names and not has_opencl:
        raise UsageError('there is no OpenCL code to dump. Add --target "opencl, llvm".')
    if has_opencl and {"asm", "ll"} & set(names):
        names.append(_OPENCL)
    return {name: Path(f"{output}.{name}") for name in names}


def write_dumps(build: Build, paths: dict[str, Path]) -> None:
    texts = _kernel_texts(build, [name for name in paths if name in _KERNEL_FORMATS])
    texts[_OPENCL] = build.opencl.source if build.opencl else ""
    if paths.keys() & _GRAPH_FORMATS:
        parts = []
        for method, graph in build.model.graphs.items():
            of, variants = f" of {method}" * (method != MAIN), build.methods[method]
            parts.append(f"# The graph{of}, in tvmdeploy's own notation\n{graph_listing(graph)}")
            parts += [f"# The {name} plan{of}\n{each.listing()}" for name, each in variants.items()]
        texts |= dict.fromkeys(_GRAPH_FORMATS, "\n\n".join(parts))
    for name, path in paths.items():
        with atomic_write(path) as file:
            file.write(texts[name].encode() + b"\n")


def _kernel_texts(build: Build, formats: Sequence[str]) -> dict[str, str]:
    """Each kernel is compiled alone, as it was for the package, so the text is of the same code."""
    if not formats:
        return {}
    first_calls: dict[str, Any] = {}
    for call in build.calls_on("cpu"):
        first_calls.setdefault(call.code.symbol, call)
    parts: dict[str, list[str]] = {name: [] for name in formats}
    for symbol, call in first_calls.items():
        job = call.job(symbol)
        target = kernel_target(build.target, job.processor)
        with blaming(call.sources, symbol):
            codes = in_child(_texts_of, job, str(target), formats)
        heading = f"kernel {symbol}, for {', '.join(map(repr, call.sources))}"
        for name, code in zip(formats, codes, strict=True):
            parts[name].append(f"{_KERNEL_FORMATS[name]} {heading}\n{code}")
    return {
        name: "\n".join(texts) or f"{_KERNEL_FORMATS[name]} No kernel runs on the CPU."
        for name, texts in parts.items()
    }


def _texts_of(job: Job, target_text: str, formats: Sequence[str]) -> list[str]:
    target = tvm.target.Target(target_text)
    module, _ = lower_kernel(job, target)
    compiled = compile_module(module, target) if set(formats) - {"tir"} else None
    return [
        str(compiled.inspect_source(name) if compiled and name != "tir" else module.script())
        for name in formats
    ]
