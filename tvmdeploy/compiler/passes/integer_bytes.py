"""Keeps 8-bit tensors in the signedness that the machine multiplies, whatever the model's is."""

import numpy as np

from tvmdeploy.compiler.passes.integer_products import BYTE_DTYPES
from tvmdeploy.compiler.passes.integer_rounding import clamped
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value


class OwnBytes:
    """The two kinds differ in their top bit, so a tensor and its zero point are flipped alike."""

    def __init__(self, graph: GraphBuilder, dtype: str) -> None:
        self._graph, self._dtype = graph, dtype
        self.known: dict[Value, Value] = {}  # the machine's kind, for tensors of the other

    def of(self, x: Value) -> Value:
        """`x` in the machine's kind, if it is bytes."""
        if x.dtype not in BYTE_DTYPES or x.dtype == self._dtype:
            return x
        if x not in self.known:
            self.known[x] = self._flip(x, self._dtype)
            self.known[x].name = x.name  # `verify` compares either signedness
        return self.known[x]

    def as_declared(self, own: Value, declared: Value) -> Value:
        """`own` in the model's type. Readers that can take `own` leave the flip dead."""
        if own.dtype == declared.dtype:
            return own
        result = self._flip(own, declared.dtype)
        self.known[result], own.name = own, own.name or declared.name
        return result

    def looked_up(self, x: Value, entries: np.ndarray) -> Value:
        """`ops.Table` from and to the machine's kind. One that only clamps needs no look-up."""
        graph, dtype = self._graph, self._dtype
        if x.dtype != dtype:
            x, entries = self.of(x), np.roll(entries, 128)
        entries = np.asarray(self.of(Value.constant(entries)).data)
        low, high = entries.min(), entries.max()
        if (entries == np.arange(256, dtype=np.uint8).view(dtype).clip(low, high)).all():
            return clamped(graph, x, low, high)
        picks = x if dtype == "uint8" else graph.bit_cast(x, "uint8")
        return graph.add(ops.Table(entries.tobytes()), [picks], x.shape, dtype)

    def _flip(self, x: Value, dtype: str) -> Value:
        graph, top = self._graph, np.array(0x80, np.uint8).view(x.dtype)
        if x.data is not None:
            return Value.constant(np.asarray(x.data ^ top).view(dtype))
        return graph.bit_cast(graph.apply("bitwise_xor", x, Value.constant(top)), dtype)
