"""Compiles kernels to object files, with TVM and its LLVM."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tvmdeploy.backends.backend import Job, KernelCode, with_sizes
from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.cpu.emulated_dots import compile_dots
from tvmdeploy.backends.cpu.generic import schedule_generic
from tvmdeploy.backends.cpu.llvm_target import kernel_target, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.failures import TVM_FAILURES, blaming, in_child
from tvmdeploy.backends.processor import CACHE_LINE_BYTES
from tvmdeploy.backends.template import Kernel
from tvmdeploy.backends.tir.halves import with_fused_halves
from tvmdeploy.isolation import one_child
from tvmdeploy.sizes import round_up
from tvmdeploy.toolchain.target import Target


def compile_kernels(jobs: Sequence[Job], target: Target, folder: Path) -> list[KernelCode]:
    """`folder` is for LLVM's files. The caller removes it, even if the child process crashes."""
    texts = {each: str(kernel_target(target, each)) for each in {job.processor for job in jobs}}
    if len(jobs) > 1:
        with contextlib.suppress(*TVM_FAILURES):
            return in_child(_compile_all, jobs, texts, folder)
    # Several are compiled at a time, so only one by one shows which of them fails.
    results = []
    with one_child():
        for job in jobs:
            with blaming(job.sources, job.symbol):
                results += in_child(_compile_all, [job], texts, folder)
    return results


def support_code(machines: Iterable[Machine], target: Target, folder: Path) -> list[KernelCode]:
    """What the kernels of these machines call, beyond the C library."""
    if not any(machine.is_emulated for machine in machines):
        return []
    return [KernelCode("dots", in_child(compile_dots, str(tvm_target(target)), folder))]


def _compile_all(
    jobs: Sequence[Job], target_texts: Mapping[Machine, str], folder: Path
) -> list[KernelCode]:
    targets = {machine: tvm.target.Target(text) for machine, text in target_texts.items()}
    started = []
    # LLVM runs without the interpreter lock, beside the writing of the next kernels.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in jobs:
            target = targets[job.processor]
            module, needs = lower_kernel(job, target)
            code = pool.submit(_object_code, module, target, folder / f"{job.symbol}.o")
            started.append((needs, code))
        return [replace(needs, object_file=code.result()) for needs, code in started]


def lower_kernel(job: Job, target: Any) -> tuple[Any, KernelCode]:
    """A module that is ready for LLVM, and what the runner has to give it."""
    passes, name, kernel, machine = tirx.transform, job.symbol, job.kernel, job.processor
    subroutines = {}
    if isinstance(kernel, Kernel):
        code = CpuBuilder(machine)
        kernel.write(code)
        function, sizes = code.finish(), tuple(atom.size for atom in code.sizes)
        name = with_sizes(name, len(sizes))
        needs = KernelCode(name, workspace_bytes=code.workspace_bytes, sizes=sizes)
        # Templates write their loops and vectors out, so they need no further scheduling passes.
        middle = [passes.SplitHostDevice(), passes.MakePackedAPI()]
        subroutines = {n: f.with_attr("tirx.noalias", True) for n, f in code.subroutines.items()}
        if machine.is_emulated and machine.has_half_arithmetic:
            function = with_fused_halves(function)
            subroutines = {n: with_fused_halves(f) for n, f in subroutines.items()}
    else:
        function = _without_pragmas(schedule_generic(kernel.function, machine))
        needs = KernelCode(name, workspace_bytes=_allocated_bytes(function))
        middle = [tirx.get_tir_pipeline("s_tir")[0], _relax_alignment(kernel.unaligned)]
    function = function.with_attr({"global_symbol": name, "tirx.noalias": True})
    # The runner checks the arguments once, at load, so kernels carry no assertions.
    last = [passes.LowerTVMBuiltin(), passes.LowerIntrin(), passes.SkipAssert()]
    pipeline = tvm.ir.transform.Sequential([passes.BindTarget(target), *middle, *last])
    module = pipeline(tvm.IRModule({name: function, **subroutines}))
    entryless = {var: f.without_attr("tirx.is_entry_func") for var, f in module.functions.items()}
    return tvm.IRModule(entryless), needs


def compile_module(module: Any, target: Any) -> Any:
    return tvm.get_global_func("target.build.llvm")(module, target)


def _object_code(module: Any, target: Any, path: Path) -> bytes:
    compile_module(module, target).write_to_file(str(path), "o")
    return path.read_bytes()


def _relax_alignment(positions: Sequence[int]) -> Any:
    """A pass that takes back TVM's promise to LLVM that these arguments start on 64 bytes."""

    def relax(function: Any, _module: Any, _context: Any) -> Any:
        promised: list[Any] = []  # MakePackedAPI makes one promise for each argument, in order

        def note(node: Any) -> None:
            if node.attr_key == "storage_alignment":
                promised.append(node.node)

        tvm_ffi.structural_walk(function.body, (tirx.AttrStmt, note), order="pre")
        weights = [promised[position] for position in positions]

        def drop(node: Any) -> Any:
            is_promise = node.attr_key == "storage_alignment"
            return node.body if is_promise and any(map(node.node.same_as, weights)) else node

        return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, drop)))

    return tirx.transform.prim_func_pass(relax, opt_level=0)


def _without_pragmas(function: Any) -> Any:
    """Some of TVM's operators carry one that its own code generator warns about."""

    def unwrap(node: Any) -> Any:
        return node.body if node.attr_key == "pragma_scope" else node

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, unwrap)))


def _allocated_bytes(function: Any) -> int:
    """The temporaries that an imported function declares, each rounded up to a cache line."""
    root = getattr(function.body, "block", None)
    total = 0
    for buffer in root.alloc_buffers if root is not None else ():
        size = math.prod(int(n) for n in buffer.shape) * max(buffer.dtype.bits // 8, 1)
        total += round_up(size, CACHE_LINE_BYTES)
    return total
