"""Replaces `Quantize` and `Dequantize`, so that what lies between them stays in integers.

A dequantized value is kept as a formula (`Affine`) for as long as its readers allow. A product
reads the formula's bytes, and a `Quantize` turns the whole formula into a few instructions of an
epilogue. Any other reader gets the floats.
"""

from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.passes import integer_sums
from tvmdeploy.compiler.passes.affine import Affine, Term
from tvmdeploy.compiler.passes.integer_bytes import OwnBytes
from tvmdeploy.compiler.passes.integer_products import BYTE_DTYPES, integer_product, padded_with
from tvmdeploy.compiler.passes.integer_rounding import quantized, requantized
from tvmdeploy.compiler.passes.integer_tables import tabulate
from tvmdeploy.compiler.passes.rewrite.editor import adopt
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Node, Value, is_op, merge_sources
from tvmdeploy.graph.quantized import compacted
from tvmdeploy.sizes import is_open

_MAX_TERMS = 4

_Operand = tuple[Value, Value, Value | None]  # integers, their zero, and their scale


def use_integers(graph: Graph, byte_dtype: str, *, has_fma: bool = True) -> None:
    """`byte_dtype` is the 8-bit type that the machine's products take."""
    if any(
        isinstance(node.op, ops.Quantize | ops.Dequantize) or any(v.quantized for v in node.inputs)
        for node in graph.nodes
    ):
        tabulate(graph)
        rewriter = _Rewriter(byte_dtype, has_fma)
        for node in graph.nodes:
            rewriter.visit(node)
        graph.outputs = {
            name: rewriter.materialized(value) for name, value in graph.outputs.items()
        }
        adopt(graph, rewriter.graph)


def _is_max_pool(op: ops.Op) -> bool:
    return isinstance(op, ops.Pool) and op.function == "max"


