"""Values, nodes and graphs.

Shapes are logical, in the model's own axis order. The order in memory is chosen later, when the
compiler gives each value a strided view.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, TypeGuard, TypeVar

import ml_dtypes  # noqa: F401 (teaches numpy the name bfloat16)
import numpy as np

from tvmdeploy.graph import ops
from tvmdeploy.graph.quantized import Quantized
from tvmdeploy.sizes import Check, Shape, Size, Symbol, fixed_shape, product, symbols_in

_Op = TypeVar("_Op", bound=ops.Op)

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES)


@dataclass(eq=False)
class Value:
    """A tensor. It is a constant if it has `data`, and a model input if it has no producer."""

    shape: Shape
    dtype: str
    name: str = ""
    data: np.ndarray | None = field(default=None, repr=False)
    producer: "Node | None" = field(default=None, repr=False)
    quantized: Quantized | None = field(default=None, repr=False)  # of a constant only

    @staticmethod
    def constant(data: Any, dtype: str | None = None) -> "Value":
        array = np.asarray(data, dtype)
        return Value(array.shape, array.dtype.name, data=array)

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: str) -> "Value":
        """A fixed tensor with no elements is fully known, so it needs no kernel."""
        return Value.constant(np.zeros(shape, dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def as_sizes(self) -> np.ndarray | None:
        """Its elements as an array of `Size`, if they are whole and follow from the symbols."""
        if sizes := op_of(self.producer, ops.Sizes):
            return np.array(sizes.values, object).reshape(fixed_shape(self.shape))
        if self.data is not None and self.dtype in ("bool", *INTEGER_DTYPES):
            return self.data.astype("uint8" if self.dtype == "bool" else self.dtype).astype(object)
        return None

    @property
    def scalar(self) -> Any:
        """The number held by a one-element constant, otherwise None."""
        return self.data.item() if self.data is not None and self.size == 1 else None


@dataclass(eq=False)
class Node:
    """An operation applied to some values."""

    op: ops.Op
    inputs: list[Value]
    outputs: list[Value]
    sources: tuple[str, ...]  # names of the model's nodes that this one computes

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Those that have to be set before it runs."""
        shapes = [value.shape for value in self.inputs + self.outputs]
        return (symbols_in(shapes) | self.op.reads).difference(self.op.sets)


@dataclass
class Graph:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    nodes: list[Node]  # producers come first
    operators: dict[str, str]  # the type of each of the model's own nodes, by name
    frozen: dict[str, np.ndarray] = field(default_factory=dict)  # inputs that became constants
    quantization: dict[str, object] = field(default_factory=dict)  # as mod.json records it
    checks: list[Check] = field(default_factory=list)  # each is made once its symbols are set
    exports: frozenset[Symbol] = frozenset()  # of a body: the symbols that its node reads
    # The inputs that are blocks of state. An output of the same name is that block, once written.
    state: tuple[str, ...] = ()
    is_stepwise: bool = False  # it mostly runs for one token, in the time of reading its weights

    def family(self) -> list["Graph"]:
        """Itself, then the bodies of its branches and loops, at every depth."""
        ops_inside = (op for node in self.nodes if (op := op_of(node, ops.Nested)))
        return [self, *(g for op in ops_inside for body in op.bodies for g in body.graph.family())]

    def readers(self) -> dict[Value, list[Node | None]]:
        """Each use of each value. None stands for a model output, or for the use of a symbol."""
        readers: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
            for value in node.outputs if node.op.sets else ():
                readers[value].append(None)
        for value in self.outputs.values():
            readers[value].append(None)
        return readers

    def remove_dead_nodes(self) -> None:
        """A symbol that is checked stays, since other sizes may be equal only by way of it."""
        needed = set(self.outputs.values())
        setters = {symbol: node for node in self.nodes for symbol in node.op.sets}
        limits = {(symbol.size, symbol.limit) for symbol in setters}
        checked = symbols_in([c for c in self.checks if (c.left, c.right) not in limits])
        needed.update(setters[s].output for s in self.exports | checked if s in setters)
        self.sort()
        live = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                live.append(node)
                needed.update(node.inputs)
                if setters:
                    needed.update(setters[s].output for s in node.symbols if s in setters)
        self.nodes = live[::-1]
        unset = {symbol for symbol, node in setters.items() if needed.isdisjoint(node.outputs)}
        self.checks = [check for check in self.checks if unset.isdisjoint(symbols_in(check))]

    def sort(self) -> None:
        """Puts each node behind those that set its symbols, which a rewrite may have passed."""
        setters = {symbol: at for at, node in enumerate(self.nodes) for symbol in node.op.sets}
        if not setters:
            return
        places = {value: at for at, node in enumerate(self.nodes) for value in node.outputs}
        missing, followers = [], defaultdict(list)
        for at, node in enumerate(self.nodes):
            before = {places[value] for value in node.inputs if value in places}
            before.update(setters[symbol] for symbol in node.symbols if symbol in setters)
            missing.append(len(before))
            for each in before:
                followers[each].append(at)
        ready, order = [at for at, count in enumerate(missing) if not count], []
        while ready:
            order.append(heapq.heappop(ready))
            for at in followers[order[-1]]:
                missing[at] -= 1
                if not missing[at]:
                    heapq.heappush(ready, at)
        assert len(order) == len(self.nodes), "a size depends on itself"
        self.nodes = [self.nodes[at] for at in order]


def is_op(node: Node | None, kind: type[ops.Op] | UnionType) -> TypeGuard[Node]:
    """Whether there is a node and its operation is of this kind."""
    return node is not None and isinstance(node.op, kind)


def op_of(node: Node | None, kind: type[_Op]) -> _Op | None:
    """The node's operation, if there is a node and its operation is of this kind."""
    return node.op if node is not None and isinstance(node.op, kind) else None


def function_of(node: Node | None) -> str | None:
    """The name of the node's element-wise function, if it is an element-wise node."""
    return node.op.function if node is not None and isinstance(node.op, ops.Map) else None


def merge_sources(*groups: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
