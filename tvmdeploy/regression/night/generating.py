"""Launching a build that generates tokens, to time one of its phases or to see its outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvmdeploy.execution.decoding import Decoding, generation_of
from tvmdeploy.execution.deploy import Deployment
from tvmdeploy.execution.generation import RunnerGenerator
from tvmdeploy.execution.generation_report import GenerationReport
from tvmdeploy.execution.serving import DeviceServer
from tvmdeploy.package import Package
from tvmdeploy.package.generation import LOGITS, NEW_TOKENS, SOURCE, TOKENS
from tvmdeploy.regression.detection.comparison import Launch
from tvmdeploy.regression.night.prompts import Arrays
from tvmdeploy.regression.outcome import RecordedKernel
from tvmdeploy.regression.suite import Settings
from tvmdeploy.regression.suite.cases import DECODING

_CHECKED_STEPS = 4


@dataclass(frozen=True)
class GeneratingBuild:
    """A run is a whole prefill, or the decoding of the new tokens, whose time is for one token."""

    deployment: Deployment
    flags: Sequence[str]
    settings: Settings
    package: Package
    phase: str
    inputs: Arrays

    def launch(self, runs: int) -> Launch:
        first, *timed = self._runs(runs)
        samples = tuple(_total_ms(report) / self._tokens_per_run for report in timed)
        return Launch(samples, first.load_ms["total"], _total_ms(first), timed[-1].peak_rss_bytes)

    def kernels(self, runs: int) -> tuple[RecordedKernel, ...]:
        _, *timed = self._runs(runs, "--profile")
        sums: dict[tuple[str, str, str, tuple[str, ...]], np.ndarray] = {}
        for number, report in enumerate(timed):
            for k in (*report.encode.kernels, *report.prefill.kernels, *report.decode.kernels):
                key = (k.name, k.template, k.device, k.sources)
                sums.setdefault(key, np.zeros(runs))[number] += k.median_ms
        return tuple(
            RecordedKernel(*key, float(np.median(ms)) / self._tokens_per_run)
            for key, ms in sums.items()
        )

    def run(self, inputs: Arrays) -> Arrays:
        """The greedy `tokens`, and the `logits` after the prompt and after a few more tokens.

        Those few are fixed, so that the logits stay comparable when a near tie goes the other way.
        """
        with self._generator() as generator:
            _read_prompt(generator, inputs)
            length, logits = len(generator.tokens), [generator.logits()]
            tokens = _generate(generator, int(inputs[NEW_TOKENS]))
            generator.rewind(length)
            steps = min(_CHECKED_STEPS, len(tokens))
            for token in np.random.default_rng(0).integers(logits[0].size, size=steps):
                generator.append([token])
                logits.append(generator.logits())
        return {TOKENS: np.array(tokens, np.int64), LOGITS: np.stack(logits)}

    def logits_after(self, inputs: Arrays, tokens: np.ndarray) -> np.ndarray:
        """As `run` saw them once it had generated `tokens`."""
        with self._generator() as generator:
            _read_prompt(generator, inputs)
            for token in tokens:
                generator.append([token])
            return generator.logits()

    @property
    def _tokens_per_run(self) -> int:
        return int(self.inputs[NEW_TOKENS]) if self.phase == DECODING else 1

    def _runs(self, runs: int, *flags: str) -> list[GenerationReport]:
        """The first prefill, which is also the warm-up, and then each run."""
        with self._generator(*flags) as generator:

            def prefill() -> GenerationReport:
                _read_prompt(generator, self.inputs)
                _generate(generator, 1)
                return generator.report(clear=True)

            def decode() -> GenerationReport:
                generator.rewind(length)
                _generate(generator, self._tokens_per_run)
                return generator.report(clear=True)

            first, length = prefill(), len(generator.tokens)
            run = decode if self.phase == DECODING else prefill
            return [first, *(run() for _ in range(runs))]

    @contextlib.contextmanager
    def _generator(self, *extra: str) -> Iterator[RunnerGenerator]:
        flags = [f"--model={self.deployment.model}", *self.flags, *extra]
        runner, timeout_s = self.deployment.runner, self.settings.timeout_s
        with DeviceServer(runner, flags, self.package.seal, timeout_s) as server:
            yield RunnerGenerator(server, generation_of(self.package))


def _read_prompt(generator: RunnerGenerator, inputs: Arrays) -> None:
    if SOURCE in inputs:
        generator.encode(inputs[SOURCE])
    else:
        generator.reset()
    generator.append(inputs[TOKENS])


def _generate(generator: RunnerGenerator, count: int) -> list[int]:
    return list(generator.generate(Decoding(count, temperature=0, ignore_eos=True)))


def _total_ms(report: GenerationReport) -> float:
    return report.encode.ms + report.prefill.ms + report.decode.ms
