"""Decides which of a graph's nodes are offloaded, and records why the others stay on the CPU."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from tvmdeploy.backends.backend import Backend
from tvmdeploy.compiler.analysis.constants import made_of_sizes
from tvmdeploy.compiler.passes.node_precision import node_precisions
from tvmdeploy.errors import InputError
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import product, typical

# What a phone's CPU computes in the time of one round trip to its GPU, and of each byte copied.
_FLOPS_PER_ROUND_TRIP = 4e6
_FLOPS_PER_BYTE = 8
# Operations other than products are bound by memory, so an element weighs more than one flop.
_FLOPS_PER_ELEMENT = 10
_MAX_TINY_SIZE = 1024


@dataclass
class Placement:
    """Nodes run on `device` unless `reasons` says why they stay on the CPU."""

    reasons: dict[Node, str] = field(default_factory=dict)
    device: str = "opencl"
    title: str = "OpenCL"

    def device_of(self, node: Node) -> str:
        return "cpu" if node in self.reasons else self.device

    def entries(self, graph: Graph) -> list[dict[str, Any]]:
        """The placement of each of the model's own nodes."""
        places = dict.fromkeys(
            graph.operators, ("none", "it is computed at compile time, or moves no data")
        )
        # A model node's last part speaks for it, unless another is what makes the runner wait.
        waiting = ops.Nested | ops.SetSize | ops.Sequential
        for node in sorted(_all_nodes(graph), key=lambda node: isinstance(node.op, waiting)):
            reason = self.reasons.get(node, f"{self.title} can run it")
            places.update(dict.fromkeys(node.sources, (self.device_of(node), reason)))
        nodes, precisions = [], node_precisions(graph)
        for name, operator in graph.operators.items():
            device, reason = places[name]
            entry = {"name": name, "operator": operator, "device": device, "reason": reason}
            nodes.append(entry | precisions.get(name, {}))
        return nodes


def placement_report(methods: Sequence[tuple[Placement, Graph]]) -> dict[str, Any]:
    nodes = [entry for placement, graph in methods for entry in placement.entries(graph)]
    devices = {}
    for device in (methods[0][0].device, "cpu", "none"):
        operators = Counter(entry["operator"] for entry in nodes if entry["device"] == device)
        devices[device] = {"nodes": operators.total(), "operators": dict(operators.most_common())}
    return {"schema": 1, "devices": devices, "nodes": nodes}


def all_on_cpu(graph: Graph) -> Placement:
    return Placement(dict.fromkeys(_all_nodes(graph), "the target has no OpenCL device"))


def _all_nodes(graph: Graph) -> list[Node]:
    return [node for each in graph.family() for node in each.nodes]


def place(graph: Graph, backend: Backend, pins: Sequence[str]) -> Placement:
    pinned = _pinned_names(graph.operators, pins)
    reasons: dict[Node, str] = {}
    for each in graph.family():
        own = _kept_on_cpu(each, backend, pinned)
        if own or each is not graph:
            _return_small_islands(each, own, keep_largest=each is graph)
        _follow_cpu_readers(each, own)
        reasons |= own
    return Placement(reasons, backend.name, backend.title)


def _kept_on_cpu(graph: Graph, backend: Backend, pinned: set[str]) -> dict[Node, str]:
    reasons = _runner_nodes(graph)
    # The other parts of one model node stay together.
    groups: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node not in reasons:
            groups[node.sources[0]].append(node)
    for nodes in groups.values():
        found = (
            "it is pinned to the CPU"
            if pinned.intersection(node.sources)
            else backend.why_not(node)
            for node in nodes
        )
        reason = next(filter(None, found), None) or _follows_cpu_producers(nodes, reasons)
        if reason:
            reasons.update(dict.fromkeys(nodes, reason))
    return reasons


