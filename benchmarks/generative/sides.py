"""The sides of a comparison: their processes, their turns and their packages."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import tvmdeploy
from benchmarks import models
from benchmarks.generative.preparation import Peers
from benchmarks.peers.worker import SideError, StoppedProcess
from tvmdeploy.errors import CheckError
from tvmdeploy.measure import interleave

Sample = TypeVar("Sample")


@dataclass(frozen=True, eq=False)
class Side:
    """A runtime with one choice of settings. Of the sides with one name, the fastest counts."""

    name: str
    runtime: type
    file: Path
    settings: Mapping[str, object] = field(default_factory=dict)
    python: Path | None = None  # the peers' interpreter

    @property
    def is_peer(self) -> bool:
        return self.python is not None


class Running:
    def __init__(self, side: Side, threads: int, process: StoppedProcess) -> None:
        self.side, self.threads, self._process = side, threads, process

    def do(self, action: str, **request: object) -> Any:
        """One of the actions of `serving`."""
        return self.ask(action=action, **request)["result"]

    def ask(self, **request: object) -> dict[str, Any]:
        try:
            return self._process.ask(**request)
        except SideError as error:
            raise CheckError(f"{self.side.name} fails on {self.side.file}: {error}") from error


@contextlib.contextmanager
def started(sides: Sequence[Side], threads: int) -> Iterator[list[Running]]:
    with contextlib.ExitStack() as stack:
        running = []
        for side in sides:
            process = StoppedProcess("benchmarks.generative.serving", side.python or sys.executable)
            stack.callback(process.close)
            running.append(Running(side, threads, process))
            running[-1].ask(
                module=side.runtime.__module__,
                runtime=side.runtime.__name__,
                file=str(side.file),
                threads=threads,
                **side.settings,
            )
        yield running


def take_turns(
    running: Sequence[Running], turn: Callable[[Running], Sample], rounds: int
) -> dict[Side, list[Sample]]:
    return interleave({each.side: functools.partial(turn, each) for each in running}, rounds)


def peers_of(options: argparse.Namespace) -> Peers:
    return Peers(options.peer_folder or models.default_folder() / "peers")


def package(options: argparse.Namespace, name: str, model: Path, **keywords: Any) -> Path:
    path = options.folder / f"{name}.tar"
    if not (options.reuse and path.exists()):
        print(f"Compiling {path}", file=sys.stderr)
        tvmdeploy.compile(model, path, verify=False, **keywords)
    return path
