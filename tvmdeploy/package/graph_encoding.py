"""A plan in the encoding of TVM's graph executor, which graph viewers can open."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from tvmdeploy.package.json_fields import from_json, read, to_json
from tvmdeploy.package.plan import (
    BUFFER_SCOPE,
    DEVICE_TYPES,
    Argument,
    BranchStep,
    CheckStep,
    ControlStep,
    CopyStep,
    DelegateStep,
    DerivedWeight,
    KernelStep,
    LoopStep,
    Node,
    Plan,
    RandomStep,
    Ref,
    Reservation,
    SizeStep,
    Step,
    StepInfo,
    Tensor,
    ViewStep,
    Weight,
)
from tvmdeploy.package.sizes import SizeReader
from tvmdeploy.sizes import Size

GRAPH_KEYS = ("nodes", "arg_nodes", "heads", "node_row_ptr", "attrs")

_Json = dict[str, Any]

_DEVICES = {number: device for device, number in DEVICE_TYPES.items()}
# Any other `func_name` is a kernel's.
_STEP_KINDS: dict[str, type[Step]] = {
    "__copy": CopyStep,
    "__nop": ViewStep,
    "__size": SizeStep,
    "__random": RandomStep,
    "__check": CheckStep,
    "__branch": BranchStep,
    "__loop": LoopStep,
    "__delegate": DelegateStep,
}
_FUNCTIONS = {kind: function for function, kind in _STEP_KINDS.items()}
_COMMON_FIELDS = tuple(field.name for field in dataclasses.fields(Step))


class _Triple(NamedTuple):
    node: int
    output: int
    version: int = 0


def encode_plan(plan: Plan) -> tuple[_Json, _Json]:
    """The plan's keys in its entry of `plans`, and its graph. Open sizes are not yet spelled."""
    nodes = plan.nodes
    graph = {
        "nodes": [_encode_node(node) for node in nodes],
        "arg_nodes": [at for at, node in enumerate(nodes) if isinstance(node, Argument)],
        "heads": [[*head, 0] for head in plan.heads],
        "node_row_ptr": list(itertools.accumulate((len(n.outputs) for n in nodes), initial=0)),
        "attrs": _encode_tensors(plan.tensors),
    }
    kernels = [
        {"node": at, **to_json(node.info)}
        for at, node in enumerate(nodes)
        if isinstance(node, Step) and node.info
    ]
    reserved = {"reserved": to_json(plan.reserved)} if plan.reserved else {}
    return {"workspace_bytes": plan.workspace_bytes, "kernels": kernels, **reserved}, graph


def decode_plan(
    entry: _Json, graph: _Json, arguments: Mapping[str, type[Argument]], sizes: SizeReader
) -> Plan:
    """`arguments` has the kind of each "null" node that is not a weight. Raises ValueError."""
    tensors = _decode_tensors(read(graph, "attrs", dict[str, Any]), sizes)
    nodes = read(graph, "nodes", tuple[dict[str, Any], ...])
    rows = list(read(graph, "node_row_ptr", tuple[int, ...]))
    is_total = rows[:1] == [0] and rows[-1] == len(tensors) and rows == sorted(rows)
    if not is_total or len(rows) != len(nodes) + 1:
        raise ValueError("'node_row_ptr' is not a running total of the tensors")
    infos = {
        read(kernel, "node", int): from_json(StepInfo, kernel, sizes)
        for kernel in read(entry, "kernels", tuple[dict[str, Any], ...])
    }
    return Plan(
        tuple(
            _decode_node(node, tensors[rows[at] : rows[at + 1]], infos.get(at), arguments, sizes)
            for at, node in enumerate(nodes)
        ),
        _references(graph, "heads"),
        read(entry, "workspace_bytes", int),
        read(entry, "reserved", tuple[Reservation, ...] | None) or (),
    )


