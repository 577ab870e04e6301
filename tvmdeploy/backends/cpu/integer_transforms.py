"""Winograd's F(2, 3) and F(4, 3) along one axis, in whole numbers.

The points are 0, 1, -1, then 2 and -2, and infinity. The weights' transforms lack their usual
denominators, and those of the results make up for that, so that every result is 2 or 24 times too
large for each axis. Transformed bytes stay within 17,340, and weights within 6,272, so both are
int16. Products may wrap around in int32: only the results have to fit.
"""

from collections.abc import Sequence

from tvm import tirx

from tvmdeploy.backends.cpu.builder import CpuBuilder
from tvmdeploy.backends.tir.expressions import Expr, constant_like
from tvmdeploy.workloads.integer_winograd import SCALE_BITS

_INVERSE_OF_9 = pow(9, -1, 2**32)


def _times(value: Expr, factor: int) -> Expr:
    return value * constant_like(value, factor)


def _both_signs(code: CpuBuilder, first: Expr, second: Expr) -> list[Expr]:
    first, second = code.let(first), code.let(second)
    return [code.let(first + second), code.let(first - second)]


def transform_inputs(code: CpuBuilder, d: Sequence[Expr]) -> list[Expr]:
    if len(d) == 4:
        return [d[0] - d[2], *_both_signs(code, d[2], d[1]), d[1] - d[3]]
    even, odd = code.let(d[4] - d[2]), code.let(d[3] - d[1])
    return [
        _times(d[0] - d[2], 4) + even,
        *_both_signs(code, d[4] - _times(d[2], 4), d[3] - _times(d[1], 4)),
        *_both_signs(code, even, _times(odd, 2)),
        d[5] - d[3] - _times(odd, 4),
    ]


def transform_weights(code: CpuBuilder, g: Sequence[Expr], patch: int) -> list[Expr]:
    twos = _both_signs(code, g[0] + _times(g[2], 4), _times(g[1], 2)) if patch == 4 else []
    return [g[0], *_both_signs(code, g[0] + g[2], g[1]), *twos, g[2]]


def transform_products(code: CpuBuilder, m: Sequence[Expr]) -> list[Expr]:
    even, odd = _both_signs(code, m[1], m[2])
    if len(m) == 4:
        return [even + _times(m[0], 2), odd - _times(m[3], 2)]
    even, odd = code.let(_times(even, 4)), code.let(_times(odd, 4))
    far_even, far_odd = _both_signs(code, m[3], m[4])
    return [
        _times(m[0], 6) + far_even - even,
        _times(far_odd, 2) - odd,
        _times(far_even, 4) - even,
        _times(far_odd, 8) + _times(m[5], 24) - odd,
    ]


def descaled(code: CpuBuilder, result: Expr, patch: int) -> Expr:
    """The sum, after both axes. Of 24 * 24, the odd factor has an inverse modulo 2 ** 32."""
    if patch == 4:
        result = code.let(_times(code.let(result), _INVERSE_OF_9))
    return code.let(tirx.RShift(code.let(result), constant_like(result, SCALE_BITS[patch])))
