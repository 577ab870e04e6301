"""AArch64's vector multiply-adds: counting them, and leaving them out of an emulated run.

qemu spends most of its time on them. A *hollow* library has a prefetch in the place of each, which
does nothing and whose operand tells the original. It takes the same branches unless those depend
on the sums.
"""

import io
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from elftools.elf.elffile import ELFFile

# Each family's encodings, as a mask and a value: on whole vectors, and by element.
_FAMILIES = {
    "fp32": [(0xBF20FC00, 0x0E20CC00), (0xBF80B400, 0x0F801000)],
    "fp16": [(0xBF60FC00, 0x0E400C00), (0xBFC0B400, 0x0F001000)],
    "fp16fml": [
        *[(0xBF60FC00, 0x0E20EC00), (0xBF60FC00, 0x2E20CC00)],
        *[(0xBFC0B400, 0x0F800000), (0xBFC0B400, 0x2F808000)],
    ],
    "dotprod": [(0x9FE0FC00, 0x0E809400), (0x9FC0F400, 0x0F80E000)],
    "i8mm": [(0xDFE0F400, 0x4E80A400), (0xBFE0FC00, 0x0E809C00), (0xBF40F400, 0x0F00F000)],
}
# PRFM with a literal, which compilers do not emit. Its lower 24 bits are free.
_PREFETCH, _OPERAND = 0xD8000000, 0xFFFFFF


def _is_in(family: str, words: np.ndarray) -> np.ndarray:
    return np.any([words & mask == value for mask, value in _FAMILIES[family]], axis=0)


def count_products(runs: Mapping[bytes, int]) -> Counter[str]:
    """The executed multiply-add instructions of each family."""
    words = np.frombuffer(b"".join(runs), "<u4")
    weights = np.repeat(list(runs.values()), [len(code) // 4 for code in runs])
    return +Counter({name: int(weights[_is_in(name, words)].sum()) for name in _FAMILIES})


def hollow(libraries: Sequence[bytes]) -> tuple[list[bytes], np.ndarray]:
    """The hollow libraries, and the instructions that their prefetches stand for."""
    copies = [bytearray(library) for library in libraries]
    texts = [_text(copy) for copy in copies]
    places = [np.any([_is_in(name, words) for name in _FAMILIES], axis=0) for words in texts]
    originals = np.unique(np.concatenate([w[p] for w, p in zip(texts, places, strict=True)]))
    for words, is_product in zip(texts, places, strict=True):
        words[is_product] = _PREFETCH | np.searchsorted(originals, words[is_product])
    return [bytes(copy) for copy in copies], originals


def _text(library: bytearray) -> np.ndarray:
    """A view of the instructions."""
    text = ELFFile(io.BytesIO(library)).get_section_by_name(".text")
    size, offset = (text["sh_size"], text["sh_offset"]) if text else (0, 0)
    return np.frombuffer(library, "<u4", size // 4, offset)


def restore(code: bytes, originals: np.ndarray) -> bytes:
    """A block of a hollow library, as it was."""
    words = np.frombuffer(code, "<u4").copy()
    is_stand_in = words >> 24 == _PREFETCH >> 24
    words[is_stand_in] = originals[words[is_stand_in] & _OPERAND]
    return words.tobytes()
