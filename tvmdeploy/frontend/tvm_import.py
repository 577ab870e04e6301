"""Imports a node that has no converter here through TVM's own ONNX importer."""

import contextlib
import io
import math
import warnings
from functools import cache
from typing import Any

import tvm

from tvmdeploy.frontend.folding import isolate
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.isolation import CrashError, isolated
from tvmdeploy.sizes import Shape, fixed_shape

_DYNAMIC = "the shape of its result depends on the input data"
# LRN divides by a power of this bias where its input is zero.
_MIN_SAFE_LRN_BIAS = 0.1


@cache
def tvm_operators() -> frozenset[str]:
    # Relax takes seconds to import, and most models never need it.
    from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map

    return frozenset(_get_convert_map())


def import_with_tvm(graph: GraphBuilder, node: OnnxNode) -> list[Value | None]:
    from tvm import relax

    for value in filter(None, node.inputs):
        fixed_shape(value.shape, "each dimension of its inputs")
    module = _to_call_tir(node)
    main = module["main"]
    is_well_conditioned = node.op == "LRN" and node.attrs.get("bias", 1) >= _MIN_SAFE_LRN_BIAS
    variables = [value for value in node.inputs if value is not None and value.data is None]
    known: dict[Any, Any] = dict(zip(main.params, variables, strict=True))

    def resolve(expression: Any) -> Any:
        if isinstance(expression, relax.Tuple):
            return [resolve(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return resolve(expression.tuple_value)[expression.index]
        if isinstance(expression, tvm.ir.GenericConst):
            return Value.constant(expression.value.numpy())
        if isinstance(expression, relax.Var):
            return known[expression]
        if (
            not isinstance(expression, relax.Call)
            or getattr(expression.op, "name", "") != "relax.call_tir"
        ):
            raise ValueError(_DYNAMIC)
        function = module[expression.args[0]]
        if "call_packed" in function.script():
            raise ValueError("TVM computes it in its own runtime, which the runner does not have")
        several = isinstance(expression.ty, relax.TupleType)
        results = [
            _static_type(ty) for ty in (expression.ty.fields if several else [expression.ty])
        ]
        values = graph.add_node(
            ops.Imported(function, is_well_conditioned), resolve(expression.args[1]), results
        )
        return values if several else values[0]

    for block in main.body.blocks:
        for binding in block.bindings:
            known[binding.var] = resolve(binding.value)
    result = resolve(main.body.body)
    values = result if isinstance(result, list) else [result]
    wanted = [name for name in node.proto.output if name]
    if len(values) != len(wanted) or not all(isinstance(value, Value) for value in values):
        raise ValueError("its result is not a tensor")
    return [values.pop(0) if name else None for name in node.proto.output]


def _to_call_tir(node: OnnxNode) -> Any:
    model = isolate(node, with_shapes=True, largest_weight=math.inf)
    try:
        return isolated(_import_and_lower, model, node.opset)
    except CrashError as error:
        raise ValueError(f"TVM's importer crashed on it ({error})") from error


def _import_and_lower(model: Any, opset: int) -> Any:
    from tvm.relax import transform
    from tvm.relax.frontend.onnx import onnx_frontend

    passes = [
        transform.DecomposeOpsForInference(),
        transform.LegalizeOps({"relax.take": _take}),
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
    ]
    importer = onnx_frontend.ONNXGraphImporter({}, {})
    # The importer prints and warns as it goes, and fails with any kind of exception.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        module = None
        try:
            module = importer.from_onnx(model.graph, opset)
            return tvm.ir.transform.Sequential(passes)(module)
        except Exception as error:
            if module is None:  # its builder would complain on standard error of an open block
                with contextlib.suppress(Exception):
                    importer.bb._end_block()
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            raise ValueError(f"TVM cannot import this form of it ({reason})") from error


def _take(builder: Any, call: Any) -> Any:
    """TVM's default mode trusts the indices, and says so on standard error."""
    from tvm import topi

    mode = "wrap" if call.attrs.mode == "fast" else call.attrs.mode
    return builder.call_te(topi.take, *call.args, call.attrs.axis, mode=mode)


def _static_type(tensor_type: Any) -> tuple[Shape, str]:
    dims = getattr(getattr(tensor_type, "shape", None), "values", None)
    if dims is None or not all(isinstance(dim, tvm.tirx.IntImm) for dim in dims):
        raise ValueError(_DYNAMIC)
    return tuple(int(dim) for dim in dims), str(tensor_type.dtype)