def _encode_node(node: Node) -> _Json:
    entry: _Json = {"op": "null", "name": node.name, "inputs": [[*ref, 0] for ref in node.inputs]}
    if not isinstance(node, Step):
        return entry | to_json(node, without=_COMMON_FIELDS)
    attrs = {
        "func_name": _FUNCTIONS.get(type(node)),
        "num_inputs": len(node.inputs),
        "num_outputs": len(node.outputs),
        "flatten_data": 0,
    }
    settings = to_json(node, without=_COMMON_FIELDS)
    if isinstance(node, ControlStep):
        entry["control"] = settings
    else:
        attrs |= settings
    # The graph executor's attributes are all strings.
    return entry | {"op": "tvm_op", "attrs": {key: str(value) for key, value in attrs.items()}}


def _decode_node(
    node: _Json,
    outputs: tuple[Tensor, ...],
    info: StepInfo | None,
    arguments: Mapping[str, type[Argument]],
    sizes: SizeReader,
) -> Node:
    name, op, inputs = read(node, "name", str), read(node, "op", str), _references(node, "inputs")
    if op == "null":
        argument = arguments.get(name, DerivedWeight if "derive" in node else Weight)
        return from_json(argument, node, name=name, inputs=inputs, outputs=outputs)
    if op != "tvm_op":
        raise ValueError(f"the op {op!r} is unknown")
    attrs = read(node, "attrs", dict[str, Any])
    kind = _STEP_KINDS.get(read(attrs, "func_name", str), KernelStep)
    if (_count(attrs, "num_inputs"), _count(attrs, "num_outputs")) != (len(inputs), len(outputs)):
        raise ValueError(f"the step {name!r} miscounts its inputs or outputs")
    settings = read(node, "control", dict[str, Any]) if issubclass(kind, ControlStep) else attrs
    return from_json(kind, settings, sizes, name=name, inputs=inputs, outputs=outputs, info=info)


def _encode_tensors(tensors: list[Tensor]) -> _Json:
    attrs = {
        "dltype": ["list_str", [tensor.dtype for tensor in tensors]],
        "shape": ["list_shape", [list(tensor.shape) for tensor in tensors]],
        "storage_id": ["list_int", [tensor.storage for tensor in tensors]],
        "storage_offset": ["list_int", [tensor.offset for tensor in tensors]],
        "device_index": ["list_int", [DEVICE_TYPES[tensor.device] for tensor in tensors]],
    }
    if any(tensor.scope != BUFFER_SCOPE for tensor in tensors):
        attrs["storage_scope"] = ["list_str", [tensor.scope for tensor in tensors]]
    return attrs


def _decode_tensors(attrs: _Json, sizes: SizeReader) -> tuple[Tensor, ...]:
    def items(key: str, annotation: Any) -> tuple[Any, ...]:
        tagged = read(attrs, key, tuple[Any, ...])
        return read(
            {key: tagged[1]} if len(tagged) == 2 else {}, key, tuple[annotation, ...], sizes
        )

    devices = items("device_index", int)
    if unknown := set(devices) - _DEVICES.keys():
        raise ValueError(f"the device type {min(unknown)} is unknown")
    columns = (  # in the order of a Tensor's fields
        items("dltype", str),
        items("shape", tuple[Size, ...]),
        items("storage_id", int),
        items("storage_offset", Size),
        [_DEVICES[number] for number in devices],
        items("storage_scope", str) if "storage_scope" in attrs else [BUFFER_SCOPE] * len(devices),
    )
    if any(len(column) != len(devices) for column in columns):
        raise ValueError("the lists in 'attrs' differ in length")
    return tuple(map(Tensor, *columns))


def _references(parent: _Json, key: str) -> tuple[Ref, ...]:
    return tuple(Ref(node, output) for node, output, _ in read(parent, key, tuple[_Triple, ...]))


def _count(attrs: _Json, key: str) -> int:
    if not (text := read(attrs, key, str)).isdecimal():
        raise ValueError(f"'{key}' is not a count")
    return int(text)
