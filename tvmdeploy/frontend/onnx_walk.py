"""Walks an ONNX graph in order, into its subgraphs and functions, and notes what is blocked."""

import re
from collections import ChainMap, Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.blockers import BlockedError, Origins, working_cut
from tvmdeploy.frontend.control_flow import CONTROL_FLOW
from tvmdeploy.frontend.converters.random import convert_random, is_random
from tvmdeploy.frontend.local_functions import called, function_body, functions_of
from tvmdeploy.frontend.onnx_convert import NodeConverter, check_supported
from tvmdeploy.frontend.onnx_file import read_sparse_tensor, read_tensor
from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.onnx_order import (
    STANDARD_DOMAINS,
    all_nodes,
    given_names,
    names_read,
    needed_nodes,
    standard_opset,
)
from tvmdeploy.frontend.random_streams import Streams
from tvmdeploy.frontend.subgraphs import BlockedInsideError
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_tensor
from tvmdeploy.sizes import symbols_in

_OLDEST_OPSET = 7
_NUMBERED = re.compile(r"unk_|.*_dynamic_axes_\d+$|DynamicDimension\.")
MOST_UNROLLED_NODES = 50_000
_UNROLLED = "unrolled nodes"  # in the builder's memo, so that an abandoned attempt does not count

# None stands for a tensor that a blocked node would have produced.
Scope = ChainMap[str, Value | None]


@dataclass(eq=False)
class Step:
    proto: onnx.NodeProto
    reads: list[str]
    name: str = ""


class Body:
    """An ONNX graph made ready to be walked, once or at every step of a loop."""

    def __init__(
        self, graph: onnx.GraphProto, outer: Container[str], path: Path, read: dict[str, Value]
    ) -> None:
        """`read` holds those of its weights that have been read before, and gets the others."""
        self.graph = graph  # held, so that its id stays its own
        self.passes = 0
        own = given_names(graph)
        nodes = needed_nodes(graph, lambda name: name in own or name in outer, path)
        self.steps = [Step(node, list(names_read(node))) for node in nodes]
        used = {name for step in self.steps for name in step.reads}
        used.update(info.name for info in graph.output)
        wanted = used - read.keys()
        for tensor in (each for each in graph.initializer if each.name in wanted):
            read[tensor.name] = Value.constant(read_tensor(tensor, path))
        for sparse in (each for each in graph.sparse_initializer if each.values.name in wanted):
            read[sparse.values.name] = Value.constant(read_sparse_tensor(sparse, path))
        self.weights: dict[str, Value | None] = dict(read)


