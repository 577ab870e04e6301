"""The part of runner_cpp/include/tvm_runner.h that Python uses, for ctypes."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from tvmdeploy.errors import (
    DeviceError,
    Error,
    InputError,
    InterruptedRunError,
    MissingDependencyError,
    UsageError,
)
from tvmdeploy.toolchain.library import host_library

DEVICES = ("cpu", "opencl")  # by TVMR_DEVICE
MOST_THREADS = 64

_INTERRUPTED = 5
_ERRORS: dict[int, type[Error]] = {
    kind.exit_code: kind for kind in (UsageError, DeviceError, InputError)
}
_ERRORS[_INTERRUPTED] = InterruptedRunError


class _Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class EnvOptions(_Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("threads", c_int32),
        *((name, c_void_p) for name in ("user_data", "allocate", "deallocate", "log")),
    )


class SessionOptions(_Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", c_int32),
        ("verify_weights", c_int32),
        *((name, c_char_p) for name in ("opencl_library", "opencl_device", "program_cache", "key")),
        ("key_size", c_size_t),
        ("skip_weight_check", c_int32),
        ("reserved", c_int32),
        ("method", c_char_p),
        ("variant", c_char_p),
        ("memory_limit", c_uint64),
    )


class SessionInfo(_Sized):
    _fields_ = (
        *((name, c_size_t) for name in ("struct_size", "input_count", "output_count")),
        ("device", c_int32),
        ("threads", c_int32),
        ("opencl_device", c_char_p),
        ("fallback_reason", c_char_p),
        ("manifest", c_void_p),
        ("manifest_size", c_size_t),
        ("stages_ms", c_double * 5),
        ("method", c_char_p),
        ("variant", c_char_p),
        ("methods", POINTER(c_char_p)),
        ("method_count", c_size_t),
    )


class TensorInfo(_Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("size", c_size_t),
        ("variable_axis", c_int32),
        ("reserved", c_int32),
    )


class AxisInfo(_Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        *((name, c_int64) for name in ("min", "max", "typical")),
    )


class Sampling(ctypes.Structure):
    _fields_ = (("temperature", c_double), ("top_k", c_int64), ("top_p", c_double))


class GenerateOptions(_Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("max_tokens", c_size_t),
        ("sampling", POINTER(Sampling)),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        ("allowed_tokens", POINTER(c_int32)),
        ("allowed_token_count", c_size_t),
        ("ignore_stop_tokens", c_int32),
        ("reserved", c_int32),
    )


_POINTER = c_void_p
_ARGUMENTS: dict[str, list[Any]] = {
    "env_create": [_POINTER] * 2,
    "env_release": [_POINTER],
    "session_open": [_POINTER, c_char_p, _POINTER, _POINTER],
    "session_share": [_POINTER, c_char_p, c_char_p, _POINTER],
    "session_release": [_POINTER],
    "session_get_info": [_POINTER] * 2,
    "session_input_info": [_POINTER, c_size_t, _POINTER],
    "session_output_info": [_POINTER, c_size_t, _POINTER],
    "session_input_axis": [_POINTER, c_size_t, c_size_t, _POINTER],
    "session_output_axis": [_POINTER, c_size_t, c_size_t, _POINTER],
    "session_set_input_shaped": [_POINTER, c_size_t, *[_POINTER, c_size_t] * 2],
    "session_get_output": [_POINTER, c_size_t, _POINTER, c_size_t, _POINTER],
    "session_interrupt": [_POINTER],
    "session_seed": [_POINTER, c_uint64],
    "session_output_shape": [_POINTER, c_size_t, _POINTER, c_size_t],
    "session_run_with": [_POINTER, *[_POINTER, _POINTER, c_size_t] * 2],
    "session_bind_state": [_POINTER, c_size_t, c_size_t],
    "session_reset_state": [_POINTER],
    "generator_create": [_POINTER] * 2,
    "generator_release": [_POINTER],
    "generator_encode_tokens": [_POINTER, _POINTER, c_size_t],
    "generator_encode_audio": [_POINTER, _POINTER, c_size_t],
    "generator_append": [_POINTER, _POINTER, c_size_t],
    "generator_score": [_POINTER, _POINTER, c_size_t, _POINTER],
    "generator_generate": [_POINTER] * 5,
    "generator_logits": [_POINTER] * 2,
    "generator_history": [_POINTER] * 3,
    "generator_rewind": [_POINTER, c_size_t],
    "generator_reset": [_POINTER],
    "generator_seed": [_POINTER, c_uint64],
    "generator_cancel": [_POINTER],
    "generator_withdraw_cancel": [_POINTER],
}
_WITHOUT_STATUS = ("_release", "_interrupt", "_cancel")


@functools.cache
def library() -> ctypes.CDLL:
    """Its calls release the GIL. It is local, because TVM has functions of the same names."""
    path = host_library()
    try:
        loaded = ctypes.CDLL(str(path), os.RTLD_LOCAL)
        for name, arguments in _ARGUMENTS.items():
            function = getattr(loaded, f"tvmr_{name}")
            function.argtypes = arguments
            function.restype = None if name.endswith(_WITHOUT_STATUS) else ctypes.c_int
        loaded.tvmr_last_error.restype = c_char_p
    except (OSError, AttributeError) as error:
        raise MissingDependencyError(
            f"cannot load {path}: {error}. Reinstall tvmdeploy with pip, which builds it."
        ) from error
    return loaded


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, Error)(library().tvmr_last_error().decode(errors="replace"))


def encode_name(what: str, name: object) -> bytes | None:
    """A method's or a variant's name, for C. None stays None."""
    if name is None:
        return None
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f"{what} is {name!r}. Give a name from the package, or leave it out.")
    return name.encode(errors="backslashreplace")
