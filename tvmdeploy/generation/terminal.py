"""A model's text, made safe to show."""

import re

# C0 and C1 controls and DEL, but for tab and newline.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spell out what a terminal would obey. Carriage returns, which mostly end lines, are dropped.

    Each character is judged alone, so a sequence that is split among pieces is caught too.
    """
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))
