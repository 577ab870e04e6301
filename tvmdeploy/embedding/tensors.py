"""A session's inputs and outputs, and the arrays that may be fed to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.embedding.c_api import AxisInfo, TensorInfo
from tvmdeploy.errors import InputError

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorDescription:
    """As ONNX Runtime's NodeArg. An open axis has its name in `shape`, or None without one."""

    name: str
    shape: list[int | str | None]
    type: str
    dtype: np.dtype


class Tensor:
    def __init__(self, index: int, info: TensorInfo, axes: Sequence[AxisInfo]) -> None:
        self.index = index
        self.name: str = info.name.decode()
        if info.dtype == b"bfloat16":
            import ml_dtypes  # noqa: F401 (teaches numpy the name)
        self.dtype = np.dtype(info.dtype.decode())
        self.shape = tuple(info.shape[axis] for axis in range(info.rank))
        self.size: int = info.size
        self.is_open = info.variable_axis >= 0
        self._axes = [a.min if a.min == a.max else _dimension(a.name.decode()) for a in axes]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype.name} {self._axes}"

    def description(self) -> TensorDescription:
        onnx_type = _ONNX_TYPES.get(self.dtype.name, self.dtype.name)
        return TensorDescription(self.name, list(self._axes), f"tensor({onnx_type})", self.dtype)

    def dense(self, value: Any) -> np.ndarray:
        """`value` as the library reads it. Only Python's own numbers and lists change type."""
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"input {self.name!r} is not an array ({error}). Pass {self}."
            ) from error
        if array.shape != self.shape and not self.is_open:  # the library checks an open one
            raise InputError(
                f"input {self.name!r} has shape {list(array.shape)}, and the package takes "
                f"{list(self.shape)}. Reshape it, or compile again with input_shapes."
            )
        if array.dtype != self.dtype and array.dtype.name != self.dtype.name:
            if hasattr(value, "dtype") or array.dtype.kind not in "biuf":
                raise InputError(
                    f"input {self.name!r} has dtype {array.dtype.name}, and the package takes "
                    f"{self.dtype.name}. Convert it with astype."
                )
            return self._converted(array)
        return np.asarray(array, self.dtype, order="C")

    def _converted(self, numbers: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            array = numbers.astype(self.dtype, order="C")
        if self.dtype.kind in "biu":
            fits = np.array_equal(array, numbers)
        else:
            fits = np.array_equal(np.isfinite(array), np.isfinite(numbers))
        if not fits:
            raise InputError(
                f"input {self.name!r} has values that {self.dtype.name} cannot hold. Pass {self}."
            )
        return array


def _dimension(name: str) -> str | None:
    """The compiler numbers the sizes that the data decide, as #1."""
    return name if name and not name.startswith("#") else None
