"""Names, shapes and amounts as the text and the picture show them."""

from tvmdeploy.inspection.facts import Dimension, Tensor


def printable(text: str) -> str:
    """Control characters are spelled out: a terminal would obey them, and XML forbids them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def amount(number: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, as in 8.18 GFLOP."""
    prefixes = ["", "k", "M", "G", "T", "P"]
    while number >= 999.5 and len(prefixes) > 1:
        number /= 1000
        del prefixes[0]
    return f"{number:.3g} {prefixes[0]}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(part: float | None, whole: float) -> str:
    return f"{part / whole:.1%}" if part and whole else ""


def dimension_text(dimension: Dimension) -> str:
    high = "" if dimension.max is None else dimension.max
    return f"{dimension.name}: {dimension.min}..{high}, typically {dimension.typical}"


def tensor_text(tensor: Tensor) -> str:
    shape = "of unknown shape" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"
    return f"{tensor.name}: {tensor.dtype} {shape}" if tensor.dtype else f"{tensor.name}: {shape}"
