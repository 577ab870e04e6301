"""A session of the C library: its tensors, and the calls on it."""

import ctypes
import logging
import os
from collections.abc import Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np

from tvmdeploy.embedding import c_api
from tvmdeploy.embedding.c_api import check
from tvmdeploy.embedding.handle import Handle
from tvmdeploy.embedding.native_generator import NativeGenerator
from tvmdeploy.embedding.tensors import Tensor
from tvmdeploy.files import StrPath

_log = logging.getLogger(__name__)


def open_session(path: StrPath, threads: int, options: c_api.SessionOptions) -> "NativeSession":
    api, environment, handle = c_api.library(), c_void_p(), c_void_p()
    check(api.tvmr_env_create(byref(c_api.EnvOptions(threads=threads)), byref(environment)))
    try:
        check(api.tvmr_session_open(environment, os.fsencode(path), byref(options), byref(handle)))
    finally:
        api.tvmr_env_release(environment)
    return NativeSession(handle)


class NativeSession(Handle):
    """Owns a `tvmr_session`."""

    def __init__(self, handle: c_void_p) -> None:
        super().__init__(handle, "session", "interrupt")
        info = c_api.SessionInfo()
        check(self._api.tvmr_session_get_info(self._handle, byref(info)))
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

    def generator(self) -> NativeGenerator:
        handle = c_void_p()
        with self._checked_lock():
            check(self._api.tvmr_generator_create(self._open_handle(), byref(handle)))
        return NativeGenerator(handle)

    def set_inputs(self, feeds: dict[int, np.ndarray]) -> None:
        """`feeds` has dense arrays by index. They are copied."""
        with self._checked_lock():
            for index, array in feeds.items():
                self._set_input(index, array)

    def run(self, feeds: dict[int, np.ndarray], wanted: Sequence[Tensor]) -> list[np.ndarray]:
        """`feeds` has dense arrays by index. `wanted` has no repeats. The results are new."""
        # A loop may never end.
        if self._has_loop:
            return self._heeding_ctrl_c(lambda: self._run(feeds, wanted))
        return self._run(feeds, wanted)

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

    def seed(self, seed: int) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_seed(self._open_handle(), seed))

    def bind_state(self, output: Tensor, into: Tensor) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_bind_state(self._open_handle(), output.index, into.index))

    def reset_state(self) -> None:
        with self._checked_lock():
            check(self._api.tvmr_session_reset_state(self._open_handle()))


def _sizes(tensors: Sequence[Tensor]) -> ctypes.Array[c_size_t]:
    return (c_size_t * len(tensors))(*(tensor.size for tensor in tensors))
