"""`tvmdeploy.Session`."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.embedding.loaded import NativeSession
from tvmdeploy.embedding.opening import OpenOptions, load
from tvmdeploy.embedding.tensors import Tensor, TensorDescription
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import StrPath

Feeds = Mapping[str, ArrayLike]


class Session:
    """A package, loaded into this process. Threads may share it, and their runs take turns.

    A model file is compiled first, with `options` as for `tvmdeploy.compile`. Among them,
    `opencl_library` and `opencl_device` also apply to a package. `device` is `cpu` or `cl`; by
    default it is that of the first variant. `method` and `variant` choose by name, in place of the
    first method and its first variant that fits. `state` maps outputs to the inputs that take
    their values in the next run, starting from zeros. `verify_weights=False` skips the check of
    the weights' CRC-32, so that damaged ones run. `seed` is for the model's random operators, and
    `memory_limit` caps the bytes that tensors of open size take.
    """

    def __init__(
        self,
        package: StrPath,
        *,
        threads: int | None = None,
        device: str | None = None,
        method: str | None = None,
        variant: str | None = None,
        key_file: StrPath | None = None,
        state: Mapping[str, str] | None = None,
        verify_weights: bool = True,
        seed: int | None = None,
        memory_limit: int | None = None,
        **options: Any,
    ) -> None:
        state = _checked_state(state)
        opening = OpenOptions(
            threads, device, method, variant, key_file, verify_weights, memory_limit
        )
        seed = None if seed is None else _checked_seed(seed)
        self._adopt(load(package, opening, options), state)
        if seed is not None:
            self.seed(seed)

    def share(
        self,
        *,
        method: str | None = None,
        variant: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> "Session":
        """Another session on the same weights, code and threads, with tensors and state of its
        own. By default it runs the same method and variant. Close the two in any order."""
        state = _checked_state(state)
        session = Session.__new__(Session)
        session._adopt(self._loaded.share(method, variant), state)
        return session

    def _adopt(self, loaded: NativeSession, state: Mapping[str, str]) -> None:
        self._loaded = loaded
        self._inputs = {tensor.name: tensor for tensor in self._loaded.inputs}
        self._outputs = {tensor.name: tensor for tensor in self._loaded.outputs}
        try:
            for output, into in state.items():
                self._loaded.bind_state(
                    _named("output", output, self._outputs), _named("input", into, self._inputs)
                )
        except BaseException:
            self.close()
            raise
        self._required = self._inputs.keys() - state.values()

    @property
    def device(self) -> str:
        """`cpu` or `opencl`: the device of the variant that runs."""
        return self._loaded.device

    @property
    def methods(self) -> list[str]:
        """The package's entry points, the default one first."""
        return list(self._loaded.methods)

    @property
    def method(self) -> str:
        return self._loaded.method

    @property
    def variant(self) -> str:
        return self._loaded.variant

    def get_inputs(self) -> list[TensorDescription]:
        return [tensor.description() for tensor in self._loaded.inputs]

    def get_outputs(self) -> list[TensorDescription]:
        return [tensor.description() for tensor in self._loaded.outputs]

    @overload
    def run(self, output_names: Feeds, /) -> dict[str, np.ndarray]: ...

    @overload
    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[np.ndarray]: ...

    def run(self, output_names: Any = None, input_feed: Any = None) -> Any:
        """`run(feeds)` gives every output by name. `run(names, feeds)` gives a list, as ONNX
        Runtime does, where None stands for all names. The arrays are the caller's to keep."""
        if input_feed is None:
            return self._run(output_names, self._outputs)
        if output_names is None:
            return self._loaded.run(self._dense(input_feed), self._loaded.outputs)
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Iterable):
            raise UsageError("give the outputs' names first, in a list: run([name], feeds).")
        names = list(output_names) or list(self._outputs)
        wanted = {name: _named("output", name, self._outputs) for name in names}
        results = self._run(input_feed, wanted)
        return [results[name] for name in names]

    def _run(self, feeds: Feeds, wanted: dict[str, Tensor]) -> dict[str, np.ndarray]:
        results = self._loaded.run(self._dense(feeds), list(wanted.values()))
        return dict(zip(wanted, results, strict=True))

    def keep(self, feeds: Feeds) -> None:
        """Copy these inputs in now, so that later runs may leave them out. A run that feeds one
        of them all the same replaces the kept value."""
        self._loaded.set_inputs(self._arrays(feeds))
        self._required = self._required - feeds.keys()

    def seed(self, seed: int) -> None:
        """Restart the generator behind the model's random operators, which each run advances."""
        self._loaded.seed(_checked_seed(seed))

    def interrupt(self) -> None:
        """From another thread: end the run in progress, which raises `InterruptedRunError`."""
        self._loaded.interrupt()

    def _dense(self, feeds: Feeds) -> dict[int, np.ndarray]:
        arrays = self._arrays(feeds)
        if len(arrays) < len(self._inputs) and (missing := self._required.difference(feeds)):
            listed = "; ".join(str(self._inputs[name]) for name in sorted(missing))
            raise InputError(f"the feeds lack an input. Add {listed}.")
        return arrays

    def _arrays(self, feeds: Feeds) -> dict[int, np.ndarray]:
        if not isinstance(feeds, dict | Mapping):
            raise UsageError(
                f"the feeds have type {type(feeds).__name__}. Pass a dict of arrays by input name."
            )
        arrays = {}
        for name, value in feeds.items():
            tensor = _named("input", name, self._inputs)
            arrays[tensor.index] = tensor.dense(value)
        return arrays

    def reset_state(self) -> None:
        """Set every input of `state` to zeros, to start a new stream."""
        self._loaded.reset_state()

    def close(self) -> None:
        """Wait for a run in progress, then free all that no other session shares."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise UsageError("a session cannot be copied or pickled. Open another from the package.")


def _checked_state(state: Mapping[str, str] | None) -> Mapping[str, str]:
    if not isinstance(state, Mapping | None):
        raise UsageError('state is not a dict. Write it as {"output name": "input name"}.')
    return state or {}


def _checked_seed(seed: object) -> int:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**64):
        raise UsageError(f"the seed is {seed!r}. Give a whole number from 0 to 2**64 - 1.")
    return int(seed)


def _named(kind: str, name: str, tensors: dict[str, Tensor]) -> Tensor:
    try:
        return tensors[name]
    except (KeyError, TypeError):
        listed = "; ".join(map(str, tensors.values())) or "it has none"
        raise InputError(
            f"the model has no {kind} named {name!r}. Use its own {kind} names: {listed}."
        ) from None
