"""The tokens that tell a speech model what to do: the language, the task, and no timestamps."""

import re
from collections.abc import Mapping
from typing import Any

from tvmdeploy.errors import UsageError
from tvmdeploy.execution.decoding import generation_of
from tvmdeploy.generation.files import read_settings, unusable
from tvmdeploy.generation.tokenizer import Tokenizer
from tvmdeploy.package import Package

_CONFIG_FILE = "generation_config.json"
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


class SpeechPrompt:
    """`languages` has each one's token by its code, and is empty for a model of one language.

    `preset` is the code of the language that the model's settings choose, if they do.
    """

    def __init__(self, package: Package, tokenizer: Tokenizer | None) -> None:
        self._start = list(generation_of(package).start_tokens)
        self._tokenizer = tokenizer
        # Some exporters keep no settings, and the same tokens are in the vocabulary.
        specials = tokenizer.special_tokens if tokenizer else {}
        try:
            self._read(read_settings(package, _CONFIG_FILE), specials)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise unusable(package, _CONFIG_FILE, repr(error)) from error

    def _read(self, config: Mapping[str, Any], specials: Mapping[str, int]) -> None:
        self.languages: dict[str, int] = {}
        self._task: list[int | None] = []
        if config.get("is_multilingual", True):
            for spelling, token in (config.get("lang_to_id") or specials).items():
                if found := _LANGUAGE_TOKEN.fullmatch(spelling):
                    self.languages[found[1]] = int(token)
            tasks = config.get("task_to_id") or {}
            self._task.append(tasks.get("transcribe", specials.get("<|transcribe|>")))
        self._task.append(config.get("no_timestamps_token_id", specials.get("<|notimestamps|>")))
        self._previous = config.get("prev_sot_token_id", specials.get("<|startofprev|>"))

        named = str(config.get("language")).strip("<|>")
        forced = dict(config.get("forced_decoder_ids") or ()).get(1)
        self.preset = named if named in self.languages else self.code_of(forced)

    def code_of(self, token: int | None) -> str | None:
        return next((code for code, each in self.languages.items() if each == token), None)

    def checked_language(self, language: str | None) -> str | None:
        """The code to transcribe in, or None if it is to be detected or needs no saying."""
        if language is None:
            return self.preset
        if (code := str(language).lower()) in self.languages:
            return code
        if self.languages:
            codes = ", ".join(sorted(self.languages))
            raise UsageError(f"the model knows no language {language!r}. Choose among {codes}.")
        if code != "en":
            raise UsageError("the model has no choice of languages. Leave out --language.")
        return None

    def tokens(self, language: str | None, hint: str | None) -> list[int]:
        """`hint` stands for what was said before, and so guides the spelling of names."""
        chosen = [self.languages[language] if language else None, *self._task]
        return self._hinted(hint) + self._start + [each for each in chosen if each is not None]

    def _hinted(self, hint: str | None) -> list[int]:
        if not (hint and hint.strip()):
            return []
        if self._previous is None or self._tokenizer is None:
            raise UsageError("this speech model takes no prompt. Leave out --prompt.")
        words = self._tokenizer.encode(f" {hint.strip()}", add_special_tokens=False)
        return [self._previous, *words]
