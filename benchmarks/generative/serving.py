"""A side's process: loads one model into one runtime, then does what each request asks.

It runs in the peers' environment too, which has no tvmdeploy.
"""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.generative import transcribers, writers
from benchmarks.generative.ours import Runner
from benchmarks.peers.serving import serve, status_bytes


def _generate(writer: writers.Writer, kept: int, prompt: list[int], count: int) -> list[float]:
    """The seconds of the prefill and of the decoding, after the first `kept` tokens."""
    writer.rewind(kept)
    start = time.perf_counter()
    writer.prefill(prompt)
    middle = time.perf_counter()
    writer.decode(count)
    return [middle - start, time.perf_counter() - middle]


def _score(writer: writers.Writer, prompt: list[int], tokens: list[int]) -> list[float]:
    return writer.score(prompt, tokens)


def _transcribe(transcriber: transcribers.Transcriber, samples: str) -> tuple[float, str]:
    array = np.load(samples)
    start = time.perf_counter()
    text = transcriber.transcribe(array)
    return time.perf_counter() - start, text


_ACTIONS: dict[str, Callable[..., object]] = {
    "generate": _generate,
    "score": _score,
    "transcribe": _transcribe,
}


def _answers(requests: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    job = next(requests)
    interpreter = status_bytes("VmRSS")
    module = {each.__name__: each for each in (writers, transcribers)}[job.pop("module")]
    runtime = getattr(module, job.pop("runtime"))(**job)
    gc.disable()
    yield {}
    for request in requests:
        action = request.pop("action")
        if action != "peak_bytes":
            yield {"result": _ACTIONS[action](runtime, **request)}
        elif isinstance(runtime, Runner):
            yield {"result": runtime.peak_bytes()}
        else:
            yield {"result": status_bytes("VmHWM") - interpreter}


if __name__ == "__main__":
    serve(_answers)
