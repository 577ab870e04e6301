"""Builds the nodes whose bodies run once, never or many times, as a run decides."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.graph.recorder import Region
from tvmdeploy.sizes import (
    Check,
    OpenSize,
    Shape,
    Size,
    Symbol,
    lower,
    minimum,
    symbols_in,
    typical,
    upper,
)

# What kernels are chosen for, on an axis that a loop changes.
_TYPICAL_LENGTH = 64


@dataclass(frozen=True)
class Iteration:
    """What one pass through a loop's body gives."""

    goes_on: Size  # 0 or 1
    state: Sequence[Value]
    pieces: Sequence[Value]  # each is appended to one of the results, along its first axis


@dataclass(frozen=True)
class _Collected:
    """One kind of piece, from all the iterations together."""

    shape: Shape
    place: Size  # of the current piece, on the first axis
    lengths: list[ops.Assignment]  # after each iteration, to new symbols that start at 0
    checks: list[Check]


def branch(
    graph: GraphBuilder, condition: Size, sides: Sequence[tuple[Region, Sequence[Value]]]
) -> list[Value]:
    """The results of the first side if `condition` is not 0, or else of the second.

    Each pair of results has one type and one rank.
    """
    pairs = list(zip(*(results for _, results in sides), strict=True))
    differing = list(dict.fromkeys((a, b) for a, b in pairs if a is not b))
    inner = _set_in(node for region, _ in sides for node in region.nodes)
    chosen: dict[tuple[Size, Size], Symbol] = {}

    def length(*both: Size) -> Size:
        first, second = both
        if first == second and inner.isdisjoint(symbols_in(first)):
            return first
        if (first, second) not in chosen:
            low, high = max(min(map(lower, both)), 0), max(map(upper, both))
            limit = int(high) if math.isfinite(high) else None
            chosen[first, second] = graph.new_symbol(int(low), limit, max(map(typical, both)))
            graph.loose.add(chosen[first, second])
        return chosen[first, second].size

    types = [(tuple(map(length, a.shape, b.shape)), a.dtype) for a, b in differing]
    outputs = [[pair[side] for pair in differing] for side in (0, 1)]
    captured = _captured([region for region, _ in sides], [*outputs[0], *outputs[1]], ())
    bodies = tuple(
        _body(region, [], captured, outputs[side], [(s, n[side]) for n, s in chosen.items()])
        for side, (region, _) in enumerate(sides)
    )
    made = graph.add_node(ops.Branch(bodies, condition), captured, types) if differing else []
    results = dict(zip(differing, made, strict=True))
    return [results.get((a, b), a) for a, b in pairs]


def loop(
    graph: GraphBuilder,
    trips: Size | None,
    starts: Size,
    state: Sequence[Value],
    iterate: Callable[[Size, list[Value]], Iteration],
) -> list[Value]:
    """The last state, then each kind of piece concatenated.

    The body runs at most `trips` times, and only if `starts` is 1. `iterate` builds it, from the
    iteration's number and the state. It is called again if the state's shapes turn out to change.
    """
    done, going = graph.new_symbol(0, trips, _TYPICAL_LENGTH), graph.new_symbol(0, 1)
    index = graph.new_symbol(0, None if trips is None or upper(trips) < 1 else trips - 1)
    varying: dict[tuple[int, int], Symbol] = {}
    while True:
        formals = [
            Value(tuple(_length(varying.get((at, a)), n) for a, n in enumerate(x.shape)), x.dtype)
            for at, x in enumerate(state)
        ]
        with graph.region() as region:
            given = [x if x.size else graph.empty(x.shape, x.dtype) for x in formals]
            result = iterate(index.size, given)
        if not (changed := set(_changed_axes(formals, result.state)) - varying.keys()):
            break
        for at, axis in sorted(changed):
            usual = max(typical(state[at].shape[axis]), _TYPICAL_LENGTH)
            varying[at, axis] = graph.new_symbol(usual=usual)
            graph.loose.add(varying[at, axis])

    first = [
        (done, 0),
        (going, starts),
        *((s, state[at].shape[a]) for (at, a), s in varying.items()),
    ]
    after = [(done, done.size + 1), (going, result.goes_on)]
    after += [(symbol, result.state[at].shape[a]) for (at, a), symbol in varying.items()]
    inner = _set_in(region.nodes) | {done, going, index, *varying.values()}
    count = trips if trips is not None and starts == result.goes_on == 1 else done.size
    types, places = [(formal.shape, formal.dtype) for formal in formals], []
    for piece in result.pieces:
        whole = _collected(graph, piece, (done.size, count), inner)
        types.append((whole.shape, piece.dtype))
        places.append(whole.place)
        first += [(symbol, 0) for symbol, _ in whole.lengths]
        after += whole.lengths
        region.checks += whole.checks
    outputs = [*result.state, *result.pieces]
    outputs = [formals[given.index(x)] if x in given else x for x in outputs]
    _hoist(graph, region, formals, inner)
    captured = _captured([region], outputs, formals)
    body = _body(region, formals, captured, outputs, after)
    condition = going.size if trips is None else minimum(going.size, trips - done.size)
    op = ops.Loop((body,), condition, tuple(first), (index, done.size), tuple(places))
    return graph.add_node(op, [*state, *captured], types)