class Walk:
    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path,
        inputs: Mapping[str, Value],
        weights: dict[str, Value] | None = None,
    ) -> None:
        """Walks of one model that are given the same `weights` read those only once."""
        self._weights = {} if weights is None else weights
        self.builder = GraphBuilder()
        # Exporters that number their dimensions mean nothing by giving two of them other names.
        named = {d.dim_param for info in model.graph.input for d in info.type.tensor_type.shape.dim}
        symbols = symbols_in([value.shape for value in inputs.values()])
        self.builder.loose |= {
            s for s in symbols if s.name in named and not _NUMBERED.match(s.name)
        }
        self.streams = Streams(self.builder, model)
        self.blockers: dict[str, dict[str, None]] = {}  # each reason's nodes, in order
        self.operators: dict[str, str] = {}
        self._model, self._path = model, path
        self._converter = NodeConverter(self.builder, path, self._import_definition)
        self._origins = Origins(inputs, self.builder.nodes)
        self._functions = functions_of(model)
        self._bodies: dict[int, Body] = {}
        self._namesakes: Counter[str] = Counter()

    def import_main_graph(self, scope: Scope) -> None:
        """Afterwards `scope` holds every tensor of the main graph."""
        newest = onnx.defs.onnx_opset_version()
        opset = standard_opset(self._model.opset_import, newest)
        if not _OLDEST_OPSET <= opset <= newest:
            raise InputError(
                f"{self._path} uses ONNX opset {opset}. Convert or export it to an opset from "
                f"{_OLDEST_OPSET} to {newest}."
            )
        body = self.body(self._model.graph, scope, self._weights)
        scope.update(body.weights)
        for step in body.steps:
            for name, value in self._take(step, scope, opset):
                if value is not None and not value.name:
                    value.name = name

    def check_outputs(self, scope: Scope) -> None:
        """Block the outputs that are not plain tensors, such as sequences."""
        for info in self._model.graph.output:
            try:
                if (value := scope[info.name]) is not None:
                    check_tensor(value.shape, value.dtype)
            except ValueError as error:
                self._block(f"output: {error}", info.name)

    def raise_if_blocked(self, origin: Path, scope: Scope) -> None:
        if self.blockers:
            blockers = {reason: list(names) for reason, names in self.blockers.items()}
            raise BlockedError(origin, blockers, working_cut(self._model.graph, scope))

    def import_subgraph(
        self, graph: onnx.GraphProto, arguments: Sequence[Value], outer: Scope, opset: int
    ) -> list[Value]:
        body, sources = self.body(graph, outer), self.builder.sources
        formals = [info.name for info in graph.input]
        if len(arguments) > len(formals) or set(formals[len(arguments) :]) - set(body.weights):
            raise ValueError(f"its body takes {len(formals)} inputs, and gets {len(arguments)}")
        if body.passes:
            self.builder.memo[_UNROLLED] = self._unrolled_after(body, 1)
        body.passes += 1
        scope = outer.new_child(body.weights).new_child(dict(zip(formals, arguments, strict=False)))
        for step in body.steps:
            self._take(step, scope, opset)
        self.builder.sources = sources
        results = [value for info in graph.output if (value := scope[info.name]) is not None]
        if len(results) < len(graph.output):
            raise BlockedInsideError
        return results

    def body(
        self, graph: onnx.GraphProto, outer: Scope, read: dict[str, Value] | None = None
    ) -> Body:
        if id(graph) not in self._bodies:
            self._bodies[id(graph)] = body = Body(
                graph, outer, self._path, {} if read is None else read
            )
            for step in body.steps:
                step.name = self._register(step.proto)
        return self._bodies[id(graph)]

    def readers(self, name: str) -> list[onnx.NodeProto]:
        return [node for node in all_nodes(self._model.graph.node) if name in node.input]

    def has_room(self, body: Body, passes: int) -> bool:
        return self._unrolled_after(body, passes) <= MOST_UNROLLED_NODES

    def _unrolled_after(self, body: Body, passes: int) -> int:
        return int(self.builder.memo.get(_UNROLLED, 0)) + passes * (len(body.steps) or 1)

    def _block(self, reason: str, name: str) -> None:
        self.blockers.setdefault(reason, {})[name] = None

    def _register(self, proto: onnx.NodeProto) -> str:
        """The node's name, made unique, since profiles and placement go by it."""
        name = wanted = _label(proto)
        while name in self.operators:
            self._namesakes[wanted] += 1
            name = f"{wanted}#{self._namesakes[wanted] + 1}"
        self.operators[name] = proto.op_type
        return name

    def _take(self, step: Step, scope: Scope, opset: int) -> list[tuple[str, Value | None]]:
        proto, reads = step.proto, [scope[name] for name in step.reads]
        results: list[Value | None] = [None] * len(proto.output)
        # An If on a constant needs only what its chosen branch reads.
        is_decided = proto.op_type == "If" and reads and reads[0] and reads[0].data is not None
        # What it last read and gave. What a loop does not change is computed, and stored, once.
        last = self.builder.memo.get(step)
        if last and last[0] == reads:
            results = last[1]
        elif None in reads and not is_decided:
            self._survey(step, opset)
        else:
            self.builder.sources = (step.name,)
            try:
                drawn = self.streams.started
                results = self._import_node(proto, scope, opset)
                if drawn == self.streams.started:
                    self.builder.memo[step] = reads, results
            except BlockedInsideError:
                pass
            except (ValueError, ArithmeticError, MemoryError) as error:
                self._block(f"{proto.op_type}: {self._origins.explain(error)}", step.name)
                self._survey(step, opset, only_inside=True)
        named = [pair for pair in zip(proto.output, results, strict=False) if pair[0]]
        scope.update(named)
        return named

    def _survey(self, step: Step, opset: int, *, only_inside: bool = False) -> None:
        """Report what can be told without values, of a node and of its subgraphs."""
        for proto in list(all_nodes([step.proto]))[only_inside:]:
            try:
                if called(proto) not in self._functions:
                    check_supported(proto, opset)
            except ValueError as error:
                name = step.name if proto is step.proto else _label(proto)
                self._block(f"{proto.op_type}: {error}", name)

    def _import_node(self, proto: onnx.NodeProto, scope: Scope, opset: int) -> list[Value | None]:
        inputs = [scope[each] if each else None for each in proto.input]
        results: Sequence[Value | None]
        if (function := self._functions.get(called(proto))) is not None:
            body = function_body(function, proto)
            own_opset = standard_opset(function.opset_import, opset)
            with self.streams.inside(proto, arguments := list(filter(None, inputs))):
                results = self.import_subgraph(body, arguments, ChainMap(), own_opset)
        else:
            node = self._converter.node(proto, inputs, opset)
            if proto.domain in STANDARD_DOMAINS and node.op in CONTROL_FLOW:
                subgraphs = _Subgraphs(self, proto, scope, opset)
                results = CONTROL_FLOW[node.op](self.builder, node, subgraphs)
            elif is_random(node):
                results = convert_random(self.builder, node, self.streams.start(proto))
            else:
                results = self._converter.convert(node)
        for position, name in enumerate(proto.output):
            if name and (position >= len(results) or results[position] is None):
                raise ValueError(f"its output {position} is not supported")
        return list(results)

    def _import_definition(self, node: OnnxNode, body: onnx.FunctionProto) -> list[Value | None]:
        opset = standard_opset(body.opset_import, node.opset)
        scope: Scope = ChainMap(dict(zip(body.input, node.inputs, strict=False)))
        for inner in body.node:
            inner.input[:] = [name if scope.get(name) else "" for name in inner.input]
            scope.update(zip(inner.output, self._import_node(inner, scope, opset), strict=False))
        return [scope.get(name) for name in body.output]


@dataclass
class _Subgraphs:
    """The walk as a control-flow node sees it, from its own scope."""

    walk: Walk
    node: onnx.NodeProto
    scope: Scope
    opset: int

    def run(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        with self.walk.streams.inside(self.node, arguments):
            return self.walk.import_subgraph(body, arguments, self.scope, self.opset)

    def attempt(self, body: onnx.GraphProto) -> list[Value] | None:
        reported, self.walk.blockers = self.walk.blockers, {}
        try:
            return self.run(body, [])
        except BlockedInsideError:
            return None
        finally:
            self.walk.blockers = reported

    def readers(self, name: str) -> list[onnx.NodeProto]:
        return self.walk.readers(name)

    def has_room(self, body: onnx.GraphProto, passes: int) -> bool:
        return self.walk.has_room(self.walk.body(body, self.scope), passes)


def _label(proto: onnx.NodeProto) -> str:
    return proto.name or next(filter(None, proto.output), proto.op_type)
