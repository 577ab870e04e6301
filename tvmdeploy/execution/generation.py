"""A package that generates, served by one `rtvm --generate` process. It deals only in token ids."""

import base64
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import DeviceError, InterruptedRunError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.decoding import (
    Decoding,
    checked_length,
    checked_samples,
    checked_tokens,
    generation_of,
    reusable_length,
)
from tvmdeploy.execution.deploy import Deployment, deploy
from tvmdeploy.execution.generation_report import GenerationReport, parse_generation_report
from tvmdeploy.execution.rtvm import ERRORS_BY_STATUS, DriverChoice, RunnerOptions
from tvmdeploy.execution.run import describe_device
from tvmdeploy.execution.serving import DeviceServer, HostServer, Message, Server
from tvmdeploy.options import DEFAULT_TIMEOUT_S
from tvmdeploy.package import Package
from tvmdeploy.package.generation import Generation

_CANCELLED_STATUS = 5

_T = TypeVar("_T")


class RunnerGenerator:
    """For one thread at a time, but for `cancel`. A refused request leaves it usable.

    `finish` says why the last generation ended, as one of `decoding.FINISHES`.
    """

    def __init__(self, server: Server, generation: Generation) -> None:
        self.generation, self.on = generation, server.name
        self.finish: str | None = None
        self._server = server
        self._tokens: list[int] = []
        self._unanswered: Message | None = None
        self._wants_cancel = False

    @property
    def tokens(self) -> list[int]:
        """The history: every token that was appended, or generated and handed out."""
        return list(self._tokens)

    def encode(self, source: ArrayLike) -> None:
        """Encode token ids or 16 kHz samples. The history becomes the package's start tokens."""
        if self.generation.source == "audio":
            samples = checked_samples(source)
            self._ask({"op": "encode", "samples": samples.size}, samples.tobytes())
        else:
            self._ask({"op": "encode", "tokens": checked_tokens(source, self.generation)})
        self._tokens = list(self.generation.start_tokens)

    def append(self, tokens: ArrayLike) -> None:
        if ids := checked_tokens(tokens, self.generation):
            self._ask({"op": "append", "tokens": ids})
            self._tokens += ids

    def set_history(self, tokens: ArrayLike) -> None:
        """Rewind to where the history differs from `tokens`, and append the rest of them."""
        ids = checked_tokens(tokens, self.generation)
        if (kept := reusable_length(self._tokens, ids)) < len(self._tokens):
            self.rewind(kept)
        self.append(ids[kept:])

    def score(self, tokens: ArrayLike) -> np.ndarray:
        """Append them one at a time, and give the natural logarithm of each one's probability."""
        ids = checked_tokens(tokens, self.generation)
        reply = self._ask({"op": "score", "tokens": ids})
        self._tokens += ids
        return self._read(reply, "log_probabilities", lambda values: np.array(values, np.float32))

    def generate(
        self, decoding: Decoding, allowed_tokens: Sequence[int] | None = None
    ) -> Iterator[int]:
        """Continue the history. A stop token is given too. The next request ends it."""
        self.finish = None
        request = {
            "op": "generate",
            **vars(decoding.sampling(self.generation.sampling)),
            "max_tokens": decoding.max_tokens,
            "seed": decoding.seed,
            "ignore_stop_tokens": bool(decoding.ignore_eos),
            "allowed_tokens": allowed_tokens,
        }
        self._begin(request)
        while (reply := self._server.receive(self._pass_on_cancel)).get("event") == "token":
            self._tokens.append(self._read(reply, "token", int))
            yield self._tokens[-1]
            if self._unanswered is not request:
                raise UsageError("another request has ended this generation. Start a new one.")
        self.finish = self._read(self._end(reply), "reason", str)

    def cancel(self) -> None:
        """From any thread or signal handler: end the request in progress, if there is one.

        `generate` ends as it does at a limit. The others raise InterruptedRunError.
        """
        self._wants_cancel = True

    def logits(self) -> np.ndarray:
        """Those of the next token."""
        reply = self._ask({"op": "logits"})
        return self._read(reply, "logits", lambda text: np.frombuffer(_decoded(text), "<f4"))

    def rewind(self, length: int) -> None:
        self._ask({"op": "rewind", "length": checked_length(length, self._tokens)})

    def reset(self) -> None:
        self._ask({"op": "reset"})

    def report(self, *, clear: bool = False) -> GenerationReport:
        """The totals since the start, or since the last report with `clear`."""
        reply = self._ask({"op": "report", "clear": clear})
        return self._read(reply, "report", parse_generation_report)

    def _ask(self, request: Message, payload: bytes = b"") -> Message:
        self._begin(request, payload)
        return self._end(self._server.receive(self._pass_on_cancel))

    def _begin(self, request: Message, payload: bytes = b"") -> None:
        if self._unanswered is not None:
            self._abandon()
        self._unanswered, self._wants_cancel = request, False
        self._server.send(request, payload)

    def _end(self, reply: Message) -> Message:
        self._unanswered = None
        del self._tokens[self._read(reply, "length", int) :]
        if reply.get("event") == "done":
            return reply
        status, message = self._read(reply, "status", int), self._read(reply, "message", str)
        kinds = ERRORS_BY_STATUS | {_CANCELLED_STATUS: InterruptedRunError}
        raise kinds.get(status, DeviceError)(f"on {self.on}: {message}")

    def _abandon(self) -> None:
        """End a generation that its caller left, and drop the tokens that nobody was given."""
        self._server.send({"op": "cancel"})
        while self._server.receive().get("event") == "token":
            pass
        self._unanswered = None
        self.rewind(len(self._tokens))

    def _pass_on_cancel(self) -> None:
        # Only the requesting thread writes, so a cancel never lands inside another request.
        if self._wants_cancel:
            self._wants_cancel = False
            self._server.send({"op": "cancel"})

    def _read(self, reply: Message, key: str, convert: Callable[[Any], _T]) -> _T:
        try:
            return convert(reply[key])
        except (LookupError, TypeError, ValueError) as error:
            raise self._server.unreadable(repr(error)) from error


