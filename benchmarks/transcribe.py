"""Whisper from samples to text, against CTranslate2, whisper.cpp and ONNX Runtime."""

import argparse
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.checks import fail_for
from benchmarks.generative import transcribers
from benchmarks.generative.preparation import Conversions
from benchmarks.generative.sides import Running, Side, package, peers_of, started, take_turns
from benchmarks.generative.speeds import is_contender, standings
from benchmarks.tables import print_load, print_table, with_quartiles
from tvmdeploy.errors import InputError
from tvmdeploy.generation.audio import RATE, read_audio

OURS, CTRANSLATE2 = "tvmdeploy", "CTranslate2"
WHISPER_CPP, ONNX_RUNTIME = "whisper.cpp", "ONNX Runtime"
_LONGEST_S = 30


def words(text: str) -> list[str]:
    """Without case and punctuation, which a near tie between two tokens can change."""
    return re.findall(r"[\w']+", text.lower())


def _read_samples(path: Path) -> np.ndarray:
    samples = read_audio(path)
    if samples.size > _LONGEST_S * RATE:
        raise InputError(
            f"{path} is longer than {_LONGEST_S} s, and each runtime would cut it differently. "
            "Give --audio a shorter recording."
        )
    return samples


def _sides(options: argparse.Namespace, converted: Conversions, precision: str) -> Iterator[Side]:
    peers, checkpoint = peers_of(options), {"checkpoint": str(converted.checkpoint)}
    quantize = None if precision == "float32" else precision
    ours = package(options, f"speech-{precision}", converted.checkpoint, quantize=quantize)
    yield Side(OURS, transcribers.Tvmdeploy, ours)
    for is_on in (False, True):
        settings: dict[str, object] = {**checkpoint, "precision": precision, "mkl": is_on}
        file = converted.ctranslate2()
        yield Side(CTRANSLATE2, transcribers.CTranslate2, file, settings, peers.python)
        settings = {"library": str(peers.library("whisper")), "flash_attention": is_on}
        file = converted.ggml(quantize or "float16")
        yield Side(WHISPER_CPP, transcribers.WhisperCpp, file, settings, peers.python)
        settings, file = {**checkpoint, "spinning": is_on}, converted.optimum(precision)
        yield Side(ONNX_RUNTIME, transcribers.OnnxRuntime, file, settings, peers.python)


def _turn(running: Running, samples: Path) -> float:
    return float(running.do("transcribe", samples=str(samples))[0])


def run(options: argparse.Namespace) -> None:
    peers, samples = peers_of(options), options.folder / "samples.npy"
    audio = _read_samples(options.audio or peers.source("whisper") / "samples" / "jfk.wav")
    np.save(samples, audio)
    converted = Conversions(peers, options.checkpoint)
    sides = {each: list(_sides(options, converted, each)) for each in options.precisions}
    if options.prepare:
        return
    rows, slow, texts = [], [], {}
    for precision, candidates in sides.items():
        for threads in dict.fromkeys(options.threads):
            print(f"Timing {precision} on {threads} thread(s)", file=sys.stderr)
            with started(candidates, threads) as running:
                first_s = {}
                for each in running:
                    first_s[each.side], text = each.do("transcribe", samples=str(samples))
                    texts[f"{each.side.name} in {precision}", text.strip()] = words(text)
                timed = [each for each in running if is_contender(each.side, first_s)]
                turn = functools.partial(_turn, samples=samples)
                found = standings(take_turns(timed, turn, options.rounds))
            names, speed_up = list(found), found[OURS].speed_up
            times = [round(each.seconds * 1e3) for each in found.values()]
            rows.append([precision, threads, *times, with_quartiles(speed_up)])
            if speed_up and speed_up.median <= 1:
                slow.append(f"{precision} on {threads} thread(s)")
    title = f"{len(audio) / RATE:.0f} s of speech, in ms"
    print_table(title, ["Precision", "Threads", *names, "Speed-up"], rows)
    (_, ours), spoken = next(iter(texts.items()))
    others = [f"{side} ({text!r})" for (side, text), said in texts.items() if said != spoken]
    print(f"{'tvmdeploy gives' if others else 'Every side gives the words of'}: {ours}\n")
    print_load()
    fail_for(others, "these give other words")
    fail_for(slow, "a peer is faster")
