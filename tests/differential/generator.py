"""Turns a seed into a graph."""

import numpy as np

from tests.differential import control_flow, operators, patterns, sizes
from tests.differential.builder import Builder, Unsuitable, require
from tests.differential.open_builder import OpenBuilder

MOTIFS = operators.MOTIFS + patterns.MOTIFS
# The fewest consecutive seeds that use every motif twice.
QUICK_SEEDS = range(2 * len(patterns.MOTIFS))
OPEN_MOTIFS = sizes.MOTIFS + control_flow.MOTIFS


def generate(seed, large=False):
    """The graph, the motifs in it, and those that were tried and did not apply."""
    b = Builder(seed, large)
    sides = [b.side() for _ in range(b.pick(1, 2, 2, 2, 2, 2 if large else 3))]
    sides = [min(side, 7) for side in sides] if len(sides) == 3 else sides
    b.shared.append(b.input(b.normal(b.pick(1, 1, 1, 2, 3), b.channels(), *sides)))

    # Consecutive seeds begin with different motifs, so that a few seeds cover them all.
    first = [patterns.MOTIFS[seed % len(patterns.MOTIFS)]]
    first += [operators.MOTIFS[(2 * seed + step) % len(operators.MOTIFS)] for step in (0, 1)]
    # Drawing the rest from a short menu makes motifs meet themselves and each other more often.
    menu = b.random.sample(MOTIFS, b.pick(3, 6, 20))
    return _grown(b, first, menu, range(16, 33))


def generate_open(seed):
    """The same, for a graph that knows its values at several sizes."""
    b = OpenBuilder(seed)
    batch, channels = b.pick(1, 1, 2, b.open_batch(), b.open_batch()), b.channels()
    sides = [b.open_side() if b.chance(0.8) else b.side() for _ in range(b.pick(1, 2, 2))]
    shape = [batch, *sides, channels] if b.chance(0.2) else [batch, channels, *sides]
    b.shared.append(b.input(b.normal(*shape)))
    first = [each[seed % len(each)] for each in (OPEN_MOTIFS, patterns.MOTIFS, operators.MOTIFS)]
    menu = b.random.sample(MOTIFS, b.pick(3, 6, 20)) + b.random.sample(OPEN_MOTIFS, 2)
    return _grown(b, first, menu, range(24, 48))


def _grown(b, first, menu, node_counts):
    queue = b.shuffled(first) + b.random.choices(menu, k=30)
    size, used, dropped = b.random.choice(node_counts), [], []
    for index, motif in enumerate(queue):
        if index >= len(first) and len(b.nodes) >= size:
            break
        (used if _grow(b, motif) else dropped).append(motif)
    return b.graph(), used, dropped


def _grow(b, motif):
    """Apply the motif to the newest tensor or an older one. Returns whether any suited it."""
    nodes, shared = len(b.nodes), len(b.shared)
    for x in (b.shared[-1] if b.chance(0.7) else b.pick(*b.shared), b.pick(*b.shared), b.shared[0]):
        try:
            y = motif(b, x)
            require(b.is_tame(y))
        except Unsuitable:
            del b.nodes[nodes:], b.shared[shared:]
        else:
            b.shared.append(y)
            if len(np.unique(b.values[y])) < 8:  # y would hide most errors in x
                b.observed.add(x)
            return True
    return False
