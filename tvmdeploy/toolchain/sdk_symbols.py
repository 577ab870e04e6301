"""Giving the static library's inner symbols names that no application uses.

The library brings its own parts of libc++, whose names are also those of the application's C++
runtime. zig has no objcopy that renames symbols.
"""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile

_API_PREFIX = "tvmr_"
_PRIVATE_PREFIX = b"tvmdeploy."
_HIDDEN = 2


def make_private(objects: Sequence[Path]) -> None:
    """Renames, in place, whatever the objects define for each other, except the C API."""
    files = [ELFFile(io.BytesIO(path.read_bytes())) for path in objects]
    names = {name for file in files for name in _shared_names(file)}
    private = {name for name in names if name and not name.startswith(_API_PREFIX)}
    for path, file in zip(objects, files, strict=True):
        path.write_bytes(_renamed(file, bytearray(path.read_bytes()), private))


def _shared_names(file: ELFFile) -> Iterator[str]:
    for table in file.iter_sections("SHT_SYMTAB"):
        symbols = list(table.iter_symbols())  # type: ignore[attr-defined]
        for symbol in symbols:
            if symbol["st_info"]["bind"] != "STB_LOCAL" and symbol["st_shndx"] != "SHN_UNDEF":
                yield symbol.name
        # The linker keeps one group of each name, even if that name is a local symbol.
        for group in file.iter_sections("SHT_GROUP"):
            yield symbols[group["sh_info"]].name


def _renamed(file: ELFFile, content: bytearray, private: set[str]) -> bytearray:
    """The string table grows, so it moves to the end of the file."""
    other_at, place_at, place_format = (5, 24, "<QQ") if file.elfclass == 64 else (13, 16, "<II")
    for table in file.iter_sections("SHT_SYMTAB"):
        strings = bytearray(file.get_section(table["sh_link"]).data())
        for index, symbol in enumerate(table.iter_symbols()):  # type: ignore[attr-defined]
            if symbol.name in private:
                entry = table["sh_offset"] + index * table["sh_entsize"]
                struct.pack_into("<I", content, entry, len(strings))
                content[entry + other_at] = content[entry + other_at] & ~3 | _HIDDEN
                strings += _PRIVATE_PREFIX + symbol.name.encode() + b"\0"
        header = file["e_shoff"] + table["sh_link"] * file["e_shentsize"]
        struct.pack_into(place_format, content, header + place_at, len(content), len(strings))
        content += strings
    return content
