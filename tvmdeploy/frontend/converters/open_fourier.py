"""A DFT whose length is open, as a convolution with a chirp (Bluestein's algorithm).

The convolution is padded to a square number, so that each of its transforms is two products
with one small matrix, which is computed at run time.
"""

import math
from typing import NamedTuple

from tvmdeploy.frontend.converters.indexing import fitted
from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, minimum, typical, upper


class _Complex(NamedTuple):
    real: Term
    imag: Term

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, 0 - self.imag)

    def reshape(self, *shape: Size) -> "_Complex":
        return _Complex(*(part.reshape(*shape) for part in self))

    def fitted(self, length: Size) -> "_Complex":
        return _Complex(*(Term(p.graph, fitted(p.graph, p.value, length)) for p in self))

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def matmul(self, other: "_Complex") -> "_Complex":
        graph = self.real.graph
        ac, ad, bc, bd = (Term(graph, graph.matmul(x.value, y.value)) for x in self for y in other)
        return _Complex(ac - bd, ad + bc)


def _roots(powers: Term, length: Size, sign: int, dtype: str) -> _Complex:
    angles = powers.map("fmod", length).cast(dtype) / length * (sign * 2 * math.pi)
    return _Complex(angles.map("cos"), angles.map("sin"))


def _side(graph: GraphBuilder, area: Size) -> Size:
    """Of a square that is at least this large."""
    root = Term(graph, graph.sizes(area)).cast("float64").map("sqrt").map("ceil")
    limit = math.isqrt(int(upper(area))) + 1 if math.isfinite(upper(area)) else None
    return graph.read_size(root.value, 1, limit, math.isqrt(typical(area)) + 1)


def transform_of_open_length(
    graph: GraphBuilder, x: Value, length: Size, bins: Size, sign: int
) -> Value:
    """The first `bins` sums of [..., parts, samples], unscaled. Missing samples count as zeros."""
    (*batch, parts, samples), dtype = x.shape, x.dtype
    side = _side(graph, 2 * length - 1)
    area = side * side
    across = Term(graph, graph.positions(side))
    powers = across.reshape(side, 1) * across
    matrix, twiddles = _roots(powers, side, -1, dtype), _roots(powers, area, -1, dtype)

    def chirp(positions: Term) -> _Complex:
        return _roots(positions * positions, 2 * length, sign, dtype)

    def spectrum(signal: _Complex) -> _Complex:
        """With the bins transposed, which the way back undoes."""
        square = signal.fitted(area).reshape(*signal.real.value.shape[:-1], side, side)
        return matrix.matmul(square).times(twiddles).matmul(matrix)

    lags = Term(graph, graph.positions(area))
    kernel = spectrum(chirp(lags.map("min", area - lags)).conjugate())
    kernel = _Complex(*(part / area for part in kernel))
    used = minimum(samples, length)
    given, factors = Term(graph, fitted(graph, x, used)), chirp(Term(graph, graph.positions(used)))
    if parts == 2:
        signal = _Complex(*(given.part(x.rank - 2, at) for at in (0, 1))).times(factors)
    else:
        signal = _Complex(*(given * part for part in factors))
    back = matrix.conjugate()
    result = back.matmul(spectrum(signal).times(kernel).matmul(back).times(twiddles.conjugate()))
    result = result.reshape(*batch, 1, area).fitted(bins)
    result = result.times(chirp(Term(graph, graph.positions(bins))))
    return graph.concat([part.value for part in result], x.rank - 2)
