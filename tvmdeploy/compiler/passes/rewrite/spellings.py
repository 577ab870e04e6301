"""Gives sizes that the graph's checks equate one spelling, so that no `Respell` hides a pattern.

A U-Net requires ceil(h / 8) == 2 * ceil(h / 16) wherever it joins two levels. With the right side
in place of the left throughout, its sizes are multiples of each other, as fixed ones would be.
"""

import functools
from typing import Any

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import Atom, OpenSize, Shape, Size, is_open, substitute, symbols_in

# Each one is a pass over all distinct shapes.
_MAX_EQUATIONS = 32


def unify_spellings(graph: Graph) -> None:
    """For the model's own graph, whose checks of the inputs' sizes come before every step."""
    equations = _equations(graph)
    if not equations:
        return

    @functools.cache
    def respelled(thing: Any) -> Any:
        return functools.reduce(substitute, equations, thing)

    shapes = {value.shape for node in graph.nodes for value in node.outputs}
    if any(0 in respelled(shape) for shape in shapes if 0 not in shape):
        return  # only the builder can replace a tensor that is always empty
    nodes, graph.nodes = graph.nodes, []
    replaced: dict[Value, Value] = {}
    # These keep their shapes, for the caller or for a body.
    kept = set(graph.inputs.values())
    for node in nodes:
        if isinstance(node.op, ops.Nested):
            kept.update(node.outputs)
    before = {node: [value.shape for value in node.inputs] for node in nodes}
    for node in nodes:
        respell = functools.partial(_respell, graph, node)
        if isinstance(node.op, ops.Nested):
            node.inputs = list(map(respell, node.inputs, before[node]))
        else:
            for value in (v for v in node.inputs if v in kept and v not in replaced):
                replaced[value] = respell(value, respelled(value.shape))
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            node.op = respelled(node.op) if is_open(node.op) else node.op
            for value in node.outputs:
                value.shape = respelled(value.shape)
        graph.nodes.append(node)


def _respell(graph: Graph, reader: Node, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    result = Value(shape, x.dtype)
    result.producer = Node(ops.Respell(), [x], [result], reader.sources)
    graph.nodes.append(result.producer)
    return result


def _equations(graph: Graph) -> list[dict[Atom, Size]]:
    """Substitutions, to be made one after the other."""
    given = symbols_in([value.shape for value in graph.inputs.values()])
    found: list[dict[Atom, Size]] = []
    for check in graph.checks:
        if check.relation == "==" and symbols_in(check) <= given and len(found) < _MAX_EQUATIONS:
            zero = functools.reduce(substitute, found, check.left - check.right)
            if isinstance(zero, OpenSize) and (solution := _solved(zero)):
                found.append(solution)
    return found


def _solved(zero: OpenSize) -> dict[Atom, Size] | None:
    """One atom as a sum of multiples of the others."""
    for atom in sorted(zero.atoms, key=lambda each: each.key, reverse=True):
        factor = zero.terms.get((atom,), 0)
        rest = atom.size - zero * factor
        if abs(factor) != 1 or not isinstance(rest, OpenSize) or atom in rest.atoms:
            continue
        if all(n > 0 for term, n in rest.terms.items() if term):
            return {atom: rest}
    return None
