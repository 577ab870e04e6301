"""Runs the compiler's importer on as much of a model as it takes, to learn blockers and shapes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.blockers import working_cut
from tvmdeploy.frontend.onnx_inputs import model_inputs
from tvmdeploy.frontend.onnx_order import weight_names
from tvmdeploy.frontend.repeated_walk import walk_model
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.graph.ir import Value
from tvmdeploy.inspection.facts import Blocker


@dataclass
class Trial:
    nodes: list[tuple[str, onnx.NodeProto]]  # under the names that the compiler gives them
    inputs: Mapping[str, Value]  # those that can be used, as narrow as the model makes them
    values: Mapping[str, Value]  # every tensor that can be computed
    blockers: list[Blocker]
    working_outputs: list[str] = field(default_factory=list)


def try_import(source: ModelSource, unranked: Collection[str]) -> Trial:
    """An input of unknown rank is treated like the result of a blocked node.

    A wrong shape or dimension is a mistake in the command, so it is refused rather than listed.
    """
    graph, blockers, usable = source.proto.graph, [], []
    weights = weight_names(graph)
    for info in (each for each in graph.input if each.name not in {*weights, *unranked}):
        try:
            if info.name not in source.input_shapes:
                model_inputs(onnx.GraphProto(input=[info]), {})
            usable.append(info)
        except InputError as error:
            blockers.append(Blocker(str(error), []))
    # The nodes tell what each dimension is for.
    part = onnx.GraphProto(input=usable, node=graph.node)
    inputs = model_inputs(part, source.input_shapes, source.dims)
    try:
        inputs, walk, scope = walk_model(source.proto, source.file, inputs)
    except InputError as error:
        nodes = [(node.name or next(iter(node.output), ""), node) for node in graph.node]
        return Trial(nodes, inputs, {}, [*blockers, Blocker(str(error), [])])
    blockers += (Blocker(reason, list(names)) for reason, names in walk.blockers.items())
    return Trial(
        [(step.name, step.proto) for step in walk.body(graph, scope).steps],
        inputs,
        {name: value for name, value in scope.items() if value is not None},
        blockers,
        working_cut(graph, scope) if blockers and not unranked else [],
    )