class _Rewriter:
    def __init__(self, byte_dtype: str, has_fma: bool) -> None:
        self.graph = GraphBuilder()
        self._bytes, self._has_fma = OwnBytes(self.graph, byte_dtype), has_fma
        self._formulas: dict[Value, Affine] = {}
        self._replaced: dict[Value, Value] = {}
        self._operands: dict[Value, _Operand] = {}
        self._parts: dict[Value, tuple[list[Value], int]] = {}

    def visit(self, node: Node) -> None:
        self.graph.sources = node.sources
        result = self._rewritten(node)
        if isinstance(result, Affine):
            self._formulas[node.output] = replace(
                result, sources=merge_sources(result.sources, node.sources)
            )
        elif result is not None:
            self._replace(node.output, result)
        else:
            if isinstance(node.op, ops.Concat):
                self._parts[node.output] = node.inputs, node.op.axis
            node.inputs = [self.materialized(value) for value in node.inputs]
            self.graph.nodes.append(node)

    def _rewritten(self, node: Node) -> Affine | Value | None:
        """The node's result as a formula or as a new value, or None if the node stays."""
        match node.op:
            case ops.Quantize():
                return self._quantize(node)
            case ops.Table(entries=entries):
                table = np.frombuffer(entries, node.output.dtype)
                own = self._bytes.looked_up(self.materialized(node.inputs[0]), table)
                return self._bytes.as_declared(own, node.output)
            case ops.Dequantize():
                return self._dequantize(node)
            case ops.Product():
                return self._product(node)
            case ops.Map(function):
                return self._arithmetic(node, function)
            case ops.Reduce(function="sum" | "mean") | ops.Pool(function="sum"):
                return self._sum(node)
            case ops.Take(axes) if node.inputs[0].quantized:
                return self._look_up(node, axes)
            case ops.Pad() | ops.Respell() if node.inputs[0] in self._operands:
                self._move_operand(node)
        return self._move(node) or self._move_flipped(node)

    def _replace(self, old: Value, new: Value) -> None:
        self._replaced[old] = new
        new.name = new.name or old.name

    def materialized(self, value: Value) -> Value:
        """The value that replaces `value`. A pending formula is computed as floats now."""
        if value in self._replaced or value not in self._formulas:
            return self._replaced.get(value, value)
        formula, sources = self._formulas[value], self.graph.sources
        self.graph.sources = formula.sources
        result = formula.as_float(self.graph)
        self.graph.sources, result.name = sources, value.name
        # Each reader gets its own conversion of plain bytes, which then fuses with its loads.
        if formula.narrow_term is None:
            self._replaced[value] = result
        return result

    def _dequantize(self, node: Node) -> Affine | Value:
        values, zero, *scales = (self.materialized(value) for value in node.inputs)
        values, zero = self._bytes.of(values), self._bytes.of(zero)
        scale = scales[0] if scales else None
        if scale and all(v.data is not None and np.isfinite(v.data).all() for v in (zero, scale)):
            term = Term(values, np.asarray(zero.data, np.int64), np.asarray(scale.data, np.float64))
            return Affine((term,), ())
        self._operands[node.output] = values, zero, scale
        graph = self.graph
        wide = "float32" if values.dtype == "float32" else "int32"  # 8-bit floats come widened
        result = graph.apply("subtract", graph.cast(values, wide), graph.cast(zero, wide))
        return graph.apply("multiply", graph.cast(result, "float32"), scale) if scale else result

    def _quantize(self, node: Node) -> Value:
        zero, scale = map(self.materialized, node.inputs[1:])
        own = self._quantized(node.inputs[0], self._bytes.of(zero), scale)
        return self._bytes.as_declared(own, node.output)

    def _quantized(self, x: Value, zero: Value, scale: Value) -> Value:
        graph, formula = self.graph, self._formulas.get(x)
        is_uniform = zero.scalar is not None and (scale.scalar or 0) > 0
        if is_uniform and x in self._parts:
            parts, axis = self._parts[x]
            if all(part.data is None for part in parts):
                return graph.concat([self._quantized(part, zero, scale) for part in parts], axis)
        if not is_uniform or formula is None:
            return quantized(graph, self.materialized(x), scale, zero)
        graph.sources = merge_sources(formula.sources, graph.sources)
        if term := formula.narrow_term:
            grid = term.values.dtype, term.zero.item(), term.scale.item()
            if grid == (zero.dtype, zero.scalar, scale.scalar):
                return term.values
        return requantized(graph, formula, scale.scalar, zero, has_fma=self._has_fma)

    def _operand(self, value: Value) -> _Operand | None:
        formula = self._formulas.get(value)
        if formula is None or (term := formula.narrow_term) is None:
            return self._operands.get(value)
        zero = Value.constant(term.zero.item(), term.values.dtype)
        return term.values, zero, Value.constant(term.scale.item(), "float32")

    def _product(self, node: Node) -> Affine | Value | None:
        graph, operand = self.graph, self._operand(node.inputs[0])
        if operand is None or operand[0].dtype not in BYTE_DTYPES:
            return None
        x, zero, scale = operand
        if zero.size != 1 or (scale and scale.size != 1):
            return None
        product = integer_product(graph, node, x, graph.reshape(zero, ()))
        if product is None:
            return None
        if scale and scale.scalar is not None and np.isfinite(product.scale * scale.scalar).all():
            term = Term(product.sums, product.zero, product.scale * scale.scalar, product.reach)
            return Affine((term,), ())
        sums = product.sums
        if product.zero.any():
            sums = graph.apply("subtract", sums, Value.constant(product.zero.astype(np.int32)))
        if scale is None:
            return sums
        factor = graph.apply(
            "multiply", graph.reshape(scale, ()), Value.constant(product.scale, "float32")
        )
        return graph.apply("multiply", graph.cast(sums, "float32"), factor)

    def _arithmetic(self, node: Node, function: str) -> Affine | None:
        if function not in ("add", "subtract", "multiply", "divide", "max", "min"):
            return None
        first, second = sorted(node.inputs, key=lambda value: value not in self._formulas)
        formula, other = self._formulas.get(first), self._formulas.get(second)
        if formula is None or first in self._replaced:
            return None
        if function in ("subtract", "divide") and first is not node.inputs[0]:
            return None
        if formula.may_round or (other and other.may_round):
            return None
        if other is not None:
            return self._of_two(function, formula, other)
        number = second.data
        if number is None or first.shape != node.output.shape or not np.isfinite(number).all():
            return None
        if function in ("max", "min"):
            if number.size > 1:
                return None
            bound = max if function == "max" else min
            low, high = (bound(end, number.item()) for end in (formula.low, formula.high))
            return replace(formula, low=low, high=high)
        if formula.is_clamped:
            return None
        if function in ("add", "subtract"):
            shift = formula.shift + (number if function == "add" else -number)
            return replace(formula, shift=shift)
        if function == "multiply":
            return formula.times(number.astype(np.float64))
        # An average pool's counts. Other quotients may be meant to be exact.
        is_pool = is_op(first.producer, ops.Pool) and number.all()
        return formula.times(1 / number.astype(np.float64)) if is_pool else None

    def _of_two(self, function: str, first: Affine, second: Affine) -> Affine | None:
        sources = merge_sources(first.sources, second.sources)
        if function == "multiply" and first.byte_term and second.byte_term:
            term = integer_sums.multiplied(self.graph, first.byte_term, second.byte_term)
            return Affine((term,), sources)
        if function == "subtract" and not second.is_clamped:
            function, second = "add", second.times(np.array(-1.0))
        terms = first.terms + second.terms
        if function != "add" or first.is_clamped or second.is_clamped or len(terms) > _MAX_TERMS:
            return None
        return Affine(terms, sources, first.shift + second.shift)

    def _sum(self, node: Node) -> Affine | Value | None:
        formula = self._formulas.get(node.inputs[0])
        if not formula or not (term := formula.byte_term):
            return None
        self.graph.sources = merge_sources(formula.sources, node.sources)
        if isinstance(node.op, ops.Reduce):
            return integer_sums.reduced(self.graph, term, node.op, node.output.shape)
        assert isinstance(node.op, ops.Pool)
        sums = integer_sums.pooled(self.graph, term, node.op, node.output.shape)
        return Affine((sums,), formula.sources) if sums else None

    def _move(self, node: Node) -> Affine | Value | None:
        """Apply an operation that commutes with dequantizing to the integers instead."""
        formula = self._formulas.get(node.inputs[0]) if node.inputs else None
        term = formula and formula.narrow_term
        if not formula or not term:
            return None
        op = node.op
        keeps_maximum = _is_max_pool(op) and term.scale.item() > 0
        if isinstance(op, ops.Pad) and op.fill == 0:
            op = replace(op, fill=term.zero.item())
        elif not keeps_maximum and not isinstance(op, ops.View | ops.Take):
            return None
        inputs = [term.values, *map(self.materialized, node.inputs[1:])]
        moved = self.graph.add(op, inputs, node.output.shape)
        term = Term(moved, term.zero.reshape(()), term.scale.reshape(()))
        return Affine((term,), formula.sources)

    def _move_flipped(self, node: Node) -> Value | None:
        """Move the machine's own kind of bytes, where the model moves the other."""
        if not (isinstance(node.op, ops.View) or _is_max_pool(node.op)):
            return None
        x = self._replaced.get(node.inputs[0])
        if x is None or (own := self._bytes.known.get(x)) is None:
            return None
        return self._bytes.as_declared(
            self.graph.add(node.op, [own], node.output.shape), node.output
        )

    def _move_operand(self, node: Node) -> None:
        """Keep the bytes for a product whose input had to be fitted to open sizes."""
        (x, zero, scale), op = self._operands[node.inputs[0]], node.op
        if zero.size != 1 or (scale and scale.size != 1):
            return
        if not isinstance(op, ops.Pad):
            self._operands[node.output] = self.graph.add(op, [x], node.output.shape), zero, scale
        elif is_open(op) and op.fill == 0 and op.widths[:2] == ((0, 0), (0, 0)):
            self._operands[node.output] = padded_with(self.graph, x, op.widths, zero), zero, scale

    def _look_up(self, node: Node, axes: tuple[int, ...]) -> Affine | Value:
        """An embedding table stays quantized, and only the rows that are read become floats."""
        graph, table = self.graph, node.inputs[0].quantized
        assert table is not None
        indices = dict(zip(axes, map(self.materialized, node.inputs[1:]), strict=True))

        def picked(array: np.ndarray) -> Value:
            own = {axis: index for axis, index in indices.items() if array.shape[axis] > 1}
            return graph.take(Value.constant(array), own) if own else Value.constant(array)

        values = graph.take(Value.constant(table.values), indices)
        inputs = [values, picked(compacted(table.zero))]
        if node.output.dtype != "int32":
            inputs.append(picked(compacted(table.scale)))
        return self._dequantize(replace(node, inputs=inputs))
