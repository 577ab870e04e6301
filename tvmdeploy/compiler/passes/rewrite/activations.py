"""Recognises activations of the form x * gate(x), however an exporter has spelled them."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.polynomial import polynomial

from tvmdeploy.compiler.analysis.constants import MAX_PLAIN_SHIFT, may_round
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.matching import made_by, with_number
from tvmdeploy.graph.ir import Node, Value, function_of

_TANH_GELU = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])
# Each row (gate, offset, polynomial, function, multiple) states that
# x * (gate(polynomial(x)) + offset) = multiple * function(x).
_FORMS = (
    ("sigmoid", 0, (0, 1), "silu", 1),
    ("sigmoid", 0, (0, 1.702), "quick_gelu", 1),
    ("sigmoid", 0, 2 * _TANH_GELU, "tanh_gelu", 1),
    ("tanh", 1, _TANH_GELU, "tanh_gelu", 2),
    ("erf", 1, (0, math.sqrt(0.5)), "gelu", 2),
)
# Constants may have been rounded to float32 a few times, and no more.
_TOLERANCE = 5e-7
_MAX_DEPTH = 6


def _is_close(found: np.ndarray | float, wanted: object) -> bool:
    wanted = np.asarray(wanted)
    return np.shape(found) == wanted.shape and np.allclose(found, wanted, rtol=_TOLERANCE, atol=0)


def _scaling(node: Node | None) -> tuple[Value, float] | None:
    pair = with_number(node, "multiply", "divide")
    if not pair or not 1e-6 < abs(pair[1]) < 1e6:
        return None
    return pair if function_of(node) == "multiply" else (pair[0], 1 / pair[1])


@dataclass
class _Match:
    """Takes an expression apart, and lists the nodes that it has passed."""

    editor: Editor
    nodes: list[Node] = field(default_factory=list)

    def factors(self, node: Node, depth: int = 3) -> tuple[float, list[Value]]:
        """Split a product into one constant and its other factors."""
        self.nodes.append(node)
        pair = _scaling(node)
        number = pair[1] if pair else 1.0
        found: list[Value] = []
        for value in [pair[0]] if pair else node.inputs:
            inner = self.editor.sole_producer(value) if depth else None
            if inner and (_scaling(inner) or function_of(inner) == "multiply"):
                more, values = self.factors(inner, depth - 1)
                number, found = number * more, found + values
            else:
                found.append(value)
        return number, found

    def polynomial(self, value: Value, x: Value, depth: int = _MAX_DEPTH) -> np.ndarray | None:
        """The coefficients of `value` in `x`, lowest power first."""
        if value is x or value.scalar is not None:
            return np.array([0.0, 1.0] if value is x else [value.scalar])
        node = value.producer
        if node is None or not depth:
            return None
        if pair := _scaling(node):
            inner = self.polynomial(pair[0], x, depth - 1)
            self.nodes.append(node)
            return None if inner is None or abs(pair[1]) > MAX_PLAIN_SHIFT else inner * pair[1]
        if function_of(node) not in ("add", "multiply"):
            return None
        left = self.polynomial(node.inputs[0], x, depth - 1)
        right = None if left is None else self.polynomial(node.inputs[1], x, depth - 1)
        if left is None or right is None or not np.isfinite([*left, *right]).all():
            return None
        if may_round(left) or may_round(right):
            return None
        self.nodes.append(node)
        combine = polynomial.polyadd if function_of(node) == "add" else polynomial.polymul
        return np.asarray(combine(left, right))

    def peel(self, value: Value, kind: str) -> tuple[Value, float | None]:
        """(x, number) if `value` is the function `kind` of those two, else (value, None)."""
        pair = _scaling(value.producer) if kind == "multiply" else with_number(value.producer, kind)
        if not pair or not value.producer:
            return value, None
        self.nodes.append(value.producer)
        return pair

    def smooth(self, x: Value, gate: Value) -> tuple[str, float] | None:
        """(function, multiple), if x * gate equals a multiple of a known activation."""
        gate, shift = self.peel(gate, "add")
        gate, scale = self.peel(gate, "multiply")
        node, scale = gate.producer, scale or 1.0
        if node is None or function_of(node) not in ("sigmoid", "tanh", "erf"):
            return None
        self.nodes.append(node)
        if function_of(node) == "tanh" and not shift and self._is_softplus(node.inputs[0], x):
            return "mish", scale
        argument = self.polynomial(node.inputs[0], x)
        for kind, offset, coefficients, function, multiple in _FORMS:
            if (
                argument is not None
                and kind == function_of(node)
                and _is_close((shift or 0) / scale, offset)
                and _is_close(argument, coefficients)
            ):
                return function, multiple * scale
        return None

    def _is_softplus(self, value: Value, x: Value) -> bool:
        """max(x, 0) + log1p(exp(-|x|)), as the frontend writes it."""
        total = made_by(value, "add")
        if not total or self.peel(total.inputs[0], "max") != (x, 0):
            return False
        value = total.inputs[1]
        for kind in ("log1p", "exp"):
            if not (node := made_by(value, kind)):
                return False
            value = node.inputs[0]
        value, sign = self.peel(value, "multiply")
        size = made_by(value, "abs")
        return sign == -1 and size is not None and size.inputs[0] is x

    def ramp(self, x: Value, gate: Value) -> tuple[float, float, float] | None:
        """(slope, intercept, top), if the gate is slope * x + intercept, kept within [0, top]."""
        gate, top = self.peel(gate, "min")
        gate, bottom = self.peel(gate, "max")
        if top is None:
            gate, top = self.peel(gate, "min")
        line = self.polynomial(gate, x) if bottom == 0 and top and top > 0 else None
        if line is None or top is None or len(line) != 2:
            return None
        return line[1], line[0], top


def recognise_gelu(editor: Editor, node: Node) -> Value | None:
    """For quantized graphs. It is as accurate as the spelled-out form, and needs no division."""
    return recognise_activation(editor, node, only="gelu")


def recognise_activation(editor: Editor, node: Node, only: str | None = None) -> Value | None:
    result = node.output
    if result.dtype != "float32" or not (function_of(node) == "multiply" or _scaling(node)):
        return None
    if _scaling(editor.sole_reader(result)):  # match at the last factor of the product
        return None
    product = _Match(editor)
    number, factors = product.factors(node)
    if len(factors) != 2 or any(value.shape != result.shape for value in factors):
        return None
    for x, gate in (factors, factors[::-1]):
        if editor.reader_count(gate) > 1:
            continue
        match = _Match(editor)
        if (smooth := match.smooth(x, gate)) and only in (None, smooth[0]):
            editor.absorb(*match.nodes, *product.nodes)
            value, number = editor.apply(smooth[0], x), number * smooth[1]
            return value if _is_close(number, 1) else editor.apply("multiply", value, number)
        match = _Match(editor)
        if not only and number > 0 and (ramp := match.ramp(x, gate)):
            editor.absorb(*match.nodes, *product.nodes)
            slope, intercept, top = (number * each for each in ramp)
            line = editor.apply("multiply_add", x, slope, intercept)
            top = 1 if _is_close(top, 1) else top
            return editor.apply(
                "multiply", x, editor.apply("min", editor.apply("max", line, 0), top)
            )
    return None
