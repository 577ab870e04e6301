"""Writes a kernel's branches and loops, and cuts fixed and open counts into pieces."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from tvm import tirx

from tvmdeploy.backends.tir.expressions import (
    Expr,
    as_index,
    piece_size,
    quotient,
    remainder,
)
from tvmdeploy.sizes import OpenSize, Size, upper

Case = TypeVar("Case")


class LoopWriter(ABC):
    def __init__(self) -> None:
        # Inside `partial`: how many of each vector's lanes count.
        self.active: Expr = None
        self._statements: list[Any] = []

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    @abstractmethod
    def let(self, value: Expr) -> Expr:
        """Evaluate `value` here, once, however often the result is used."""

    def count(self, number: Size | Expr) -> Expr:
        """Known not to be negative, so that a division is a shift and a remainder has a bound."""
        return self.let(tirx.max(as_index(number), 0))

    @contextmanager
    def partial(self, count: Expr | None) -> Iterator[None]:
        """Inside, loads and stores touch only a vector's first `count` lanes: one or more, or all
        for None. The other lanes hold anything. Arrays of whole vectors are not affected."""
        outer, self.active = self.active, count
        try:
            yield
        finally:
            self.active = outer

    def lane(self, lane: int) -> Expr:
        """The lane itself if it is active, and otherwise one that is."""
        return lane if self.active is None or not lane else tirx.min(self.active - 1, lane)

    @contextmanager
    def _nested(self) -> Iterator[list[Any]]:
        outer, self._statements = self._statements, []
        try:
            yield self._statements
        finally:
            self._statements = outer

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition is True:
            self._statements += body
        else:
            self.emit(tirx.IfThenElse(condition, sequence(body), None))

    def either(self, condition: Expr) -> Iterator[bool]:
        """Branch on a condition, unless it is a plain bool, and yield each outcome."""
        if isinstance(condition, bool):
            yield condition
            return
        with self._nested() as then:
            yield True
        with self._nested() as otherwise:
            yield False
        self.emit(tirx.IfThenElse(condition, sequence(then), sequence(otherwise)))

    @contextmanager
    def loop(self, stop: Expr, start: Expr = 0) -> Iterator[Expr]:
        if all(isinstance(n, int | OpenSize) for n in (start, stop)) and stop == start + 1:
            yield start
            return
        counter = tirx.Var("i", "int32")
        start = self.let(start)
        start = as_index(start) if isinstance(start, OpenSize) else start
        with self._nested() as body:
            yield counter + start
        extent = as_index(stop - start)
        self.emit(tirx.For(counter, 0, extent, tirx.ForKind.SERIAL, sequence(body)))

    @abstractmethod
    def parallel(
        self, shape: Sequence[Size], cycles: float, work: Size | None = None
    ) -> AbstractContextManager[list[Expr]]:
        """Loop over `shape` in parallel. `cycles` is a rough estimate of the whole loop at the
        typical sizes. At others it is in proportion to `work`, or else to the number of units."""

    def unravel(self, index: Expr, shape: Sequence[Size]) -> list[Expr]:
        coordinates: list[Expr] = []
        for length in reversed(shape[1:]):
            coordinates.append(0 if length == 1 else self.let(remainder(index, length)))
            index = self.let(quotient(index, length))
        return [0 if shape[0] == 1 else index, *reversed(coordinates)]

    def cases(self, index: Expr, runs: Sequence[tuple[Size, Case]]) -> Iterator[Case]:
        """Branch on which of the (count, case) runs `index` falls in, and yield each case."""
        runs = [run for run in runs if run[0]]
        start: Size = 0
        for count, case in runs:
            if len(runs) == 1:
                yield case
            else:
                with self.when(tirx.all(as_index(index) >= start, as_index(index) < start + count)):
                    yield case
            start += count

    def piece_length(self, piece: Expr, count: Size, size: Size) -> Iterator[Any]:
        """Branch on whether the numbered piece of `count` is `size` long or the shorter rest.

        Where only a run knows, there is one case, whose length is an expression.
        """
        if isinstance(size, int) and isinstance(rest := count % size, int):
            return self.cases(piece, [(count // size, size), (min(rest, 1), rest)])
        return iter([self.let(piece_size(piece, count, size))])

    def pieces(self, count: Size | Expr, size: int) -> Iterator[tuple[Expr, Any]]:
        """Like `chunks`, but an open count gets one loop, in which the length is an expression."""
        if isinstance(count, int):
            yield from self.chunks(count, size)
        elif isinstance(count, OpenSize) and upper(count) <= size:
            yield 0, count
        else:
            count = self.count(count)
            with self.loop(quotient(count + (size - 1), size)) as piece:
                yield piece * size, self.let(piece_size(piece, count, size))

    def vectors(self, count: Size | Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
        """Like `chunks`, but the rest of an open count is one `partial` vector."""
        with self.partial(None):
            if isinstance(count, int):
                yield from self.chunks(count, lanes)
                return
            if isinstance(count, OpenSize) and isinstance(rest := count % lanes, int):
                with self.loop(count // lanes) as vector:
                    yield vector * lanes, lanes
                if rest:
                    yield count - rest, rest
                return
            is_short = isinstance(count, OpenSize) and upper(count) < lanes
            count = self.count(count)
            if not is_short:
                with self.loop(quotient(count, lanes)) as vector:
                    yield vector * lanes, lanes
            left = self.let(remainder(count, lanes))
            with self.when(left > 0), self.partial(left):
                yield self.let(count - left), lanes

    def vector_groups(
        self, count: int | Expr, lanes: int, together: int
    ) -> Iterator[list[tuple[Expr, int]]]:
        """The (start, lanes) of up to `together` vectors, all at once unless an open `count` turns
        out to be too short for that."""
        if isinstance(count, int):
            yield [(at, min(lanes, count - at)) for at in range(0, count, lanes)]
            return
        for is_whole in self.either(count >= together * lanes):
            if is_whole:
                yield [(at * lanes, lanes) for at in range(together)]
            else:
                yield from ([vector] for vector in self.vectors(count, lanes))

    def chunks(self, count: Size | Expr, size: int) -> Iterator[tuple[Expr, int]]:
        """Yield (start, length) inside a loop over the whole chunks, then for the shorter rest.

        Where only a run knows the count, the rest comes in powers of two, each behind a test.
        """
        if isinstance(count, int):
            whole, rest = divmod(count, size)
            if whole > 0:
                with self.loop(whole) as chunk:
                    yield chunk * size, size
            if rest:
                yield count - rest, rest
            return
        count = self.let(count)
        if not isinstance(count, OpenSize) or upper(count) >= size:
            with self.loop(quotient(as_index(count), size)) as chunk:
                yield chunk * size, size
        # Every possible rest is a multiple of this.
        unit = math.gcd(size, *count.terms.values()) if isinstance(count, OpenSize) else 1
        left = self.let(remainder(as_index(count), size))
        for bit in reversed(range((size // unit - 1).bit_length())):
            length = unit << bit
            own = self.let(remainder(left, 2 * length))
            with self.when(own >= length):
                yield self.let(as_index(count) - own), length


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(as_index(0))
