"""Kernel parameters, packed by name from their one declaration: the struct in the kernel's source.

`struct_named("DecodeArgs")(batch=4, ...)` takes exactly the members that the struct declares. The layout is worked out
here, and `assertions` has the compiler confirm every offset. Data members must come before a struct's methods.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import compiler

POINTER, TENSOR_MAP = "Q", "128s"
"""Format codes. A pointer member takes an `Array`, and a TensorMap one a `tensor_maps.TensorMap`. Both take None."""
_SCALARS = {"int": "i", "u32": "I", "i64": "q", "float": "f", "double": "d"}
_COMMENT = re.compile(r"//.*")
_STRUCT = re.compile(r"(?ms)^struct (\w+)(?: : (\w+))? \{\n(.*?)^\};")
_ENUM = re.compile(r"enum (\w+) : (\w+) \{[^}]*\};")
_MEMBERS = re.compile(r"\s*(?:const )?(\w+)([\w\s,*\[\]]+);")
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)(?:\[(\d+)\])?\s*")
_KERNEL = re.compile(r"\b(\w+)\((const __grid_constant__ [^)]*)\)")


class Leaf(NamedTuple):
    """A member that is no struct, however deeply it is nested."""

    path: str
    offset: int
    code: str


class Member(NamedTuple):
    name: str
    offset: int
    kind: str | Struct
    """A format code, or a nested struct."""
    length: int | None
    """If it is an array."""


class Value(NamedTuple):
    """A struct's contents, with one item for each leaf."""

    struct: Struct
    items: list[Any]


def _size_and_alignment(kind: str | Struct) -> tuple[int, int]:
    if isinstance(kind, Struct):
        return kind.size, kind.alignment
    return struct.calcsize(kind), 64 if kind == TENSOR_MAP else struct.calcsize(kind)


class Struct:
    def __init__(self, name: str, members: Mapping[str, tuple[str | Struct, int | None]]) -> None:
        self.name, self.size, self.alignment = name, 0, 1
        self.members: list[Member] = []
        for member, (kind, count) in members.items():
            size, alignment = _size_and_alignment(kind)
            offset = -(-self.size // alignment) * alignment
            self.members.append(Member(member, offset, kind, count))
            self.size, self.alignment = offset + size * (count or 1), max(self.alignment, alignment)
        self.size = -(-self.size // self.alignment) * self.alignment
        self.leaves = [leaf for member in self.members for leaf in _leaves(member)]
        self.zeros = [None if leaf.code in (POINTER, TENSOR_MAP) else 0 for leaf in self.leaves]
        self.pointers, self.tensor_maps = (
            [index for index, leaf in enumerate(self.leaves) if leaf.code == code] for code in (POINTER, TENSOR_MAP)
        )
        self._names = members.keys()

    @functools.cached_property
    def format(self) -> str:
        """For the `struct` module, with the padding spelled out."""
        ends = [leaf.offset for leaf in self.leaves[1:]] + [self.size]
        gaps = (end - leaf.offset - struct.calcsize(leaf.code) for leaf, end in zip(self.leaves, ends, strict=True))
        return "=" + "".join(f"{leaf.code}{gap}x" for leaf, gap in zip(self.leaves, gaps, strict=True))

    def __call__(self, **given: Any) -> Value:
        """A nested struct takes its own Value, or None for zeros. An array takes a sequence."""
        if given.keys() != self._names:
            missing, unknown = sorted(self._names - given.keys()), sorted(given.keys() - self._names)
            raise TypeError(f"{self.name}: members {missing} are missing, and {unknown} are not declared")
        items: list[Any] = []
        for name, _, kind, count in self.members:
            values = given[name] if count else (given[name],)
            if count and len(values) != count:
                raise TypeError(f"{self.name}.{name}: expected {count} elements, got {len(values)}")
            if isinstance(kind, str):
                items += values
                continue
            for value in values:
                if value is not None and getattr(value, "struct", None) is not kind:
                    raise TypeError(f"{self.name}.{name}: expected a {kind.name}, got {value!r}")
                items += kind.zeros if value is None else value.items
        return Value(self, items)

    def __repr__(self) -> str:
        return f"<struct {self.name}>"


def _leaves(member: Member) -> Iterator[Leaf]:
    size, _ = _size_and_alignment(member.kind)
    for index in range(member.length or 1):
        path, offset = f"{member.name}[{index}]" if member.length else member.name, member.offset + index * size
        if isinstance(member.kind, str):
            yield Leaf(path, offset, member.kind)
        else:
            yield from (Leaf(f"{path}.{each.path}", offset + each.offset, each.code) for each in member.kind.leaves)


@functools.cache
def _declarations(root: Path) -> list[tuple[str, str, str]]:
    """The name, base and body of every struct at the top level of a source."""
    return _STRUCT.findall("\n".join(path.read_text(encoding="utf-8") for path in root.glob("*/*.cu*")))


@functools.cache
def struct_named(name: str) -> Struct:
    found = [(base, body) for each, base, body in _declarations(compiler.SOURCES) if each == name]
    if len(found) != 1:
        raise LookupError(f"expected one struct {name} in {compiler.SOURCES}, found {len(found)}")
    ((base, body),) = found
    if base:  # it may add methods, and the assertions refuse more
        return struct_named(base)
    body, members, position = _COMMENT.sub("", body), {}, 0
    codes = _SCALARS | {enum: _SCALARS[kind] for enum, kind in _ENUM.findall(body)} | {"TensorMap": TENSOR_MAP}
    body = _ENUM.sub("", body)
    while statement := _MEMBERS.match(body, position):
        position, kind = statement.end(), statement[1]
        for star, member, count in _DECLARATOR.findall(statement[2]):
            members[member] = POINTER if star else codes.get(kind) or struct_named(kind), int(count) if count else None
    return Struct(name, members)


@functools.cache
def signatures(root: Path, file: str) -> dict[str, Struct]:
    """The parameters of each kernel that a file defines, as the members of a struct."""
    return {
        kernel: Struct(kernel, {each.split()[-1]: (struct_named(each.split()[-2]), None) for each in listed.split(",")})
        for kernel, listed in _KERNEL.findall(compiler.with_headers(root, file))
    }


def _nested(outer: Struct) -> Iterator[Struct]:
    for member in outer.members:
        if isinstance(member.kind, Struct):
            yield from (member.kind, *_nested(member.kind))


@functools.cache
def assertions(root: Path, file: str) -> str:
    """To follow the file's source, which then compiles only if it has the layouts that were worked out here."""
    lines = ["", '#line 1 "layouts of the kernel parameters"']
    for each in dict.fromkeys(nested for kernel in signatures(root, file).values() for nested in _nested(kernel)):
        lines.append(f"static_assert(sizeof({each.name}) == {each.size});")
        for name, offset, kind, count in each.members:
            member, size = f"(({each.name}*)0)->{name}", _size_and_alignment(kind)[0] * (count or 1)
            # NVRTC has no offsetof without CUDA's headers. This is what they define it as.
            lines.append(f"static_assert(__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size});")
    return "\n".join(lines)
