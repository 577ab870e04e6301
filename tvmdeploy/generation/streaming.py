"""Text from tokens that come one at a time."""

from collections.abc import Callable, Collection, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LOOSE_STARTS = tuple({each[:end] for each in _LOOSE for end in range(1, len(each))})


def tidied(text: str) -> str:
    """Without the spaces that some vocabularies put before punctuation and contractions."""
    for each in _LOOSE:
        text = text.replace(each, each.strip())
    return text


class TextStream:
    """Gives only whole characters. The text continues that of `before`, which is not given.

    A token's text depends on its neighbours: it may hold part of a character, and a space is
    dropped at the very start. So each piece is decoded behind the one before it.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        is_silent: Callable[[int], bool],
        before: Collection[int],
        *,
        tidies: bool,
    ) -> None:
        self._decode, self._is_silent, self._tidies = decode, is_silent, tidies
        self._before = [token for token in before if not is_silent(token)]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        if self._is_silent(token):
            return ""
        self._held.append(token)
        text = self._held_text()
        if text.endswith(_INCOMPLETE):
            return ""
        if self._tidies and any(each.endswith(_LOOSE_STARTS) for each in (text, tidied(text))):
            return ""
        self._before, self._held = self._held, []
        return tidied(text) if self._tidies else text

    def flush(self) -> str:
        """What is left at the end: an unfinished character becomes U+FFFD."""
        text = self._held_text() if self._held else ""
        self._held = []
        return tidied(text) if self._tidies else text

    def _held_text(self) -> str:
        given, text = self._decode(self._before), self._decode(self._before + self._held)
        # Some decoders spoil a whole run of bytes for one bad one, given text included.
        return text[len(given) :] if text.startswith(given) else self._decode(self._held)
