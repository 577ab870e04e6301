"""Matrix products."""

from collections.abc import Sequence

from tvmdeploy.frontend.converters.tables import Table
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import product

_Labelled = tuple[Value, list[str]]  # a tensor and the label of each of its axes


def numpy_matmul(graph: GraphBuilder, left: Value, right: Value) -> Value:
    result = graph.matmul(
        graph.reshape(left, (1, left.size)) if left.rank == 1 else left,
        graph.reshape(right, (right.size, 1)) if right.rank == 1 else right,
    )
    *batch, rows, columns = result.shape
    kept = [n for n, operand in ((rows, left), (columns, right)) if operand.rank > 1]
    return graph.reshape(result, batch + kept)


def _gemm(graph: GraphBuilder, node: OnnxNode) -> Value:
    def operand(position: int, flag: str) -> Value:
        x = node[position]
        if not node.attrs.get(flag) or x.rank < 2:
            return x
        return graph.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))

    def scaled(value: Value, name: str) -> Value:
        factor = node.attrs.get(name, 1)
        return value if factor == 1 else graph.apply("multiply", value, factor)

    result = scaled(numpy_matmul(graph, operand(0, "transA"), operand(1, "transB")), "alpha")
    if node.optional(2) is None or node.attrs.get("beta") == 0:
        return result
    return graph.apply("add", result, scaled(node[2], "beta"))


def _labels(term: str, rank: int) -> list[str]:
    """One label per axis. Those under "..." count from the right, as they broadcast."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"the term {term!r} does not fit a tensor of rank {rank}")
    return [*before, *(f".{place}" for place in range(hidden, 0, -1)), *after]


def _diagonal(graph: GraphBuilder, x: Value, labels: list[str]) -> _Labelled:
    """The term with one axis for each label that it repeats."""
    distinct = list(dict.fromkeys(labels))
    for label in (each for each in distinct if labels.count(each) > 1):
        axes = [axis for axis, own in enumerate(labels) if own == label]
        length = graph.same([x.shape[axis] for axis in axes], f"the axes of {label!r} differ")
        picks = Table.positions(graph, length, "int32").along(axes[0], x.rank).index(length)
        x = graph.take(x, dict.fromkeys(axes, picks))
    return graph.reshape(x, [x.shape[labels.index(label)] for label in distinct]), distinct


def _arranged(graph: GraphBuilder, term: _Labelled, groups: Sequence[Sequence[str]]) -> Value:
    """One axis for each group of labels, after summing over the labels that are in none."""
    x, labels = term
    wanted = [labels.index(label) for group in groups for label in group]
    summed = [axis for axis in range(x.rank) if axis not in wanted]
    sizes = [product(x.shape[labels.index(label)] for label in group) for group in groups]
    x = graph.reduce(x, summed, "sum") if summed else x
    return graph.reshape(graph.transpose(x, wanted + summed), sizes)


def _contract(
    graph: GraphBuilder, left: _Labelled, right: _Labelled, needed: set[str]
) -> _Labelled:
    """Two terms as one batched matrix product."""
    sizes = [dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right)]
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    # A summed label of length 1 on one side is a factor there, and a plain sum on the other.
    depth = [s for s in shared if s not in needed and 1 not in (sizes[0][s], sizes[1][s])]
    rows, columns = ([n for n in own if n in needed and n not in shared] for own in sizes)
    singly = [[label] for label in batch]
    result = graph.matmul(
        _arranged(graph, left, [*singly, rows, depth]),
        _arranged(graph, right, [*singly, depth, columns]),
    )
    shape = (*result.shape[:-2], *(sizes[0][n] for n in rows), *(sizes[1][n] for n in columns))
    return graph.reshape(result, shape), batch + rows + columns


def _einsum(graph: GraphBuilder, node: OnnxNode) -> Value:
    sources, arrow, target = node.attribute("equation").replace(" ", "").partition("->")
    pairs = zip(node.all_inputs(), sources.split(","), strict=True)
    terms = [(x, _labels(text, x.rank)) for x, text in pairs]
    every = [label for _, labels in terms for label in labels]
    if not arrow:
        target = "..." + "".join(sorted(n for n in every if len(n) == 1 and every.count(n) == 1))
    hidden = len({label for label in every if len(label) > 1}) if "..." in target else 0
    result = _labels(target, len(target.replace("...", "")) + hidden)
    if not set(result) <= set(every) or len(set(result)) < len(result):
        raise ValueError(f"the result {target!r} does not fit the terms {sources!r}")
    terms = [_diagonal(graph, *term) for term in terms]
    while len(terms) > 1:
        needed = {*result, *(label for _, labels in terms[2:] for label in labels)}
        terms[:2] = [_contract(graph, terms[0], terms[1], needed)]
    return _arranged(graph, terms[0], [[label] for label in result])


CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda g, n: numpy_matmul(g, n[0], n[1]),
    "Gemm": _gemm,
    "Einsum": _einsum,
}
