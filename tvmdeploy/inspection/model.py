"""Gathers the facts of a model, whether or not it compiles."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.extents import NO_LIMIT, Extent
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS, all_nodes, names_read, weight_names
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import DTYPES, Node, Value, is_op
from tvmdeploy.inspection.declared import declared_tensor, inferred_tensors, weight_size
from tvmdeploy.inspection.facts import ModelFacts, ModelNode, PackageFacts, Tensor, totals
from tvmdeploy.inspection.flops import total_flops
from tvmdeploy.inspection.generation import describe_generation
from tvmdeploy.inspection.shapes import dimensions_of, tensor_of
from tvmdeploy.inspection.trial_import import Trial, try_import
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.generation import LOGITS, PAST_TOKENS, TOKENS


def describe_model(source: ModelSource, package: PackageFacts | None = None) -> ModelFacts:
    """The `package` narrows the inputs that `source` has no shapes for."""
    proto, graph = source.proto, source.proto.graph
    weights = weight_names(graph)
    inputs = [declared_tensor(info) for info in graph.input if info.name not in weights]
    if package:
        still_open = {tensor.name for tensor in inputs if not tensor.is_fixed}
        shapes = {n: shape for n, shape in _compiled_shapes(package).items() if n in still_open}
        source = replace(source, input_shapes={**shapes, **source.input_shapes})
    unranked = (t.name for t in inputs if t.shape is None and t.dtype in DTYPES)
    open_inputs = [name for name in unranked if name not in source.input_shapes]

    weight_count, weight_bytes = weight_size(graph)
    outputs = [info.name for info in graph.output]
    trial = try_import(source, open_inputs)
    specs = {n: TensorSpec.of(n, value.dtype, value.shape) for n, value in trial.inputs.items()}
    inputs = [tensor_of(specs[t.name]) if t.name in specs else t for t in inputs]
    is_complete = not (open_inputs or trial.blockers)
    tensors = {} if is_complete else inferred_tensors(_skeleton(proto), inputs)
    tensors |= {name: _tensor(name, value) for name, value in trial.values.items()}
    tensors |= {tensor.name: tensor for tensor in inputs}

    nodes = _nodes(trial, tensors)
    return ModelFacts(
        path=str(source.origin),
        producer=f"{proto.producer_name} {proto.producer_version}".strip(),
        opsets={each.domain or "ai.onnx": each.version for each in proto.opset_import},
        inputs=inputs,
        frozen_inputs=[Tensor(n, a.dtype.name, list(a.shape)) for n, a in source.frozen.items()],
        outputs=[tensors.get(name, Tensor(name)) for name in outputs],
        dimensions=dimensions_of(specs.values()),
        open_inputs=open_inputs,
        weight_count=weight_count,
        weight_bytes=weight_bytes,
        flops=sum(node.flops or 0 for node in nodes),
        operators=totals([(node.operator, node.flops) for node in nodes]),
        blockers=trial.blockers,
        working_outputs=trial.working_outputs,
        nodes=nodes,
    )


def describe_generative(model: GenerativeModel) -> tuple[ModelFacts, ModelFacts | None]:
    """The decoder and the encoder. What they keep between runs is the cache, and not an input."""
    decoder = describe_model(model.decoder)
    full = {each.name: each.max or each.typical for each in decoder.dimensions}
    full[PAST_TOKENS] = model.generation.context
    cache = [
        replace(tensor, shape=[full.get(str(n), n) for n in tensor.shape or ()])
        for tensor in decoder.inputs
        if tensor.name != TOKENS
    ]
    # --outputs cannot cut such a model, so none are suggested.
    decoder = replace(
        decoder,
        inputs=[tensor for tensor in decoder.inputs if tensor.name == TOKENS],
        outputs=[tensor for tensor in decoder.outputs if tensor.name == LOGITS],
        working_outputs=[],
        generation=describe_generation(model.generation, cache, model.files),
    )
    if model.encoder is None:
        return decoder, None
    return decoder, replace(describe_model(model.encoder), outputs=[], working_outputs=[])


def check_generative_origin(model: GenerativeModel, package: PackageFacts) -> None:
    own, other = model.generation, package.generation
    if not other or (other.vocabulary, other.source) != (own.vocabulary, own.source):
        raise InputError(
            f"{package.path} was not compiled from {model.origin}. Inspect each one alone."
        )


def check_origin(source: ModelSource, package: PackageFacts) -> None:
    """Refuse a package that names inputs, outputs or operators that the model lacks."""
    graph = source.proto.graph
    nodes = [node for body in (graph, *source.proto.functions) for node in all_nodes(body.node)]
    tensors = {info.name for info in graph.input} | weight_names(graph)
    tensors.update(name for node in nodes for name in node.output)
    operators = {node.op_type for node in nodes}
    missing = [
        f"tensor {t.name!r}" for t in (*package.inputs, *package.outputs) if t.name not in tensors
    ]
    missing += (
        f"{n['operator']} node" for n in package.placement if n["operator"] not in operators
    )
    if missing:
        raise InputError(
            f"{package.path} was not compiled from {source.origin}, which has no {missing[0]}. "
            "Give the options that it was compiled with, or inspect each one alone."
        )


def _compiled_shapes(package: PackageFacts) -> dict[str, list[Extent]]:
    ranges = {
        each.name: range(each.min, NO_LIMIT if each.max is None else each.max + 1)
        for each in package.dimensions
    }
    return {
        tensor.name: [n if isinstance(n, int) else ranges.get(n) for n in tensor.shape or ()]
        for tensor in package.inputs
    }


def _skeleton(model: onnx.ModelProto) -> onnx.ModelProto:
    """Only small weights can decide a shape. The others become inputs."""
    graph = model.graph
    copy = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output)
    listed = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if len(tensor.dims) < 2 and sum(tensor.dims) <= 64 and not tensor.external_data:
            copy.initializer.append(tensor)
        elif tensor.name not in listed:
            make = onnx.helper.make_tensor_value_info
            copy.input.append(make(tensor.name, tensor.data_type, tensor.dims))
    return onnx.ModelProto(
        ir_version=onnx.IR_VERSION,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=copy,
    )


def _tensor(name: str, value: Value) -> Tensor:
    return tensor_of(TensorSpec.of(name, value.dtype, value.shape))


def _nodes(trial: Trial, tensors: dict[str, Tensor]) -> list[ModelNode]:
    claimed: set[Node] = set()
    nodes = []
    for name, proto in trial.nodes:
        written = [each for each in proto.output if each]
        values = [trial.values[each] for each in written if each in trial.values]
        is_imported = len(values) == len(written)
        operations = _claim(values, claimed)
        inner = [source for operation in operations for source in operation.sources]
        inner += (each.name or next(iter(each.output), "") for each in list(all_nodes([proto]))[1:])
        is_standard = proto.domain in STANDARD_DOMAINS
        nodes.append(
            ModelNode(
                name=name,
                operator=proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}",
                inputs=list(dict.fromkeys(names_read(proto))),
                outputs=[tensors.get(each, Tensor(each)) for each in written],
                inner_nodes=[each for each in dict.fromkeys(inner) if each != name],
                constant=is_imported and all(map(_is_folded, values)),
                flops=total_flops(operations) if is_imported else None,
            )
        )
    return nodes


def _is_folded(value: Value) -> bool:
    return value.data is not None or is_op(value.producer, ops.Sizes)


def _claim(values: Sequence[Value], claimed: set[Node]) -> list[Node]:
    """The operations behind `values` that no earlier node needed. Unrolled loops count in full."""
    pending, found = list(values), []
    while pending:
        value = pending.pop()
        if value.producer is not None and value.producer not in claimed:
            claimed.add(value.producer)
            found.append(value.producer)
            pending += value.producer.inputs
    return found[::-1]
