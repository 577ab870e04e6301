"""Arithmetic on open sizes gives what the same arithmetic gives on their values."""

import operator
import pickle
import random

import pytest

from tvmdeploy.sizes import (
    Check,
    OpenSizeError,
    Span,
    Symbol,
    at_most,
    ceil_div,
    evaluate,
    exact_quotient,
    fixed,
    lower,
    maximum,
    minimum,
    substitute,
    typical,
    upper,
)

N, M = Symbol("n", 1, typical=100).size, Symbol("m", 0, 40, typical=7).size
K = Symbol("k", 0, N).size


def _divide(a, b):
    return a // b if b != 0 else 0


def _formula(rng, depth):
    """A function of the symbols' values, or of the symbols."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice(["n", "m", "k", rng.randint(-5, 9)])
        return lambda values: values.get(leaf, leaf)
    left, right = _formula(rng, depth - 1), _formula(rng, depth - 1)
    if rng.random() < 0.3:
        number, function = rng.choice([-3, 2, 2, 3, 4, 8]), rng.choice([_divide, operator.mod])
        return lambda values: function(left(values), number)
    function = rng.choice([operator.add, operator.sub, operator.mul, _divide, maximum, minimum])
    return lambda values: function(left(values), right(values))


def test_random_formulas_keep_their_values_and_stay_within_their_bounds():
    rng = random.Random(0)
    for _ in range(600):
        formula = _formula(rng, 3)
        size = formula({"n": N, "m": M, "k": K})
        assert pickle.loads(pickle.dumps(size)) == size
        for _ in range(12):
            n = rng.choice([1, 2, rng.randint(1, 300)])
            values = {"n": n, "m": rng.randint(1, 40), "k": rng.randint(1, n)}
            assert lower(size) <= evaluate(size, values) <= upper(size), (size, values)
            assert evaluate(size, values) == formula(values), (size, values)


def test_equal_sizes_look_equal():
    assert (N + 2 - 3) // 2 + 1 == (N - 1) // 2 + 1 == ceil_div(N, 2)
    assert ceil_div(ceil_div(N, 2), 2) == ceil_div(N, 4)
    assert 2 * N * N + N - 1 == (N + 1) * (2 * N - 1)
    assert maximum(N - 5, 0) - maximum(5 - N, 0) == N - 5
    assert minimum(N, M) == minimum(M, N)
    assert (minimum(N, 1), minimum(M, 512), minimum(K, N), 6 * N % 3) == (1, M, K, 0)
    assert exact_quotient(6 * N * (M + 1), 2 * M + 2) == 3 * N
    assert exact_quotient(N * M + 1, N) is None


def test_bounds_follow_relations_between_sizes():
    assert (upper(minimum(N, 512)), upper(N % 8), lower(N * N - N)) == (512, 7, 0)
    assert at_most(2 * (N // 2), N)
    assert at_most(M * minimum(N, 9), M * N)
    assert not at_most(M, N)
    assert not at_most(N, M)


def test_a_bound_of_many_terms_is_found_without_trying_every_case():
    total = sum(ceil_div(maximum(N * M - edge, 0), 7) for edge in range(1, 40))
    assert (lower(total), upper(total)) == (0, float("inf"))


def test_a_check_is_decided_where_it_can_be():
    outcomes = [Check(*each, "").outcome for each in [(K, "<=", N), (M, "==", 41), (M, "==", N)]]
    assert outcomes == [True, False, None]


def test_open_sizes_are_never_taken_for_numbers():
    with pytest.raises(TypeError):
        _ = N < 5
    with pytest.raises(OpenSizeError, match=r"the depth has to be fixed, and is 2\*n \+ 1"):
        fixed(2 * N + 1, "the depth")
    assert typical(2 * N + M) == 207
    assert substitute(Span(M, N + 1), {"n": 4}) == Span(M, 5)
