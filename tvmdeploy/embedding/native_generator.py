"""A generator of the C library, and the calls on it."""

import ctypes
from ctypes import POINTER, byref, c_float, c_int32, c_size_t, c_void_p

import numpy as np

from tvmdeploy.embedding import c_api
from tvmdeploy.embedding.c_api import check
from tvmdeploy.embedding.handle import Handle
from tvmdeploy.execution.decoding import FINISHES
from tvmdeploy.package.generation import Sampling


class NativeGenerator(Handle):
    """Owns a `tvmr_generator`. A function is named without `tvmr_generator_`."""

    def __init__(self, handle: c_void_p) -> None:
        super().__init__(handle, "generator", "cancel")

    def call(self, name: str, *arguments: object) -> None:
        with self._checked_lock():
            self._call(name, *arguments)

    def run(self, name: str, values: np.ndarray, *arguments: object) -> None:
        """For a function that runs the model on an array, which may take long."""
        self.withdraw_cancel()
        self._heeding_ctrl_c(lambda: self.call(name, values.ctypes.data, values.size, *arguments))

    def withdraw_cancel(self) -> None:
        with self._checked_lock():
            self._api.tvmr_generator_withdraw_cancel(self._open_handle())

    def step(self, sampling: Sampling, ignore_stop_tokens: bool) -> tuple[int | None, str]:
        """Generate one token, if there is room and no cancel. Says why the library stopped."""
        options = c_api.GenerateOptions(
            max_tokens=1,
            sampling=ctypes.pointer(c_api.Sampling(**vars(sampling))),
            ignore_stop_tokens=ignore_stop_tokens,
        )
        end = c_int32()
        with self._checked_lock():
            _, before = self._history()
            self._call("generate", byref(options), None, None, byref(end))
            tokens, count = self._history()
            return tokens[before] if count > before else None, FINISHES[end.value - 1]

    def history(self) -> list[int]:
        with self._checked_lock():
            tokens, count = self._history()
            return tokens[:count]

    def logits(self, vocabulary: int) -> np.ndarray:
        self.withdraw_cancel()
        logits = POINTER(c_float)()
        with self._checked_lock():
            self._call("logits", byref(logits))
            return np.ctypeslib.as_array(logits, (vocabulary,)).copy()

    def _history(self) -> tuple["ctypes._Pointer[c_int32]", int]:
        tokens, count = POINTER(c_int32)(), c_size_t()
        self._call("history", byref(tokens), byref(count))
        return tokens, count.value

    def _call(self, name: str, *arguments: object) -> None:
        check(getattr(self._api, f"tvmr_generator_{name}")(self._open_handle(), *arguments))