def _runner_nodes(graph: Graph) -> dict[Node, str]:
    """The nodes that the runner carries out itself, and the tiny ones that only feed it a size."""
    readers, sizing = graph.readers(), {}
    for node in reversed(graph.nodes):
        is_tiny = all(typical(v.size) <= _MAX_TINY_SIZE for v in (*node.inputs, *node.outputs))
        if isinstance(node.op, ops.SetSize):
            sizing[node] = "it sets a size, which the runner has to know"
        elif is_tiny and all(r in sizing for value in node.outputs for r in readers[value]):
            sizing[node] = "it only computes a size, which the runner has to know"
    nested = (node for node in graph.nodes if isinstance(node.op, ops.Nested))
    return sizing | dict.fromkeys(nested, "the runner decides what runs, and how often")


def _follow_cpu_readers(graph: Graph, reasons: dict[Node, str]) -> None:
    readers, sized = graph.readers(), made_of_sizes(graph)
    for node in reversed(graph.nodes):
        if node.output in sized and all(r in reasons for v in node.outputs for r in readers[v]):
            reasons.setdefault(node, "it follows from the sizes, and only the CPU reads it")


def _pinned_names(operators: Mapping[str, str], pins: Sequence[str]) -> set[str]:
    pinned = set()
    for pin in pins:
        matches = {
            name for name, op in operators.items() if pin in (name, op) or fnmatchcase(name, pin)
        }
        if not matches:
            raise InputError(
                f"{pin!r} matches no node of the model, so it cannot be pinned to the CPU. Give a "
                f"node's name or an operator type: {', '.join(sorted(set(operators.values())))}."
            )
        pinned |= matches
    return pinned


def _follows_cpu_producers(nodes: Sequence[Node], reasons: Mapping[Node, str]) -> str | None:
    producers = [v.producer for node in nodes for v in node.inputs if v.data is None]
    outside = [producer for producer in producers if producer not in nodes]
    is_light = all(isinstance(node.op, ops.Map | ops.View) for node in nodes)
    if is_light and outside and all(producer in reasons for producer in outside):
        return "its inputs are on the CPU, where it is cheaper than copying them"
    return None


def _return_small_islands(graph: Graph, reasons: dict[Node, str], *, keep_largest: bool) -> None:
    """An island is a connected, offloaded part. The largest is the one with the most work."""
    readers = graph.readers()
    islands = _islands(node for node in graph.nodes if node not in reasons)
    work = [sum(map(_flops, island)) for island in islands]
    largest = work.index(max(work)) if keep_largest and any(work) else None
    for position, island in enumerate(islands):
        inside = set(island)
        crossing = {
            v for n in island for v in n.inputs if v.data is None and v.producer not in inside
        }
        crossing |= {v for n in island for v in n.outputs if not inside.issuperset(readers[v])}
        cost = _FLOPS_PER_ROUND_TRIP + _FLOPS_PER_BYTE * sum(map(_bytes, crossing))
        if position != largest and work[position] < cost:
            reasons.update(dict.fromkeys(island, "it is too little work to pay for its copies"))


def _islands(nodes: Iterable[Node]) -> list[list[Node]]:
    islands: dict[Node | None, list[Node]] = {}
    for node in nodes:
        islands[node] = [node]
        for value in node.inputs:
            other = islands.get(value.producer)
            if other is not None and other is not islands[node]:
                small, large = sorted((other, islands[node]), key=len)
                large += small
                islands.update(dict.fromkeys(small, large))
    return list({id(island): island for island in islands.values()}.values())


def _flops(node: Node) -> float:
    if isinstance(node.op, ops.Conv):
        return 2 * typical(node.output.size * product(node.inputs[1].shape[1:]))
    if isinstance(node.op, ops.Matmul):
        return 2 * typical(node.output.size * node.inputs[0].shape[-1])
    if isinstance(node.op, ops.Recurrent):
        return 2 * typical(node.inputs[0].size * node.output.shape[-1])
    largest = max(typical(value.size) for value in (*node.inputs, *node.outputs))
    return 0 if isinstance(node.op, ops.View) else _FLOPS_PER_ELEMENT * largest


def _bytes(value: Value) -> int:
    return typical(value.size) * np.dtype(value.dtype).itemsize
