"""Giving the static library's inner symbols names that no application uses.

The library brings its own parts of libc++, whose names are also those of the application's C++
runtime. zig has no objcopy that renames symbols.
"""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

_API_PREFIX = "tvmr_"
_PRIVATE_PREFIX = b"tvmdeploy."
_HIDDEN = 2
_WEAK = 2


def make_private(objects: Sequence[Path], *, has_cxx_runtime: bool) -> None:
    """Renames, in place, whatever the objects define for each other, except the C API.

    Unreachable parts of their own C++ runtime name other parts that were left out. Those names
    become weak, since the application's linker may not discard dead code.
    """
    files = [_Object(path) for path in objects]
    names = {name for file in files for name in file.shared_names()}
    private = {name for name in names if name and not name.startswith(_API_PREFIX)}
    imports = {s.name for file in files for s in file.symbols if s["st_shndx"] == "SHN_UNDEF"}
    absent = {name for name in imports - private if has_cxx_runtime and name.startswith("_Z")}
    for file in files:
        file.rename(private | absent, weak=absent)


class _Object:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = ELFFile(io.BytesIO(path.read_bytes()))
        table = self._file.get_section_by_name(".symtab")
        assert isinstance(table, SymbolTableSection)
        self._table = table
        self.symbols = list(table.iter_symbols())

    def shared_names(self) -> Iterator[str]:
        for symbol in self.symbols:
            if symbol["st_info"]["bind"] != "STB_LOCAL" and symbol["st_shndx"] != "SHN_UNDEF":
                yield symbol.name
        # The linker keeps one group of each name, even if that name is a local symbol.
        for group in self._file.iter_sections("SHT_GROUP"):
            yield self.symbols[group["sh_info"]].name

    def rename(self, names: set[str], weak: set[str]) -> None:
        """The string table grows, so it moves to the end of the file."""
        file, table, content = self._file, self._table, bytearray(self._path.read_bytes())
        info_at, place_at, place_format = (4, 24, "<QQ") if file.elfclass == 64 else (12, 16, "<II")
        strings = bytearray(file.get_section(table["sh_link"]).data())
        for index, symbol in enumerate(self.symbols):
            if symbol.name not in names:
                continue
            entry = table["sh_offset"] + index * table["sh_entsize"]
            struct.pack_into("<I", content, entry, len(strings))
            strings += _PRIVATE_PREFIX + symbol.name.encode() + b"\0"
            info, other = entry + info_at, entry + info_at + 1
            content[other] = content[other] & ~3 | _HIDDEN
            if symbol.name in weak:
                content[info] = content[info] & 0xF | _WEAK << 4
        header = file["e_shoff"] + table["sh_link"] * file["e_shentsize"]
        struct.pack_into(place_format, content, header + place_at, len(content), len(strings))
        self._path.write_bytes(content + strings)
