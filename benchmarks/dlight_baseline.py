"""Builds a package whose kernels are TVM's own: its importer, its fusion and its dlight schedules.

The TVM wheel has no OpenCL runtime, so the baseline runs in rtvm, like the package it is held to.
"""

import contextlib
import io
import re
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import dlight

from tvmdeploy.backends.backend import KernelCode
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.backends.opencl.generic import lift_temporaries
from tvmdeploy.backends.template import ImportedKernel
from tvmdeploy.compiler.build import package_target
from tvmdeploy.compiler.packaging import Code, write_calls
from tvmdeploy.compiler.planning.transfers import add_transfers
from tvmdeploy.compiler.steps import Call, Head, Program, scratch_for
from tvmdeploy.compiler.views import Block
from tvmdeploy.package import Package
from tvmdeploy.package.manifest import OpenClProgram
from tvmdeploy.package.plan import Launch
from tvmdeploy.toolchain.link import link_library
from tvmdeploy.toolchain.target import host_target

_TARGET = tvm.target.Target("opencl", host="llvm")


class NotImportedError(Exception):
    """TVM's importer cannot read the model, so there is no baseline."""


def _imported(proto: onnx.ModelProto) -> Any:
    try:
        # It prints the node at which it fails.
        with contextlib.redirect_stdout(io.StringIO()):
            return from_onnx(proto, opset=None)
    except Exception as error:  # its converters raise all kinds
        raise NotImportedError(str(error).strip().partition("\n")[0] or repr(error)) from error


def _scheduled(model: Path, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Any, list[str]]:
    """The model as calls of scheduled functions, and the names of its outputs."""
    proto = onnx.load(model)
    for info in proto.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, shapes[info.name], strict=True):
            dim.dim_value = size
    # TVM's importer needs shape arithmetic folded. Batch norm is folded too, as ours is.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/folded.onnx"
        onnxruntime.InferenceSession(proto.SerializeToString(), options)
        proto = onnx.load(options.optimized_model_filepath)
    gpu = dlight.gpu
    rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    passes = [
        relax.transform.DecomposeOpsForInference(),
        relax.get_pipeline("zero"),
        relax.transform.DeadCodeElimination(),
        dlight.ApplyDefaultSchedule(*rules),
    ]
    with _TARGET:
        module = tvm.ir.transform.Sequential(passes)(_imported(proto))
    return module, [output.name for output in proto.graph.output]


def _kernels(function: Any, symbol: str) -> tuple[str, tuple[Launch, ...]]:
    """TVM's OpenCL source for a function, and its launches, adapted to rtvm's arguments."""
    names = [f"argument{position}" for position in range(len(function.params))]
    renamed = {
        old: tirx.decl_buffer(old.shape, old.dtype, name)
        for old, name in zip(function.params, names, strict=True)
    }
    function = tvm_ffi.structural_map(function, (tirx.Var, lambda var: renamed.get(var, var)))
    module = tvm.IRModule({symbol: function.with_attr("global_symbol", symbol)})
    lower, _, finish = tirx.get_tir_pipeline("s_tir")
    module = lower(tirx.transform.BindTarget(_TARGET)(module))
    kernels = {var.name_hint: f for var, f in module.functions.items() if var.name_hint != symbol}
    kinds = {"float32": "float", "int64": "long", "int32": "int"}
    signature = ", ".join(
        f"__global {kinds[str(buffer.dtype)]}* restrict {name}, int {name}_at"
        for buffer, name in zip(function.params, names, strict=True)
    )
    prologue = "".join(f" __global void* {n}_base = {n} + {n}_at;" for n in names)
    sources, launches = [], []
    for name in sorted(kernels, key=lambda name: (len(name), name)):
        sizes: dict[str, int] = {}
        tvm_ffi.structural_walk(kernels[name].body, (tirx.AttrStmt, partial(_note_extent, sizes)))
        local, groups = (
            [sizes.get(f"{kind}Idx.{a}", 1) for a in "xyz"] for kind in ("thread", "block")
        )
        launches.append(Launch(name, tuple(np.multiply(local, groups).tolist()), tuple(local)))
        built = tvm.get_global_func("target.build.opencl")(
            finish()(tvm.IRModule({name: kernels[name]})), _TARGET
        )
        found = re.search(
            r"__kernel void \w+\(([^;{]*)\) \{(.*)", built.inspect_source(), re.DOTALL
        )
        assert found is not None
        pointers = "".join(
            f" {declaration} = {re.findall(r'argument[0-9]+', declaration)[0]}_base;"
            for declaration in found[1].split(", ")
        )
        sources.append(f"__kernel void {name}({signature}) {{{prologue}{pointers}{found[2]}")
    return "\n".join(sources), tuple(launches)


def _note_extent(sizes: dict[str, int], statement: Any) -> None:
    if statement.attr_key == "thread_extent":
        sizes[statement.node.thread_tag] = int(statement.value)


def _block(tensor_type: Any) -> Block:
    return Block(str(tensor_type.dtype), tuple(int(n) for n in tensor_type.shape.values))


def compile_with_dlight(
    model: Path, output: Path, shapes: Mapping[str, tuple[int, ...]]
) -> Package:
    module, output_names = _scheduled(model, shapes)
    main = module["main"]
    blocks = {param: _block(param.ty) for param in main.params}
    inputs = {param.name: blocks[param] for param in main.params}
    written: dict[str, Call] = {}
    calls, sources = [], []

    def block_of(value: Any) -> Block:
        return blocks[value] if isinstance(value, relax.Var) else Block.holding(value.value.numpy())

    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        if not isinstance(binding.value, relax.Call):
            blocks[binding.var] = block_of(binding.value)
            continue
        name, function = binding.value.args[0].name_hint, module[binding.value.args[0]]
        function = lift_temporaries(function)
        reads = [block_of(argument).whole for argument in binding.value.args[1].fields]
        blocks[binding.var] = _block(binding.var.ty)
        writes = [blocks[binding.var].whole, *scratch_for(list(function.params)[len(reads) + 1 :])]
        call = Call(
            ImportedKernel(function),
            OpenClBackend(Gpu.for_family("generic")),
            reads,
            writes,
            (name,),
        )
        first = written.setdefault(name, call)
        if first is call:
            symbol = call.symbol_for(len(written))
            source, launches = _kernels(function, symbol)
            call.code = KernelCode(symbol, launches=launches)
            sources.append(source)
        call.code = first.code
        calls.append(call)

    (output_name,), result = output_names, blocks[main.body.body]
    program = Program(inputs, [Head(output_name, result, result.shape)], [])
    with tempfile.TemporaryDirectory() as folder:
        library = link_library([], host_target(), Path(folder))
    code = Code(
        package_target(host_target()), library, opencl=OpenClProgram.of("\n".join(sources), "-w")
    )
    return write_calls(program, add_transfers(calls, inputs.values()), code, output)
