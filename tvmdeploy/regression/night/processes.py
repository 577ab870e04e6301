"""Work done in processes of its own, so that a crash or a kill for memory ends nothing else."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from tvmdeploy.stopping import stopped_by

_POLL_S = 1.0
_CLEANUP_S = 10.0

Send = Callable[[object], None]


@dataclass(frozen=True)
class Task:
    """`work` runs in a forked process, and `receive`, in this one, gets whatever it sends.

    `crashed` is told how the process ended, unless `work` returned.
    """

    work: Callable[[Send], None]
    receive: Callable[[Any], None]
    crashed: Callable[[str], None]
    timeout_s: float = float("inf")


def run_queues(queues: Sequence[Sequence[Task]]) -> None:
    """The queues run at once, and the tasks of each in turn.

    This process starts no threads, since a fork would copy any locks that they held.
    """
    running: dict[_Child, Iterator[Task]] = {}

    def start_next(queue: Iterator[Task]) -> None:
        for task in queue:
            try:
                running[_Child(task)] = queue
                return
            except OSError as error:
                task.crashed(f"could not start: {error}")

    try:
        for queue in queues:
            start_next(iter(queue))
        while running:
            multiprocessing.connection.wait([child.messages for child in running], _POLL_S)
            for child in list(running):
                if child.advance():
                    start_next(running.pop(child))
    finally:
        for child in running:
            child.stop()


class _Child:
    def __init__(self, task: Task) -> None:
        self._task, self._deadline = task, time.monotonic() + task.timeout_s
        self.messages, sender = multiprocessing.Pipe(duplex=False)
        with sender:
            fork = multiprocessing.get_context("fork")
            self._process = fork.Process(target=_work, args=(task, sender))
            self._process.start()

    def advance(self) -> bool:
        """Deliver what was sent, and say whether the task is over."""
        is_over = not self._process.is_alive()
        while self.messages.poll():
            try:
                message = self.messages.recv()
            except (EOFError, OSError):
                is_over = True
                break
            self._task.receive(message)
        if is_over:
            self._process.join()
            self.messages.close()
            if code := self._process.exitcode:
                self._task.crashed(_ending(code))
        elif is_over := time.monotonic() > self._deadline:
            self.stop()
            self._task.crashed(f"was stopped after {self._task.timeout_s:g} s")
        return is_over

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.join(_CLEANUP_S)
        finally:
            self._process.kill()
            self._process.join()
            self.messages.close()


def _work(task: Task, sender: Connection) -> None:
    # Ctrl-C reaches the parent too, which then stops this process. Unwinding frees its device.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            sender.send(message)

    with stopped_by(signal.SIGTERM):
        task.work(send)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most likely for want of memory"
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
