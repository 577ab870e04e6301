"""Finds the keys or values of attention under the views, casts and scales that exporters add."""

from dataclasses import dataclass

from tvmdeploy.compiler.passes.rewrite.matching import positive_factor
from tvmdeploy.compiler.passes.rewrite.tracing import Trace
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value, is_op
from tvmdeploy.sizes import Shape, exact_quotient, product
from tvmdeploy.workloads.access import Access


@dataclass(frozen=True)
class SharedHeads:
    """`source` times `factor`, with each head repeated for a group of query heads."""

    source: Value
    shape: Shape  # [head, key, feature]
    keys_first: bool  # `source` is laid out as [key, head, feature]
    factor: float

    def view(self, builder: GraphBuilder) -> Value:
        heads, length, size = self.shape
        if not self.keys_first:
            return builder.reshape(self.source, self.shape)
        return builder.transpose(builder.reshape(self.source, (length, heads, size)), (1, 0, 2))


def shared_heads(matrices: Value, batch: Shape, *, is_transposed: bool) -> SharedHeads | None:
    """`matrices` is the right operand of a product, whose leading axes broadcast to `batch`."""
    source, views, factor = matrices, [], 1.0
    while node := source.producer:
        if is_op(node, ops.Reshape | ops.Transpose | ops.Broadcast):
            views.append(node)
            source = node.inputs[0]
        elif scaled := positive_factor(node):
            source, factor = scaled[0], factor * scaled[1]
        elif is_op(node, ops.Cast) and (node.inputs[0].dtype, source.dtype) == (
            "float16",
            "float32",
        ):
            source = node.inputs[0]
        else:
            break
    trace = Trace.row_major(source.shape).through(reversed(views))
    if trace is None:
        return None
    order = -1 if is_transposed else 1
    (length, size), (keys, features) = matrices.shape[-2:][::order], trace.axes[-2:][::order]
    heads, count = product(batch), exact_quotient(source.size, length * size)
    if not (isinstance(heads, int) and isinstance(count, int) and isinstance(size, int)):
        return None
    leading = [Access()] * (len(batch) + 2 - matrices.rank) + list(trace.axes[:-2])
    pairs = zip(leading, batch, strict=True)
    found = Access.concat(axis if axis.dims else Access.of([(n, 0)]) for axis, n in pairs)
    for keys_first, (head, key) in enumerate([(length * size, size), (size, count * size)]):
        wanted = [(count, head), (heads // count, 0)], [(length, key)], [(size, 1)]
        if [found, keys, features] == [Access.of(dims) for dims in wanted]:
            return SharedHeads(source, (count, length, size), bool(keys_first), factor)
    return None
