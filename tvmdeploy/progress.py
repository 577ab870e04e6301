"""How the library tells its caller about work that takes a while."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """What is going on now. A transfer reports again and again, with its bytes so far."""

    text: str
    done_bytes: int = 0
    total_bytes: int | None = None


Progress = Callable[[Step], None]
