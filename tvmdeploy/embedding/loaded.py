"""A session of the C library: its lifetime, and the calls on it, one thread at a time."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np

from tvmdeploy.embedding import c_api
from tvmdeploy.embedding.c_api import check
from tvmdeploy.embedding.tensors import Tensor
from tvmdeploy.errors import UsageError
from tvmdeploy.files import StrPath

_POLL_S = 0.05

_log = logging.getLogger(__name__)


def open_session(path: StrPath, threads: int, options: c_api.SessionOptions) -> "NativeSession":
    api, environment, handle = c_api.library(), c_void_p(), c_void_p()
    check(api.tvmr_env_create(byref(c_api.EnvOptions(threads=threads)), byref(environment)))
    try:
        check(api.tvmr_session_open(environment, os.fsencode(path), byref(options), byref(handle)))
    finally:
        api.tvmr_env_release(environment)
    return NativeSession(handle)


class NativeSession:
    """Owns a `tvmr_session`."""

    def __init__(self, handle: c_void_p) -> None:
        self._api = api = c_api.library()
        self._handle = handle
        self._lock, self._process = threading.Lock(), os.getpid()
        # An interrupt cannot wait for its turn, and must only not meet the release. It may come
        # from a signal handler, on a thread that holds this already.
        self._releasing = threading.RLock()
        self._release = weakref.finalize(self, _release, api, self._handle, self._process)
        # At exit, a daemon thread may still be inside a run.
        self._release.atexit = False

        info = c_api.SessionInfo()
        check(api.tvmr_session_get_info(self._handle, byref(info)))
        self.device: str = c_api.DEVICES[info.device]
        self.method: str = info.method.decode()
        self.variant: str = info.variant.decode()
        self.methods: list[str] = [name.decode() for name in info.methods[: info.method_count]]
        if info.fallback_reason:
            _log.warning("running on the CPU: %s", info.fallback_reason.decode(errors="replace"))
        self.inputs = self._tensors("input", info.input_count)
        self.outputs = self._tensors("output", info.output_count)
        self._has_loop = b'"__loop"' in ctypes.string_at(info.manifest, info.manifest_size)
        self._input_list = c_void_p * len(self.inputs)
        self._output_list = c_void_p * len(self.outputs)
        self._input_sizes, self._output_sizes = _sizes(self.inputs), _sizes(self.outputs)

    def _tensors(self, kind: str, count: int) -> list[Tensor]:
        describe, describe_axis = (
            getattr(self._api, f"tvmr_session_{kind}_{part}") for part in ("info", "axis")
        )
        tensors = []
        for index in range(count):
            info = c_api.TensorInfo()
            check(describe(self._handle, index, byref(info)))
            axes = [c_api.AxisInfo() for _ in range(info.rank)]
            for axis, each in enumerate(axes):
                check(describe_axis(self._handle, index, axis, byref(each)))
            tensors.append(Tensor(index, info, axes))
        return tensors

    def share(self, method: str | None, variant: str | None) -> "NativeSession":
        names = c_api.encode_name("method", method), c_api.encode_name("variant", variant)
        handle = c_void_p()
        with self._checked_lock():
            check(self._api.tvmr_session_share(self._open_handle(), *names, byref(handle)))
        return NativeSession(handle)

    def set_inputs(self, feeds: dict[int, np.ndarray]) -> None:
        """`feeds` has dense arrays by index. They are copied."""
        with self._checked_lock():
            for index, array in feeds.items():
                self._set_input(index, array)

    def run(self, feeds: dict[int, np.ndarray], wanted: Sequence[Tensor]) -> list[np.ndarray]:
        """`feeds` has dense arrays by index. `wanted` has no repeats. The results are new."""
        if not self._has_loop or threading.current_thread() is not threading.main_thread():
            return self._run(feeds, wanted)
        # Python handles Ctrl-C only on its main thread and outside of C, and a loop may never end.
        future: Future[list[np.ndarray]] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._run(feeds, wanted))
                except BaseException as error:
                    future.set_exception(error)

        with ThreadPoolExecutor(1) as worker:
            try:
                worker.submit(work)  # Its own future is lost if Ctrl-C comes before it returns.
                wait([future])
            finally:
                future.cancel()
                while not future.done():
                    self.interrupt()
                    wait([future], _POLL_S)
        return future.result()

    def _run(self, feeds: dict[int, np.ndarray], wanted: Sequence[Tensor]) -> list[np.ndarray]:
        sources, destinations = self._input_list(), self._output_list()
        filled = {}
        for tensor in wanted:
            if not tensor.is_open:
                filled[tensor] = array = np.empty(tensor.shape, tensor.dtype)
                destinations[tensor.index] = array.ctypes.data
        with self._checked_lock():
            for index, array in feeds.items():
                if self.inputs[index].is_open:
                    self._set_input(index, array)
                else:
                    sources[index] = array.ctypes.data
            check(
                self._api.tvmr_session_run_with(
                    self._open_handle(),
                    sources,
                    self._input_sizes,
                    len(sources),
                    destinations,
                    self._output_sizes,
                    len(destinations),
                )
            )
            return [self._output(each) if each.is_open else filled[each] for each in wanted]

    def _set_input(self, index: int, array: np.ndarray) -> None:
        given = (array.ctypes.data, array.nbytes, (c_int64 * array.ndim)(*array.shape), array.ndim)
        check(self._api.tvmr_session_set_input_shaped(self._open_handle(), index, *given))

    def _output(self, tensor: Tensor) -> np.ndarray:
        api, handle, shape = self._api, self._handle, (c_int64 * len(tensor.shape))()
        check(api.tvmr_session_output_shape(handle, tensor.index, shape, len(shape)))
        array = np.empty(tuple(shape), tensor.dtype)
        check(
            api.tvmr_session_get_output(handle, tensor.index, array.ctypes.data, array.nbytes, None)
        )
        return array

    def interrupt(self) -> None:
        if os.getpid() == self._process:
            with self._releasing:
                self._api.tvmr_session_interrupt(self._handle)

    def seed(self, seed: int) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_seed(self._open_handle(), seed))

    def bind_state(self, output: Tensor, into: Tensor) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_bind_state(self._open_handle(), output.index, into.index))

    def reset_state(self) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_reset_state(self._open_handle()))

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock, self._releasing:
                self._release()

    def _checked_lock(self) -> threading.Lock:
        # After a fork the pool's threads are gone, and the lock's holder may be too.
        if os.getpid() != self._process:
            raise UsageError("this session was opened before a fork. Open one in each process.")
        return self._lock

    def _open_handle(self) -> c_void_p:
        if not self._handle:
            raise UsageError("this session is closed. Open a new one.")
        return self._handle


def _sizes(tensors: Sequence[Tensor]) -> ctypes.Array[c_size_t]:
    return (c_size_t * len(tensors))(*(tensor.size for tensor in tensors))


def _release(api: ctypes.CDLL, handle: c_void_p, process: int) -> None:
    address, handle.value = handle.value, None
    # A forked child would wait for threads that it does not have.
    if os.getpid() == process:
        api.tvmr_session_release(address)
