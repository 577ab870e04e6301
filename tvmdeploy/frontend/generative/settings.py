"""What the JSON files beside a model say about generating with it."""

import contextlib
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.frontend.generative import layout
from tvmdeploy.frontend.generative.layout import read_json, section
from tvmdeploy.package.generation import Generation, Sampling

MOST_DEFAULT_CONTEXT, MOST_CHUNK = 4096, 256
_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_GENAI_FEATURES = {"n_mel": "feature_size", "chunk_size": "chunk_length"}
_GENAI_FEATURES |= {"n_fft": "n_fft", "hop_length": "hop_length"}
_SPEECH_START = "<|startoftranscript|>"
_SHORT_LENGTH = "original_max_position_embeddings"
_TOP_K = 50  # what transformers samples with, unless it is told otherwise
# Settings that the runner lacks, and the value with which each changes nothing.
_NOT_APPLIED = {"repetition_penalty": 1, "num_beams": 1, "no_repeat_ngram_size": 0}
_NOT_APPLIED |= {"min_length": 0, "min_new_tokens": 0}
_log = logging.getLogger(__name__)


class Settings:
    def __init__(self, *folders: Path) -> None:
        """Each file is taken from the first of the `folders` that has it."""
        self._folders = folders
        config, genai = self._json(layout.CONFIG), self._json(layout.GENAI_CONFIG)
        # A model that also sees or hears keeps the numbers of its text part apart.
        self._model = _merged(
            config,
            section(config, "text_config"),
            section(genai, "model"),
            section(genai, "model", "decoder"),
        )
        # Older checkpoints keep these in config.json.
        self._advice = _merged(
            self._model, section(genai, "search"), self._json(layout.GENERATION_CONFIG)
        )
        self.preprocessor = self._json(layout.PREPROCESSOR_CONFIG) or self._genai_features()

    def files(self) -> dict[str, bytes]:
        paths = {name: self._path(name) for name in layout.HOST_FILES}
        try:
            return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error

    def size(self, *keys: str) -> int | None:
        """The first of the model's numbers by these names."""
        found = (self._model.get(key) for key in keys)
        return next((n for n in found if type(n) is int and n > 0), None)

    def head_size(self) -> int | None:
        width, heads = self.size("hidden_size", "d_model"), self.size("num_attention_heads")
        return self.size("head_size", "head_dim", "d_kv") or (width and heads and width // heads)

    def context(self, wanted: int | None, graph_limit: int | None = None) -> int:
        stated = self.size("context_length", "max_target_positions", *_LIMITS)
        limit = min(filter(None, (stated, self._short_rope_limit(), graph_limit)), default=None)
        if wanted is None:
            return min(limit or MOST_DEFAULT_CONTEXT, MOST_DEFAULT_CONTEXT)
        if wanted < 1:
            raise UsageError(f"a context of {wanted} holds no token. Give a positive --context.")
        if limit and wanted > limit:
            raise UsageError(
                f"a context of {wanted} tokens is beyond the model's limit of {limit}. "
                f"Give a --context of at most {limit}."
            )
        return wanted

    def _short_rope_limit(self) -> int | None:
        """Past this length LongRoPE takes other frequencies, which would spoil the cached keys."""
        rope = _merged(*(section(self._model, key) for key in ("rope_scaling", "rope_parameters")))
        length = self.size(_SHORT_LENGTH) or rope.get(_SHORT_LENGTH)
        return length if "long_factor" in rope and type(length) is int and length > 0 else None

    def source_limit(self, context: int) -> int:
        """The most tokens that an encoder takes."""
        limit = self.size("max_source_positions", *_LIMITS)
        return min(limit or context, max(context, MOST_DEFAULT_CONTEXT))

    def generation(self, context: int, vocabulary: int, source: str | None) -> Generation:
        def tokens(*given: Any) -> tuple[int, ...]:
            flat = [n for each in given for n in (each if isinstance(each, list) else [each])]
            # Configurations often keep a default that their own vocabulary does not have.
            return tuple(n for n in flat if type(n) is int and 0 <= n < vocabulary)

        advice, start = self._advice, tuple[int, ...]()
        if source is not None:
            start = tokens(self._start_token(source))
            if not start:
                raise InputError(
                    f"{self._folders[-1]} does not say which token its decoder starts from. "
                    f"Set decoder_start_token_id in its {layout.GENERATION_CONFIG}."
                )
            start += tokens(advice.get("forced_bos_token_id"))
        self._warn_of_unused()
        return Generation(
            context,
            min(context, MOST_CHUNK),
            vocabulary,
            stop_tokens=tuple(
                dict.fromkeys(tokens(advice.get("eos_token_id"), self._last_token()))
            ),
            sampling=self._sampling(),
            source=source,
            start_tokens=start,
            suppressed_tokens=tokens(advice.get("suppress_tokens")),
            suppressed_first_tokens=tokens(advice.get("begin_suppress_tokens")),
        )

    def _warn_of_unused(self) -> None:
        keys = [key for key, idle in _NOT_APPLIED.items() if self._advice.get(key, idle) != idle]
        keys += [key for key in ("bad_words_ids",) if self._advice.get(key)]
        if keys:
            _log.warning(
                "the model's settings ask for %s, which generating does not apply. Its text may "
                "differ from that of transformers' generate().",
                " and ".join(keys),
            )

    def _sampling(self) -> Sampling:
        def number(key: str, default: float, most: float = math.inf) -> float:
            value = self._advice.get(key, default)
            if type(value) not in (int, float) or not 0 <= value <= most or math.isinf(value):
                raise InputError(
                    f"{self._folders[-1]} samples with a {key} of {value!r}. "
                    f"Correct that in its {layout.GENERATION_CONFIG}."
                )
            return float(value)

        if not self._advice.get("do_sample"):
            return Sampling()
        return Sampling(
            number("temperature", 1), int(number("top_k", _TOP_K)), number("top_p", 1, 1)
        )

    def _last_token(self) -> int | None:
        """The tokenizer's own end. A chat model's turn may end with it, and its text otherwise."""
        token = self._json(layout.TOKENIZER_CONFIG).get("eos_token")
        return self._special_token(token.get("content") if isinstance(token, dict) else token)

    def _start_token(self, source: str) -> object:
        # genai's builder leaves it out, and a speech model's bos_token_id is another token.
        if (token := self._advice.get("decoder_start_token_id")) is not None:
            return token
        is_speech = source == "audio"
        return self._special_token(_SPEECH_START) if is_speech else self._advice.get("bos_token_id")

    def _special_token(self, text: object) -> int | None:
        with contextlib.suppress(TypeError, KeyError):
            added = self._json(layout.TOKENIZER)["added_tokens"] if text else ()
            return next((each["id"] for each in added if each["content"] == text), None)
        return None

    def _genai_features(self) -> dict[str, Any]:
        """Its description of the log-mel features, in the words of preprocessor_config.json."""
        with contextlib.suppress(TypeError, KeyError):
            steps = self._json(layout.GENAI_AUDIO_CONFIG)["feature_extraction"]["sequence"]
            for operation in (step["operation"] for step in steps):
                if operation["type"] == "LogMelSpectrum":
                    return {key: operation["attrs"][own] for own, key in _GENAI_FEATURES.items()}
        return {}

    def _path(self, name: str) -> Path:
        paths = [folder / name for folder in self._folders]
        return next(filter(Path.is_file, paths), paths[0])

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self._path(name))


def _merged(*documents: Mapping[str, Any]) -> dict[str, Any]:
    """Later ones win. A null sets nothing."""
    return {key: value for each in documents for key, value in each.items() if value is not None}
