"""The perplexity of each side on the same windows of one text."""

import hashlib
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.generative.sides import Side, started
from tvmdeploy.errors import InputError
from tvmdeploy.files import atomic_write

WINDOW = 512
_CHARACTERS_PER_TOKEN = 16  # more than any text has


def read_windows(text: Path, tokenizer: Path, count: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    try:
        start = text.read_text("utf-8")[: count * WINDOW * _CHARACTERS_PER_TOKEN]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {text} as UTF-8 text: {error}. Check --text.") from error
    tokens = Tokenizer.from_file(str(tokenizer)).encode(start, add_special_tokens=False).ids
    if len(tokens) < count * WINDOW:
        raise InputError(
            f"{text} has {len(tokens)} tokens, and {count} windows take {count * WINDOW}. "
            "Give a longer --text, or fewer --windows."
        )
    return [tokens[i * WINDOW : (i + 1) * WINDOW] for i in range(count)]


def scores(side: Side, windows: Sequence[list[int]], cache: Path | None) -> list[float]:
    """The log-probabilities of each window's second half. They are kept in the folder `cache`."""
    key = repr((side.file, side.file.stat().st_mtime_ns, side.settings, windows))
    path = cache and cache / f"scores-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if path and path.exists():
        return list(json.loads(path.read_text()))
    print(f"Scoring the text with {side.name}", file=sys.stderr)
    found, half = [], WINDOW // 2
    with started([side], threads=1) as (running,):
        for window in windows:
            found += running.do("score", prompt=window[:half], tokens=window[half:])
    if path:
        with atomic_write(path) as file:
            file.write(json.dumps(found).encode())
    return found


def perplexity(found: Sequence[float]) -> float:
    return math.exp(-statistics.fmean(found))


def excess(found: Sequence[float], reference: Sequence[float]) -> tuple[float, float]:
    """How much higher the perplexity is than the reference's, as a share, and its standard error.

    The tokens are paired, which takes the text's own variation out of the error.
    """
    losses = [wanted - own for own, wanted in zip(found, reference, strict=True)]
    ratio = math.exp(statistics.fmean(losses))
    return ratio - 1, ratio * statistics.stdev(losses) / math.sqrt(len(losses))
