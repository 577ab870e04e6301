"""Moves channel shuffles into the weights of the convolutions on either side.

Each producer sorts its filters by the reader that they are for, and each reader takes its channels
in the order in which they come. What is left to copy are contiguous runs. A producer writes all
its channels beside those of its first reader, so in a ShuffleNet V2 unit only the older half of
the input is copied, and the channels that pass through stay where they are.
"""

import math
from dataclasses import dataclass

import numpy as np

from tvmdeploy.compiler.passes.rewrite import channels
from tvmdeploy.compiler.passes.rewrite.channels import Reordering
from tvmdeploy.compiler.passes.rewrite.editor import Editor
from tvmdeploy.compiler.passes.rewrite.shuffles import ShuffleRegion, Shuffles
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value
from tvmdeploy.sizes import at_most

# Copying one run costs as much as interleaving this many channels.
_CHANNELS_PER_RUN = 12
# The launches of an unfolded shuffle. On a GPU, a fold that needs more would be slower.
_LAUNCHES_PER_READER = 2


@dataclass(eq=False)
class _Source:
    value: Value
    reordering: Reordering
    channels: np.ndarray  # the channels' numbers, in the order in which they will be written
    holder: Value  # the value that now holds the channels, from `start` on
    start: int = 0


@dataclass
class _Run:
    source: _Source
    picks: range


@dataclass
class _Reader:
    """A value read outside its region, rebuilt as `part` of a concat of runs, or by a transpose."""

    value: Value
    reordering: Reordering
    order: np.ndarray
    runs: list[_Run]
    part: range
    blocks: tuple[int, int] | None = None

    @property
    def copied_runs(self) -> int:
        return sum(len(run.picks) < len(run.source.channels) for run in self.runs)


def _is_profitable(readers: list[_Reader], for_gpu: bool) -> bool:
    kernels = sum(1 if reader.blocks else reader.copied_runs for reader in readers)
    if for_gpu and kernels > _LAUNCHES_PER_READER * len(readers):
        return False
    runs = sum(reader.copied_runs for reader in readers)
    return runs * _CHANNELS_PER_RUN <= sum(len(reader.part) for reader in readers)


def fold_shuffles(graph: Graph, *, for_gpu: bool) -> None:
    if not any(isinstance(node.op, ops.Conv) for node in graph.nodes):
        return
    shuffles, editor = Shuffles(graph), Editor(graph)
    planned: dict[Value, _Reader] = {}
    for region in shuffles.regions:
        plan = _plan(editor, region, shuffles.channels)
        if plan is None or not _is_profitable(plan[1], for_gpu):
            continue
        for source in plan[0]:
            source.reordering.apply(editor, source.channels - source.channels.min())
        for reader in plan[1]:
            reader.reordering.apply(editor, reader.order)
            reader.value.name, planned[reader.value] = "", reader
    editor.walk(lambda _, node: _build(editor, planned.get(node.output)))


def _plan(
    editor: Editor, region: ShuffleRegion, held: dict[Value, np.ndarray]
) -> tuple[list[_Source], list[_Reader]] | None:
    inside: set[Node | None] = set(region.nodes)
    leaving: dict[Value, Reordering] = {}
    for node in sorted(dict.fromkeys(region.nodes), key=editor.position):
        if outside := [each for each in editor.readers(node.output) if each not in inside]:
            reordering = channels.of_readers(editor, node.output, outside)
            distinct = len(set(held.get(node.output, ())))
            if reordering is None or not at_most(node.output.shape[1], distinct):
                return None  # a reader in the middle of a shuffle, or of repeated channels
            leaving[node.output] = reordering
    # For each channel, the index of its first reader, and its group in that reader.
    needs: dict[int, tuple[int, int]] = {}
    for turn, (value, reordering) in enumerate(leaving.items()):
        for place, channel in enumerate(held[value].tolist()):
            needs.setdefault(channel, (turn, place * reordering.groups // len(held[value])))
    sources, never = [], (len(leaving), 0)
    fresh: dict[int, list[_Source]] = {}
    for value in region.sources:
        reordering = channels.of_producer(editor, value)
        if reordering is None or not inside.issuperset(editor.readers(value)):
            return None
        groups = np.split(held[value], reordering.groups)
        ordered = [c for own in groups for c in sorted(own, key=lambda c: needs.get(c, never))]
        sources.append(_Source(value, reordering, np.array(ordered), value))
        if reordering.groups == 1:
            fresh.setdefault(needs.get(ordered[0], never)[0], []).append(sources[-1])
    ends = {
        turn: fresh.get(turn, [])[:2] if reordering.groups == 1 else []
        for turn, reordering in enumerate(leaving.values())
    }
    for source in (pair[1] for pair in ends.values() if len(pair) == 2):
        source.channels = source.channels[::-1]
    places = {c: (s, at) for s in sources for at, c in enumerate(s.channels.tolist())}
    return sources, [
        _reader(value, reordering, [places[c] for c in held[value].tolist()], ends[turn])
        for turn, (value, reordering) in enumerate(leaving.items())
    ]


def _reader(
    value: Value, reordering: Reordering, places: list[tuple[_Source, int]], ends: list[_Source]
) -> _Reader:
    """`ends` are the sources first read here. They go whole at the concat's end and start."""
    count, groups = len(places), reordering.groups
    ranks = {source: rank for rank, source in enumerate(dict.fromkeys(s for s, _ in places))}
    ranks |= zip(ends, (len(ranks), -1), strict=False)
    order = sorted(
        range(count), key=lambda c: (c * groups // count, ranks[places[c][0]], places[c][1])
    )
    runs: list[_Run] = []
    for source, at in (places[channel] for channel in order):
        if runs and runs[-1].source is source and runs[-1].picks.stop == at:
            runs[-1].picks = range(runs[-1].picks.start, at + 1)
        else:
            runs.append(_Run(source, range(at, at + 1)))
    start = 0
    if ends:
        runs[-1].picks = range(len(ends[0].channels))
    if len(ends) == 2:
        start, runs[0].picks = runs[0].picks.start, range(len(ends[1].channels))
    reader = _Reader(value, reordering, np.array(order), runs, range(start, start + count))
    blocks = runs[0].source.reordering.groups, groups
    is_even = len(ranks) == 1 and len(runs[0].source.channels) == count
    if is_even and len(runs) > 1 and count % (blocks[0] * blocks[1]) == 0:
        transposed = np.arange(count).reshape(*blocks, -1).transpose(1, 0, 2).ravel()
        if transposed.tolist() == [at for run in runs for at in run.picks]:
            reader.blocks = blocks
    return reader


def _build(editor: Editor, reader: _Reader | None) -> Value | None:
    if reader is None:
        return None

    def read(source: _Source, picks: range) -> Value:
        shifted = range(source.start + picks.start, source.start + picks.stop)
        return editor.slice(source.holder, 1, shifted)

    (batch, _, *spatial), count = reader.value.shape, len(reader.part)
    if reader.blocks:
        split = (batch, *reader.blocks, count // math.prod(reader.blocks), *spatial)
        x = editor.reshape(read(reader.runs[0].source, range(count)), split)
        return editor.reshape(editor.transpose(x, (0, 2, 1, *range(3, x.rank))), reader.value.shape)
    parts = [read(run.source, run.picks) for run in reader.runs]
    concat, start = editor.concat(parts, 1) if len(parts) > 1 else parts[0], 0
    for run, part in zip(reader.runs, parts, strict=True):
        if part is run.source.value:  # with no other reader, its producer writes it in place
            run.source.holder, run.source.start = concat, start
        start += len(run.picks)
    return editor.slice(concat, 1, reader.part)
