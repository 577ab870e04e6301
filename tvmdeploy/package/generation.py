"""What mod.json says of a package that generates tokens, and the names in its two methods."""

import hashlib
from dataclasses import dataclass, field

DECODE, ENCODE = "decode", "encode"
TOKENS, POSITION, LOGITS, SOURCE = "tokens", "position", "logits", "source"
# Names of dimensions. The last is also an output of `encode`, and an input of `decode`.
NEW_TOKENS, PAST_TOKENS, SOURCE_LENGTH = "new_tokens", "past_tokens", "source_length"
SOURCES = ("tokens", "audio")


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy, and a `top_k` of 0 is no limit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Generation:
    context: int  # the most tokens that the cache holds
    chunk: int  # the most tokens that one run of `decode` takes
    vocabulary: int
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)  # as the model's authors advise
    source: str | None = None  # what `encode` takes, of `SOURCES`; None without an encoder
    start_tokens: tuple[int, ...] = ()  # what a decoder is given after `encode`
    suppressed_tokens: tuple[int, ...] = ()  # never chosen
    suppressed_first_tokens: tuple[int, ...] = ()  # never chosen right after appended ones
    # The tensor of mod.params that holds each of the tokenizer's files, by the file's name.
    files: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 < self.chunk <= self.context and self.vocabulary > 0):
            raise ValueError("the context, the chunk or the vocabulary is out of range")
        if self.source not in (None, *SOURCES):
            raise ValueError(f"{self.source!r} is not a kind of source")


def file_tensor_name(content: bytes) -> str:
    """A digest, so that the host can check a file without reading all of mod.params."""
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
