"""A language model in 4 bits, against llama.cpp and onnxruntime-genai."""

import argparse
import functools
import json
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.checks import fail_for
from benchmarks.generative import perplexity, writers
from benchmarks.generative.preparation import Conversions
from benchmarks.generative.sides import Running, Side, package, peers_of, started, take_turns
from benchmarks.generative.speeds import Standing, standings
from benchmarks.peers import machine
from benchmarks.tables import print_load, print_table, with_quartiles
from tvmdeploy.inspection.package import describe_package
from tvmdeploy.package import Package

PROMPT_TOKENS, NEW_TOKENS, CONTEXT = 256, 64, 2048
# The prefill chooses one token too, so the later turn ends with a full context.
KEPT_TOKENS = (0, CONTEXT - PROMPT_TOKENS - NEW_TOKENS - 1)
MIN_SPEED_UP, MAX_SIZE_RATIO = 1.5, 1.1
QUANTIZED, IMPORTED = "tvmdeploy, --quantize int4", "tvmdeploy, genai's weights"
LLAMA_CPP, GENAI = "llama.cpp, Q4_0", "onnxruntime-genai"


@dataclass(frozen=True)
class _Trial:
    threads: int
    kept: int
    prefill: dict[str, Standing]
    decoding: dict[str, Standing]
    peak_bytes: dict[str, int]  # of each name's leanest settings


def _sides(options: argparse.Namespace, converted: Conversions) -> list[Side]:
    peers, sized = peers_of(options), {"context": CONTEXT}
    quantized = package(options, "int4", converted.checkpoint, quantize="int4", **sized)
    imported = package(options, "genai", converted.genai(pruned=False), **sized)
    llama = {"library": str(peers.library("llama")), **sized}
    return [
        Side(QUANTIZED, writers.Tvmdeploy, quantized),
        Side(IMPORTED, writers.Tvmdeploy, imported),
        *(
            Side(LLAMA_CPP, writers.LlamaCpp, converted.gguf(), llama | choice, peers.python)
            for choice in ({"flash_attention": False}, {"flash_attention": True})
        ),
        Side(GENAI, writers.Genai, converted.genai(pruned=True), sized, peers.python),
    ]


def _turn(running: Running, kept: int, prompt: list[int], count: int) -> list[float]:
    return list(running.do("generate", kept=kept, prompt=prompt, count=count))


def _trials(sides: list[Side], tokens: list[int], threads: int, rounds: int) -> Iterator[_Trial]:
    with started(sides, threads) as running:
        for kept in KEPT_TOKENS:
            print(f"Timing {threads} thread(s) after {kept} tokens", file=sys.stderr)
            for each in running:
                # In pieces, because a peer's memory may grow with the longest prompt.
                for start in range(0, max(kept, 1), PROMPT_TOKENS):
                    _turn(each, start, tokens[start : start + PROMPT_TOKENS], 1)
            prompt = tokens[kept : kept + PROMPT_TOKENS]
            turn = functools.partial(_turn, kept=kept, prompt=prompt, count=NEW_TOKENS)
            times = take_turns(running, turn, rounds)
            prefill, decoding = (
                standings({side: [each[phase] for each in times[side]] for side in sides})
                for phase in (0, 1)
            )
            peaks = [(each.do("peak_bytes"), each.side.name) for each in running]
            leanest = {name: peak for peak, name in sorted(peaks, reverse=True)}
            yield _Trial(threads, kept, prefill, decoding, leanest)


