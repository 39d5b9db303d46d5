"""Reads the 64-bit ELF objects that LLVM emits."""

import struct
from typing import NamedTuple

WRITTEN, ALLOCATED = 1, 2  # flags of a section
SYMBOLS, RELOCATIONS, ZEROS = 2, 4, 8  # kinds of sections
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")


class Section(NamedTuple):
    kind: int
    flags: int
    content: bytes
    link: int  # for symbols, the number of the section with their names
    target: int  # for relocations, that of the section which they change
    alignment: int


class Symbol(NamedTuple):
    name: str
    section: int  # 0 if the object does not define it
    offset: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


def sections(code: bytes) -> list[Section]:
    start, count = struct.unpack_from("<40xQ12xH", code)
    headers = _SECTION.iter_unpack(code[start : start + count * _SECTION.size])
    return [
        Section(kind, flags, bytes(size) if kind == ZEROS else code[at : at + size], *others)
        for kind, flags, at, size, *others in headers
    ]


def symbols(every: list[Section]) -> list[Symbol]:
    table = next(section for section in every if section.kind == SYMBOLS)
    names = every[table.link].content
    return [
        Symbol(names[at : names.index(0, at)].decode(), section, offset)
        for at, section, offset in _SYMBOL.iter_unpack(table.content)
    ]


def relocations(section: Section) -> list[Relocation]:
    return list(map(Relocation._make, _RELOCATION.iter_unpack(section.content)))
