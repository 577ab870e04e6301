"""Choosing cases by name and device."""

import difflib
import fnmatch
from collections.abc import Callable, Sequence
from typing import TypeVar

from tvmdeploy.errors import UsageError

_T = TypeVar("_T")


def select(
    items: Sequence[_T], patterns: Sequence[str], name_of: Callable[[_T], str], kind: str
) -> list[_T]:
    """Those that any pattern names, or all without patterns. Each pattern has to match."""
    names = list(dict.fromkeys(map(name_of, items)))
    chosen: set[str] = set()
    for pattern in patterns:
        # Names from a matrix hold brackets, so only * and ? are special.
        glob = pattern.replace("[", "[[]")
        matches = [pattern] if pattern in names else fnmatch.filter(names, glob)
        if not matches:
            close = difflib.get_close_matches(pattern, names, n=3) or names[:10]
            remedy = f"Try {', '.join(map(repr, close))}." if close else "There are none."
            raise UsageError(f"no {kind} matches {pattern!r}. {remedy}")
        chosen.update(matches)
    return [item for item in items if not patterns or name_of(item) in chosen]
