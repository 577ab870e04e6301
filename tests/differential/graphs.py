"""An ONNX graph that knows the value of each of its tensors, as ONNX Runtime computes it."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSET = 21


def _declared(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _model(nodes, inputs, outputs, weights=(), opset=OPSET):
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Node:
    """One operator in a session of its own, so that ONNX Runtime can fuse nothing."""

    bodies = ()

    def __init__(self, proto, values, opset=OPSET, captured=()):
        self.proto, self.op = proto, proto.op_type
        self.inputs = list(dict.fromkeys(name for name in [*proto.input, *captured] if name))
        self.outputs = [name for name in proto.output if name]
        self.attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        inputs = [_declared(name, values[name], None) for name in self.inputs]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        model = _model([proto], inputs, outputs, opset=opset)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def evaluate(self, values):
        results = self._session.run(None, {name: values[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))


@dataclass(frozen=True)
class Graph:
    """A tensor that no node makes is a weight if it is in `constants`, and otherwise an input."""

    nodes: list[Node]
    outputs: list[str]
    values: dict[str, np.ndarray]
    constants: set[str]
    others: tuple[dict[str, np.ndarray], ...] = ()  # the values at other sizes, if some are open

    @classmethod
    def of(cls, model, feeds):
        """Evaluate a model that has no subgraphs."""
        weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        nodes, values = [], weights | feeds
        for proto in model.graph.node:
            nodes.append(Node(proto, values, model.opset_import[0].version))
            values |= nodes[-1].evaluate(values)
        return cls(nodes, [each.name for each in model.graph.output], values, set(weights))

    @property
    def leaves(self):
        made = {name for node in self.nodes for name in node.outputs}
        read = (name for node in self.nodes for name in node.inputs)
        return {name: self.values[name] for name in read if name not in made}

    @property
    def feeds(self):
        return {name: value for name, value in self.leaves.items() if name not in self.constants}

    def at_each_size(self):
        return [replace(self, values=values, others=()) for values in (self.values, *self.others)]

    def _declared(self, name):
        """Axes that have the same lengths at all sizes are one dimension."""
        shapes = (values[name].shape for values in (self.values, *self.others))
        dims = [
            "n" + "_".join(map(str, lengths)) if len(set(lengths)) > 1 else lengths[0]
            for lengths in zip(*shapes, strict=True)
        ]
        return _declared(name, self.values[name], dims)

    def pruned(self, outputs, without=None):
        """What `outputs` need. The results of the node `without` become inputs."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if node is not without and needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        return replace(self, nodes=kept[::-1], outputs=list(outputs))

    def model(self):
        weights = [name for name in self.leaves if name in self.constants]
        return _model(
            [node.proto for node in self.nodes],
            [self._declared(name) for name in self.feeds],
            [self._declared(name) for name in self.outputs],
            [numpy_helper.from_array(self.values[name], name) for name in weights],
        )

    def __str__(self):
        return "\n".join(self._lines(self))

    def _lines(self, graph):
        """Those of the graph itself, or of a body."""
        for node in graph.nodes:
            arguments = [self._describe(name) for name in node.proto.input]
            plain = (a for a in node.attributes.items() if not isinstance(a[1], onnx.GraphProto))
            arguments += [f"{name}={value}" for name, value in plain]
            results = ", ".join(map(self._describe, node.outputs))
            yield f"{results} = {node.op}({', '.join(arguments)})"
            for body in node.bodies:
                yield f"  body({', '.join(body.inputs)}):"
                yield from (f"    {line}" for line in self._lines(body))
        yield f"return {', '.join(graph.outputs)}"

    def _describe(self, name):
        if not name:
            return "None"
        value = self.values[name]
        if name in self.constants and value.size <= (1 if value.dtype.kind == "f" else 10):
            return str(value.tolist())
        dims = self._declared(name).type.tensor_type.shape.dim
        shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in dims)
        return f"{name}:{value.dtype}[{shape}]"


def reduced(graph, fails):
    """A part of `graph` that still `fails`, and that no single cut makes smaller."""
    while smaller := next(filter(fails, _smaller_graphs(graph)), None):
        graph = smaller
    return graph


def _smaller_graphs(graph):
    """Smallest first, since each candidate costs a compile."""
    outputs, nodes = graph.outputs, graph.nodes
    made = [name for node in nodes for name in node.outputs]
    candidates = [graph.pruned([name]) for name in made if outputs != [name]]
    if len(outputs) > 1:
        candidates += [graph.pruned([each for each in outputs if each != name]) for name in outputs]
    inner = [node for node in nodes if not set(node.outputs) & set(outputs)]
    candidates += [graph.pruned(outputs, without=node) for node in inner]
    return sorted((each for each in candidates if each.feeds), key=lambda each: len(each.nodes))