def can_fail(node: Node) -> bool:
    """Whether it may end a run, which a condition around it may be there to prevent."""
    if isinstance(node.op, ops.Take | ops.Imported | ops.Recurrent | ops.RoiAlign):
        return any(v.data is None and "int" in v.dtype for v in node.inputs[1:])
    return isinstance(node.op, ops.Nested | ops.SetSize)


def _length(symbol: Symbol | None, otherwise: Size) -> Size:
    return symbol.size if symbol else otherwise


def _changed_axes(before: Sequence[Value], after: Sequence[Value]) -> Iterable[tuple[int, int]]:
    for at, (old, new) in enumerate(zip(before, after, strict=True)):
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            raise ValueError(
                f"its state {at} changes from {old.dtype}{list(old.shape)} "
                f"to {new.dtype}{list(new.shape)}"
            )
        yield from ((at, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis])


def _collected(
    graph: GraphBuilder, piece: Value, iterations: tuple[Size, Size], inner: frozenset[Symbol]
) -> _Collected:
    """`iterations` are those done so far and in the end.

    A length that the body works out is kept in a new symbol.
    """
    (height, *rest), (done, count) = piece.shape, iterations
    shape, place = [count * height], done * height
    lengths: list[ops.Assignment] = []
    checks = []
    if not inner.isdisjoint(symbols_in(height)):
        filled = graph.new_symbol()
        shape, place = [filled.size], filled.size
        lengths.append((filled, filled.size + height))
    for length in rest:
        if isinstance(length, OpenSize) and not inner.isdisjoint(symbols_in(length)):
            kept = graph.new_symbol(usual=typical(length))
            lengths.append((kept, length))
            earlier = kept.size + (1 - minimum(done, 1)) * length
            message = "the results that it collects differ in shape from one iteration to the next"
            checks.append(Check(length, "==", earlier, message, graph.sources))
            length = kept.size
        shape.append(length)
    return _Collected(tuple(shape), place, lengths, checks)


def _hoist(
    graph: GraphBuilder, region: Region, formals: Sequence[Value], inner: frozenset[Symbol]
) -> None:
    """Moves what no iteration changes in front of the loop."""
    # Such a check may be all that keeps one of these nodes within its tensors.
    if any(inner.isdisjoint(symbols_in(check)) for check in region.checks):
        return
    changing, kept = set(formals), []
    for node in region.nodes:
        if can_fail(node) or changing.intersection(node.inputs) or inner & node.symbols:
            changing.update(node.outputs)
            kept.append(node)
        else:
            graph.nodes.append(node)
    region.nodes = kept


def _set_in(nodes: Iterable[Node]) -> frozenset[Symbol]:
    return frozenset(symbol for node in nodes for symbol in node.op.sets)


def _captured(
    regions: Sequence[Region], outputs: Sequence[Value], formals: Sequence[Value]
) -> list[Value]:
    nodes = [node for region in regions for node in region.nodes]
    own = {*formals, *(value for node in nodes for value in node.outputs)}
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *outputs])
    return [value for value in used if value.data is None and value not in own]


def _body(
    region: Region,
    formals: Sequence[Value],
    captured: Sequence[Value],
    outputs: Sequence[Value],
    assignments: list[ops.Assignment],
) -> ops.Body:
    """A body reads the values around it through inputs of its own, which hide their producers."""
    inside = {value: Value(value.shape, value.dtype) for value in captured}
    for node in region.nodes:
        node.inputs = [inside.get(value, value) for value in node.inputs]
    inputs = {str(at): value for at, value in enumerate([*formals, *inside.values()])}
    results = {str(at): inside.get(value, value) for at, value in enumerate(outputs)}
    graph = Graph(
        inputs, results, region.nodes, {}, checks=region.checks, exports=symbols_in(assignments)
    )
    return ops.Body(graph, tuple(assignments))
