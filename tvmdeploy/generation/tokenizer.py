"""Text to token ids and back, with the tokenizer and the chat template that a package carries."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.generation.files import read_settings, read_text, unusable
from tvmdeploy.generation.literal import LiteralEncoder, map_strings
from tvmdeploy.generation.streaming import TextStream, tidied
from tvmdeploy.package import Package

Messages = Sequence[Mapping[str, Any]]

TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Raises InputError if the package has none. `chat_template` is Jinja's source, or None."""

    def __init__(self, package: Package) -> None:
        source = read_text(package, TOKENIZER_FILE)
        if source is None:
            raise InputError(
                f"package {package.path} has no tokenizer, so it takes only token ids, from "
                f"Python. For text, put {TOKENIZER_FILE} in the model's folder and compile again."
            )
        try:
            self._library = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise unusable(package, TOKENIZER_FILE, error) from error
        # A file may keep these from training, and they would change a prompt in silence.
        self._library.no_truncation()
        self._library.no_padding()

        config = read_settings(package, _CONFIG_FILE)
        # Many byte-pair vocabularies ask for this too, and transformers rightly ignores them.
        is_exact = isinstance(self._library.model, tokenizers.models.BPE)
        self._tidies = bool(config.get("clean_up_tokenization_spaces")) and not is_exact
        self._named = _named_tokens(read_settings(package, "special_tokens_map.json"))
        self._named |= _named_tokens(config)
        try:
            self._add_tokens(config.get("added_tokens_decoder") or {})
            self.chat_template = _chat_template(package, config)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise unusable(package, _CONFIG_FILE, repr(error)) from error
        added = self._library.get_added_tokens_decoder()
        self._specials = {index: token for index, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A special token's spelling becomes that token. Those such as BOS are added."""
        return self._library.encode(_checked(text), add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """The prompt for the next answer. Each message has a `role` and its `content`, in which
        a special token's spelling stays text. The template gets `variables` too."""
        template = self.chat_template
        if template is None:
            raise InputError("the model has no chat template. Give the prompt as plain text.")
        # Imported late, because Jinja is slow to load and most models need none.
        from tvmdeploy.generation.template import render_chat

        def render(shown: Messages) -> str:
            return render_chat(template, shown, self._named | variables)

        if any(map(self._spells_special, _strings_of(messages))):
            return self._literal.encode(render, messages)
        # The template writes BOS itself.
        return self.encode(render(messages), add_special_tokens=False)

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        text = self._library.decode(list(tokens), skip_special_tokens=skip_special_tokens)
        return tidied(text) if self._tidies else text

    def stream(self, before: Sequence[int] = ()) -> TextStream:
        """For decoding tokens as they come. Their text continues that of `before`."""
        return TextStream(self._library.decode, self._is_silent, before, tidies=self._tidies)

    def token_id(self, spelling: str) -> int | None:
        return self._library.token_to_id(spelling)

    @property
    def beginning(self) -> int | None:
        """BOS: the token that a text starts from."""
        return self.token_id(self._named["bos_token"]) if "bos_token" in self._named else None

    @property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: index for index, token in self._specials.items()}

    def _is_silent(self, token: int) -> bool:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return token in self._specials or self._library.id_to_token(token) is None

    def _spells_special(self, text: str) -> bool:
        normalizer = self._library.normalizer
        # A normalizer may make the spelling out of other characters, such as wide ones.
        forms = (text, normalizer.normalize_str(text)) if normalizer else (text,)
        return any(token.content in form for token in self._specials.values() for form in forms)

    @functools.cached_property
    def _literal(self) -> LiteralEncoder:
        return LiteralEncoder(self._library)

    def _add_tokens(self, listed: Mapping[str, Mapping[str, Any]]) -> None:
        """Those that only the settings know of, as transformers does."""
        known = {token.content for token in self._library.get_added_tokens_decoder().values()}
        entries = [listed[index] for index in sorted(listed, key=int)]
        entries += [
            {"content": text, "special": True, "normalized": False}
            for text in self._named.values()
            if self.token_id(text) is not None
        ]
        for entry in entries:
            if entry["content"] not in known:
                known.add(entry["content"])
                flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
                self._library.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The spellings of `bos_token`, `eos_token` and the like, which templates use."""
    extra = settings.get("extra_special_tokens")
    entries = {**settings, **(extra if isinstance(extra, dict) else {})}
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in entries.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str)}


def _chat_template(package: Package, config: Mapping[str, Any]) -> str | None:
    template = (
        read_text(package, "chat_template.jinja")
        or config.get("chat_template")
        or read_settings(package, "chat_template.json").get("chat_template")
    )
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        # The others are for tools and documents.
        template = template.get("default")
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not text")
    return template or None


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"the text has type {type(text).__name__}. Give a str.")
    if found := _SURROGATE.search(text):
        raise InputError(
            f"the text is not valid UTF-8 at character {found.start()}. Convert it, as with iconv."
        )
    return text


def _strings_of(messages: Messages) -> list[str]:
    is_list = isinstance(messages, list | tuple) and len(messages) > 0
    if not (is_list and all(isinstance(each, Mapping) and "role" in each for each in messages)):
        raise UsageError('write the messages as [{"role": "user", "content": "Hello"}].')
    strings: list[str] = []

    def collect(text: str) -> str:
        strings.append(_checked(text))
        return text

    map_strings(messages, collect)
    return strings
