"""Tokenizing a chat so that only its template, and no message, can write a special token."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tokenizers


class LiteralEncoder:
    """A copy of a tokenizer that knows each special token only by a secret alias.

    The template's special tokens are respelled so, and then the whole chat is tokenized at once.
    Tokenizing it in pieces would give other tokens wherever two pieces meet.
    """

    def __init__(self, original: tokenizers.Tokenizer) -> None:
        added = original.get_added_tokens_decoder()
        self._specials = {index: token.content for index, token in added.items() if token.special}
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}a{index}>" for index, text in self._specials.items()}
        self._masks = {text: f"<{secret}m{index}>" for index, text in self._specials.items()}

        document = json.loads(original.to_str())
        self._unknown = _unknown_token(document["model"])
        for entry in document["added_tokens"]:
            if entry["content"] in self._aliases:
                entry.update(content=self._aliases[entry["content"]], normalized=False)
        self._copy = tokenizers.Tokenizer.from_str(json.dumps(document))
        self._original_ids = {
            self._copy.token_to_id(self._aliases.get(token.content, token.content)): index
            for index, token in added.items()
        }

    def encode(self, render: Callable[[Any], str], messages: Any) -> list[int]:
        text = render(map_strings(messages, _replacer(self._masks)))
        unmask = _replacer({mask: special for special, mask in self._masks.items()})
        text = unmask(_replacer(self._aliases)(text))
        tokens: list[int] = []
        for token in self._copy.encode(text, add_special_tokens=False).ids:
            if token in self._original_ids:
                tokens.append(self._original_ids[token])
            elif token in self._specials and token != self._unknown:
                # Some vocabularies hold a special token as an ordinary word too.
                letters = map(self._copy.token_to_id, self._specials[token])
                tokens += [letter for letter in letters if letter not in (None, token)]
            else:
                tokens.append(token)
        return tokens


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, with each string changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _replacer(replacements: Mapping[str, str]) -> Callable[[str], str]:
    pattern = _any_of(replacements)
    return lambda text: pattern.sub(lambda found: replacements[found[0]], text)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longest, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _unknown_token(model: Mapping[str, Any]) -> int | None:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        return vocabulary.get(model.get("unk_token"))
    return model.get("unk_id")
