"""Places a graph on a grid, from top to bottom, in close to linear time.

The graph is cut into paths, and each path goes straight down a column. An edge that skips rows
runs down a free part of a column, or else in a lane between two columns. Edges move sideways only
between rows, so none passes under a box.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

BOX_WIDTH, BOX_HEIGHT = 236, 38
_ROW_GAP, _LARGEST_ROW_GAP = 20, 64
_COLUMN_GAP, _LANE_WIDTH = 20, 8
_LONGEST_STEP = 4  # rows that a path may skip

Point = tuple[int, int]
_Edge = tuple[int, int]


@dataclass
class Layout:
    width: int
    height: int
    boxes: list[Point]  # top left corners
    edges: list[list[Point]]  # from the bottom of one box to the top of another


class _Columns:
    """The rows that are taken in each column."""

    def __init__(self) -> None:
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._tried: dict[tuple[int, int], int] = {}

    def take(self, column: int, first: int, last: int) -> bool:
        spans = self._spans[column]
        at = bisect.bisect_left(spans, (last + 1,))
        if at and spans[at - 1][1] >= first:
            return False
        spans.insert(at, (first, last))
        return True

    def take_near(self, column: int, first: int, last: int) -> int:
        # Siblings go on from the last one's place, or a wide fan would take quadratic time.
        attempt = self._tried.get((column, first), 0)
        while True:
            found = column + ((attempt + 1) // 2 if attempt % 2 else -attempt // 2)
            if self.take(found, first, last):
                self._tried[column, first] = attempt
                return found
            attempt += 1


def lay_out(parents: Sequence[Sequence[int]]) -> Layout:
    """`parents` lists, for each node, the earlier nodes that it reads."""
    if not parents:
        return Layout(BOX_WIDTH, 0, [], [])
    children: list[list[int]] = [[] for _ in parents]
    edges = [(parent, node) for node, own in enumerate(parents) for parent in own]
    for parent, node in edges:
        children[parent].append(node)
    rows = _rows(parents, children)
    taken = _Columns()
    columns = _columns(parents, children, rows, taken)
    straight, lanes = _routes(edges, children, rows, columns, taken)

    lane_counts: dict[int, int] = defaultdict(int)
    for gutter, lane in lanes.values():
        lane_counts[gutter] = max(lane_counts[gutter], lane + 1)
    lefts, x = {}, 0
    for column in range(min(columns), max(columns) + 2):  # a gutter is left of its column
        margin = _COLUMN_GAP if column > min(columns) or lane_counts[column] else 0
        lefts[column] = x + margin + lane_counts[column] * _LANE_WIDTH
        x = lefts[column] + BOX_WIDTH
    middles = [lefts[column] + BOX_WIDTH // 2 for column in columns]

    def track(edge: _Edge) -> int:
        if edge[0] in lanes and edge not in straight and rows[edge[1]] > rows[edge[0]] + 1:
            gutter, lane = lanes[edge[0]]
            inward = lane if gutter <= columns[edge[0]] else lane_counts[gutter] - 1 - lane
            return lefts[gutter] - (_COLUMN_GAP + _LANE_WIDTH) // 2 - inward * _LANE_WIDTH
        return middles[straight.get(edge, edge[0])]

    tracks = list(map(track, edges))
    gaps = [_ROW_GAP] * (max(rows) + 1)  # below each row; wider where edges go far sideways
    for (parent, node), via in zip(edges, tracks, strict=True):
        for row, end in ((rows[parent], parent), (rows[node] - 1, node)):
            needed = min(_ROW_GAP + abs(via - middles[end]) // 16, _LARGEST_ROW_GAP)
            gaps[row] = max(gaps[row], needed)
    tops = [0]
    for gap in gaps:
        tops.append(tops[-1] + BOX_HEIGHT + gap)

    def port(node: int, toward: int) -> int:
        """Edges leave and enter a box on the side that they head for."""
        return middles[node] + max(
            -BOX_WIDTH // 3, min((toward - middles[node]) // 4, BOX_WIDTH // 3)
        )

    paths = []
    for (parent, node), via in zip(edges, tracks, strict=True):
        between = []
        if rows[node] > rows[parent] + 1:
            between = [(via, tops[rows[parent] + 1]), (via, tops[rows[node] - 1] + BOX_HEIGHT)]
        start = port(parent, via if between else middles[node]), tops[rows[parent]] + BOX_HEIGHT
        paths.append([start, *between, (port(node, via), tops[rows[node]])])
    boxes = [(lefts[column], tops[row]) for column, row in zip(columns, rows, strict=True)]
    return Layout(lefts[max(columns) + 1], tops[-1] - gaps[-1], boxes, paths)


def _rows(parents: Sequence[Sequence[int]], children: list[list[int]]) -> list[int]:
    rows: list[int] = []
    for own in parents:
        rows.append(max((rows[parent] + 1 for parent in own), default=0))
    # Each node then sinks to just above its first reader.
    for node in reversed(range(len(rows))):
        rows[node] = min((rows[child] - 1 for child in children[node]), default=rows[node])
    return rows


def _columns(
    parents: Sequence[Sequence[int]], children: list[list[int]], rows: list[int], taken: _Columns
) -> list[int]:
    heights = [0] * len(rows)
    for node in reversed(range(len(rows))):
        heights[node] = max((heights[child] + 1 for child in children[node]), default=0)
    columns: dict[int, int] = {}
    for start in sorted(range(len(rows)), key=lambda node: -heights[node]):
        if start in columns:
            continue
        path = [start]
        while free := [
            child
            for child in children[path[-1]]
            if child not in columns and rows[child] - rows[path[-1]] <= _LONGEST_STEP
        ]:
            path.append(max(free, key=heights.__getitem__))
        placed = (columns[n] for n in (*parents[start], *children[path[-1]]) if n in columns)
        column = taken.take_near(next(placed, 0), rows[start], rows[path[-1]])
        columns.update(dict.fromkeys(path, column))
    return [columns[node] for node in range(len(rows))]


def _routes(
    edges: list[_Edge],
    children: list[list[int]],
    rows: list[int],
    columns: list[int],
    taken: _Columns,
) -> tuple[dict[_Edge, int], dict[int, tuple[int, int]]]:
    """For long edges: the end whose column each follows, or else its parent's gutter and lane."""
    boxes = set(zip(columns, rows, strict=True))
    straight: dict[_Edge, int] = {}
    farthest: dict[int, int] = {}
    for parent, node in edges:
        first, last = rows[parent] + 1, rows[node] - 1
        if first > last:
            continue
        column, has_one_child = columns[parent], len(children[parent]) == 1
        is_step = column == columns[node] and last - first < _LONGEST_STEP
        is_clear = is_step and all((column, row) not in boxes for row in range(first, last + 1))
        if is_clear or (has_one_child and taken.take(column, first, last)):
            straight[parent, node] = parent
        elif taken.take(columns[node], first, last):
            straight[parent, node] = node
        elif rows[node] >= rows[farthest.get(parent, node)]:
            farthest[parent] = node

    lanes = {}
    busy: dict[int, list[tuple[int, int]]] = defaultdict(list)
    idle: dict[int, list[int]] = defaultdict(list)
    for parent in sorted(farthest, key=rows.__getitem__):
        node = farthest[parent]
        gutter = columns[parent] + (columns[node] > columns[parent])
        while busy[gutter] and busy[gutter][0][0] <= rows[parent]:
            heapq.heappush(idle[gutter], heapq.heappop(busy[gutter])[1])
        lane = heapq.heappop(idle[gutter]) if idle[gutter] else len(busy[gutter])
        heapq.heappush(busy[gutter], (rows[node], lane))
        lanes[parent] = gutter, lane
    return straight, lanes