def _decoded(text: str) -> bytearray:
    """Unlike bytes, this makes an array that its caller may write to."""
    return bytearray(base64.b64decode(text))


@contextlib.contextmanager
def open_generator(
    package: Package, access: DeviceAccess, options: RunnerOptions
) -> Iterator[RunnerGenerator]:
    """Hold the device for the block. `options.timeout_s` is the longest wait for one reply."""
    generation_of(package)
    with access.connect() as link:
        info = describe_device(link, options)
        # Cores that the device lacks are refused before the weights are sent.
        options.loading_flags(info, access.driver)
        with (
            deploy(link, info, package, access) as held,
            start_generator(held, package, options, access.driver) as generator,
        ):
            yield generator


@contextlib.contextmanager
def start_generator(
    deployment: Deployment,
    package: Package,
    options: RunnerOptions,
    driver: DriverChoice | None = None,
) -> Iterator[RunnerGenerator]:
    """On a device that is held already. Several may be open on it."""
    generation, runner = generation_of(package), deployment.runner
    flags = [
        f"--model={deployment.model}",
        f"--device={options.choose_plans(package.plans)[0]}",
        *options.loading_flags(runner.device, driver or DriverChoice()),
        *["--profile"] * options.profile,
    ]
    with DeviceServer(runner, flags, package.seal, options.timeout_s) as server:
        yield RunnerGenerator(server, generation)


@contextlib.contextmanager
def host_generator(
    package: Package, flags: Sequence[str] = (), timeout_s: float = DEFAULT_TIMEOUT_S
) -> Iterator[RunnerGenerator]:
    """On this machine, with rtvm's own `flags`. It takes no lock, which its caller may hold."""
    generation = generation_of(package)
    flags = [f"--model={package.path}", "--quiet", *flags]
    with HostServer(flags, package.seal, timeout_s) as server:
        yield RunnerGenerator(server, generation)
