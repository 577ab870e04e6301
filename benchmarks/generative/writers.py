"""Each runtime that generates text, greedily, behind one interface."""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from benchmarks.generative.ours import Runner


class Writer(Protocol):
    def rewind(self, length: int) -> None: ...

    def prefill(self, tokens: Sequence[int]) -> None:
        """Evaluate the tokens, and choose the next one."""

    def decode(self, count: int) -> None:
        """That many times, evaluate the last chosen token and choose the next. None stops it."""

    def score(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """The log-probability of each of `tokens` after `prompt` alone."""


def log_probability(logits: np.ndarray, token: int) -> float:
    shifted = logits.astype(np.float64).ravel() - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


class Tvmdeploy(Runner):
    def rewind(self, length: int) -> None:
        self.generator.rewind(length)

    def prefill(self, tokens: Sequence[int]) -> None:
        self.generator.append(tokens)
        self.decode(1)

    def decode(self, count: int) -> None:
        from tvmdeploy.execution.decoding import Decoding

        made = list(self.generator.generate(Decoding(count, temperature=0, ignore_eos=True)))
        if len(made) != count:
            raise RuntimeError(f"it generated {len(made)} tokens of {count}")

    def score(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        self.generator.reset()
        self.generator.append(prompt)
        return [float(each) for each in self.generator.score(tokens)]


class LlamaCpp:
    def __init__(
        self, file: str, threads: int, context: int, library: str, flash_attention: bool
    ) -> None:
        self._calls = calls = ctypes.CDLL(library)
        calls.peer_open.restype = ctypes.c_void_p
        calls.peer_append.restype = ctypes.POINTER(ctypes.c_float)
        opened = calls.peer_open(file.encode(), context, threads, flash_attention)
        if not opened:
            raise RuntimeError(f"cannot load {file}")
        self._context = ctypes.c_void_p(opened)
        self._vocabulary, self._chosen = calls.peer_vocabulary(self._context), 0

    def _append(self, tokens: Sequence[int]) -> np.ndarray:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if not (logits := self._calls.peer_append(self._context, ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(logits, (self._vocabulary,))

    def rewind(self, length: int) -> None:
        self._calls.peer_rewind(self._context, length)

    def prefill(self, tokens: Sequence[int]) -> None:
        self._chosen = int(self._append(tokens).argmax())

    def decode(self, count: int) -> None:
        for _ in range(count):
            self.prefill([self._chosen])

    def score(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        self.rewind(0)
        steps = [prompt, *([token] for token in tokens)]
        return [log_probability(self._append(steps[i]), token) for i, token in enumerate(tokens)]


class Genai:
    def __init__(self, file: str, threads: int, context: int) -> None:
        genai: Any = importlib.import_module("onnxruntime_genai")
        config = genai.Config(file)
        settings = f'{{"intra_op_num_threads": {threads}, "inter_op_num_threads": 1}}'
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {settings}}}}}}}')
        self._model = genai.Model(config)
        search = genai.GeneratorParams(self._model)
        search.set_search_options(do_sample=False, min_length=context, max_length=context)
        self._generator = genai.Generator(self._model, search)

    def rewind(self, length: int) -> None:
        self._generator.rewind_to(length)

    def prefill(self, tokens: Sequence[int]) -> None:
        self._generator.append_tokens(np.array(tokens, np.int32))
        self.decode(1)

    def decode(self, count: int) -> None:
        for _ in range(count):
            self._generator.generate_next_token()

    def score(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        self.rewind(0)
        scores = []
        for step, token in zip([prompt, *([each] for each in tokens)], tokens, strict=False):
            self._generator.append_tokens(np.array(step, np.int32))
            scores.append(log_probability(self._generator.get_logits(), token))
        return scores


class Transformers:
    """The float32 model, which is only scored."""

    def __init__(self, file: str, threads: int) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._torch.set_num_threads(threads)
        models = importlib.import_module("transformers").AutoModelForCausalLM
        self._model = models.from_pretrained(file, dtype=self._torch.float32)

    def score(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        with self._torch.inference_mode():
            logits = self._model(self._torch.tensor([[*prompt, *tokens]])).logits[0].numpy()
        return list(map(log_probability, logits[len(prompt) - 1 :], tokens))
