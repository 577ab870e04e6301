"""Range, whose length may be open, or computed from the data."""

from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.frontend.size_facts import larger
from tvmdeploy.frontend.size_ratios import Ratio, rely_on
from tvmdeploy.frontend.size_tensors import Unread, elements_of, read_clamped
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.graph.recorder import MAX_ELEMENTS
from tvmdeploy.sizes import Size, Span, ceil_div


def _range(graph: GraphBuilder, node: OnnxNode) -> Value:
    values = [graph.reshape(node[position], ()) for position in range(3)]
    if len({value.dtype for value in values}) > 1:
        raise ValueError("its inputs must have one type")
    if values[2].scalar == 0:
        raise ValueError("its step cannot be zero")
    start, limit, step = (Term(graph, value) for value in values)
    span = _known_span(graph, node)
    count = span.length if span else _read_count(limit - start, step)
    positions = Term(graph, graph.positions(count, node[0].dtype))
    if not span and node[0].dtype.startswith("float"):
        # ONNX Runtime adds the steps up, and so their rounding errors.
        return graph.scan(start.where(positions.equals(0), step).value, 0, "sum")
    result = positions if step.value.scalar == 1 else positions * step
    result = result if start.value.scalar == 0 else result + start
    if span:
        graph.memo["span", result.value] = span
    return result.value


def span_of(graph: GraphBuilder, x: Value) -> Span | None:
    """The numbers in `x`, if they are all those of a Range with known bounds."""
    while ("span", x) not in graph.memo:
        is_widened = is_op(x.producer, ops.Cast) and x.dtype == "int64"
        if not x.producer or not (is_widened or is_op(x.producer, ops.Reshape)):
            return None
        x = x.producer.inputs[0]
    return graph.memo["span", x]


def _known_span(graph: GraphBuilder, node: OnnxNode) -> Span | None:
    """For whole numbers with a fixed step."""
    given = [elements_of(graph, node[position]).item() for position in range(3)]
    if node[0].dtype.startswith("float"):
        if not all(isinstance(each, Ratio) and each.denominator == 1 for each in given):
            return None
        rely_on(graph, *given)
        given = [each.numerator for each in given]
    start, limit, step = given
    if isinstance(limit, Unread) and isinstance(start, int) and isinstance(step, int) and step > 0:
        if abs(start) > MAX_ELEMENTS or step > 1:
            return None
        limit = read_clamped(graph, limit, start, None)
    if not isinstance(step, int) or isinstance(start, Unread) or isinstance(limit, Unread):
        return None
    distance = larger(graph, limit - start if step > 0 else start - limit, 0)
    return Span(start, ceil_div(distance, abs(step)), step)


def _read_count(distance: Term, step: Term) -> Size:
    """A step of zero, or a bound that is not a number, gives a count that the run refuses."""
    count = (distance.cast("float64") / step.cast("float64")).map("ceil")
    is_valid = count.equals(count) & step.equals(0).map("not")
    return step.graph.read_size(count.clamp(0, 2**62).where(is_valid, -1).value)


CONVERTERS: dict[str, Converter] = {"Range": _range}
