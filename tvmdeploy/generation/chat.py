"""A conversation's messages, and the prompt for each answer."""

import logging

from tvmdeploy.generation.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Conversation:
    """The history is rendered anew for each answer, since a template may rewrite earlier turns."""

    def __init__(self, tokenizer: Tokenizer, context: int, system: str | None) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, str]] = []

    def prompt(self, question: str) -> list[int]:
        """If the context has no room for an answer, the oldest turns are forgotten."""
        tokens = self._encode(self._turns, question)
        if len(tokens) < self._context or not self._turns:
            return tokens
        # Down to half of it, since all that stays has to be read again.
        kept = self._turns
        while kept and len(tokens) > self._context // 2:
            kept = kept[1:]
            tokens = self._encode(kept, question)
        # A question that is too long even alone will be refused, and costs no history.
        if len(tokens) <= self._context:
            _log.warning(
                "the context is full, so the chat keeps only the last %d of its %d turns",
                len(kept),
                len(self._turns),
            )
            self._turns = kept
        return tokens

    def add(self, question: str, answer: str) -> None:
        self._turns.append((question, answer))

    def _encode(self, turns: list[tuple[str, str]], question: str) -> list[int]:
        messages = list(self._opening)
        for asked, answered in turns:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        return self._tokenizer.encode_chat([*messages, {"role": "user", "content": question}])
