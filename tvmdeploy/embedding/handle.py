"""An object of the C library: its lifetime, and its use by one thread at a time."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import c_void_p
from typing import TypeVar

from tvmdeploy.embedding import c_api
from tvmdeploy.errors import UsageError

_POLL_S = 0.05

_T = TypeVar("_T")


class Handle:
    """Owns a `tvmr_KIND`. The function `tvmr_KIND_STOP` ends the call in progress on it."""

    def __init__(self, handle: c_void_p, kind: str, stop: str) -> None:
        self._api = api = c_api.library()
        self._handle, self._kind, self._stop = handle, kind, getattr(api, f"tvmr_{kind}_{stop}")
        self._lock, self._process = threading.Lock(), os.getpid()
        # An interrupt cannot wait for its turn, and must only not meet the release. It may come
        # from a signal handler, on a thread that holds this already.
        self._releasing = threading.RLock()
        release = getattr(api, f"tvmr_{kind}_release")
        self._release = weakref.finalize(self, _release, release, handle, self._process)
        # At exit, a daemon thread may still be inside a run.
        self._release.atexit = False

    def interrupt(self) -> None:
        if os.getpid() == self._process:
            with self._releasing:
                self._stop(self._handle)

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock, self._releasing:
                self._release()

    def _heeding_ctrl_c(self, work: Callable[[], _T]) -> _T:
        """Python handles Ctrl-C only on its main thread, and only outside of C."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        future: Future[_T] = Future()

        def settle() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        with ThreadPoolExecutor(1) as worker:
            try:
                worker.submit(settle)  # Its own future is lost if Ctrl-C comes before it returns.
                wait([future])
            finally:
                future.cancel()
                while not future.done():
                    self.interrupt()
                    wait([future], _POLL_S)
        return future.result()

    def _checked_lock(self) -> threading.Lock:
        # After a fork the pool's threads are gone, and the lock's holder may be too.
        if os.getpid() != self._process:
            raise UsageError(
                f"this {self._kind} was opened before a fork. Open one in each process."
            )
        return self._lock

    def _open_handle(self) -> c_void_p:
        if not self._handle:
            raise UsageError(f"this {self._kind} is closed. Open a new one.")
        return self._handle


def _release(release: Callable[[int | None], None], handle: c_void_p, process: int) -> None:
    address, handle.value = handle.value, None
    # A forked child would wait for threads that it does not have.
    if os.getpid() == process:
        release(address)