def _model_bytes(path: Path) -> int:
    """With the tokenizer, which every side's files hold."""
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _print_speeds(trials: Sequence[_Trial], bandwidths: dict[int, float]) -> None:
    headings = ["Threads", "Runtime", "Prefill (tokens/s)", "Speed-up", "Decoding (tokens/s)"]
    headings += ["Speed-up", "Of bandwidth", "Memory (MB)"]
    weight_bytes = {
        name: describe_package(Package(standing.side.file)).plans[0].weight_bytes
        for name, standing in trials[0].decoding.items()
        if not standing.side.is_peer
    }
    for kept in KEPT_TOKENS:
        rows = []
        for trial in (each for each in trials if each.kept == kept):
            for name, decoding in trial.decoding.items():
                prefill, rate = trial.prefill[name], NEW_TOKENS / decoding.seconds
                share = None
                if weights := weight_bytes.get(name):
                    share = f"{rate * weights / 1e9 / bandwidths[trial.threads]:.0%}"
                cells = [round(PROMPT_TOKENS / prefill.seconds), with_quartiles(prefill.speed_up)]
                cells += [round(rate), with_quartiles(decoding.speed_up), share]
                rows.append([trial.threads, name, *cells, round(trial.peak_bytes[name] / 1e6)])
        title = f"With the context ending at {CONTEXT:,}" if kept else "From an empty context"
        print_table(title, headings, rows)
    rates = " and ".join(f"{rate:.0f} GB/s on {n} thread(s)" for n, rate in bandwidths.items())
    print(f"The machine ({machine.description()}) reads its memory at {rates}.\n")


def _print_models(sides: Sequence[Side], scores: dict[str, list[float]], floats: Side) -> None:
    rows: list[list[object]] = []
    for side in sides:
        cells: list[object] = [None, None]
        if found := scores.get(side.name):
            more, error = perplexity.excess(found, scores[floats.name])
            cells = [f"{perplexity.perplexity(found):.2f}", f"{more:+.1%} ± {error:.1%}"]
        rows.append([side.name, f"{_model_bytes(side.file) / 1e6:.1f}", *cells])
    if scores:
        rows.append([floats.name, None, f"{perplexity.perplexity(scores[floats.name]):.2f}", None])
    print_table("Size and perplexity", ["Model", "MB", "Perplexity", "Over float32"], rows)


def _misses(
    trials: Sequence[_Trial], sides: dict[str, Side], scores: dict[str, list[float]]
) -> Iterator[str]:
    smallest = min(_model_bytes(sides[name].file) for name in (LLAMA_CPP, GENAI))
    for name in (QUANTIZED, IMPORTED):
        for trial in trials:
            where = f"({name}, {trial.threads} thread(s))"
            for phase, found in (("prefill", trial.prefill), ("decoding", trial.decoding)):
                speed_up = found[name].speed_up
                if not trial.kept and speed_up and speed_up.median < MIN_SPEED_UP:
                    yield f"{phase} {where}"
            if trial.peak_bytes[name] >= min(trial.peak_bytes[n] for n in (LLAMA_CPP, GENAI)):
                yield f"memory {where}"
        if _model_bytes(sides[name].file) > MAX_SIZE_RATIO * smallest:
            yield f"size ({name})"
    scored = {name: perplexity.perplexity(each) for name, each in scores.items()}
    if scored and scored[QUANTIZED] > min(scored[LLAMA_CPP], scored[GENAI]):
        yield f"perplexity ({QUANTIZED})"


def run(options: argparse.Namespace) -> None:
    peers = peers_of(options)
    converted = Conversions(peers, options.checkpoint)
    tokenizer = converted.checkpoint / "tokenizer.json"
    windows = options.text and perplexity.read_windows(options.text, tokenizer, options.windows)
    sides = _sides(options, converted)
    named = {side.name: side for side in sides}
    floats = Side(
        "float32, in PyTorch", writers.Transformers, converted.checkpoint, {}, peers.python
    )
    scores = {
        # Our scores are never kept, since they depend on the runner too.
        side.name: perplexity.scores(side, windows, converted.folder if side.is_peer else None)
        for side in (*named.values(), floats)
        if windows and (side.is_peer or not options.prepare)
    }
    if options.prepare:
        return
    _print_models(list(named.values()), scores, floats)
    vocabulary = json.loads((converted.checkpoint / "config.json").read_text())["vocab_size"]
    tokens = random.Random(0).choices(range(vocabulary), k=CONTEXT)
    core, bandwidths = machine.Core(options.folder), {}
    trials: list[_Trial] = []
    for threads in dict.fromkeys(options.threads):
        before = core.memory_bandwidth(threads)
        trials += _trials(sides, tokens, threads, options.rounds)
        bandwidths[threads] = max(before, core.memory_bandwidth(threads))
    _print_speeds(trials, bandwidths)
    print_load()
    fail_for(_misses(trials, named, scores), "these miss their goals")
