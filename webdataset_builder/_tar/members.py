"""The table of a tar's members, one array per attribute, and what their links lead to."""

import posixpath
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from .buffers import Ints, Mask

BLOCK = 512

Size = TypeVar("Size", int, Ints)

FILE, DIRECTORY, HARD_LINK, SYMBOLIC_LINK, SPARSE, SPECIAL = range(6)


class Member(NamedTuple):
    name: bytes
    start: int
    """Where its first header lies, extended headers included. -1 if an index does not say."""
    offset: int
    """Where its data lies."""
    size: int
    kind: int = FILE
    link: bytes = b""


@dataclass(frozen=True)
class Members:
    names: pa.LargeBinaryArray
    start: Ints
    offset: Ints
    size: Ints
    kind: Ints
    links: dict[int, bytes] = field(default_factory=dict)
    """Link targets, by the link's `start`."""

    @staticmethod
    def of(members: Sequence[Member]) -> "Members":
        numbers = np.array([member[1:5] for member in members], np.int64).reshape(-1, 4)
        start, offset, size, kind = np.ascontiguousarray(numbers.T)
        names = pa.array([member.name for member in members], pa.large_binary())
        links = {member.start: member.link for member in members if member.link}
        return Members(names, start, offset, size, kind.astype(np.uint8), links)

    @staticmethod
    def of_files(names: pa.LargeBinaryArray, offset: Ints, size: Ints) -> "Members":
        """Regular files, of which only the place of the data is known."""
        count = len(names)
        return Members(names, np.full(count, -1), offset, size, np.full(count, FILE, np.uint8))

    @staticmethod
    def join(tables: Sequence["Members"]) -> "Members":
        tables = [table for table in tables if len(table)]
        if len(tables) < 2:
            return tables[0] if tables else NO_MEMBERS
        return Members(
            pa.concat_arrays([table.names for table in tables]),
            np.concatenate([table.start for table in tables]),
            np.concatenate([table.offset for table in tables]),
            np.concatenate([table.size for table in tables]),
            np.concatenate([table.kind for table in tables]),
            {start: link for table in tables for start, link in table.links.items()},
        )

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, rows: Ints | slice) -> "Members":
        names = self.names[rows] if isinstance(rows, slice) else self.names.take(rows)
        numbers = self.start[rows], self.offset[rows], self.size[rows], self.kind[rows]
        return Members(names, *numbers, self.links)

    def name(self, row: int) -> str:
        return name_text(self.names[row].as_py())

    @property
    def end(self) -> Ints:
        """Where each member's padding ends, and the next header begins."""
        return self.offset + padded(self.size)


NO_MEMBERS = Members.of([])


def padded(size: Size) -> Size:
    """Rounded up to whole blocks."""
    return -(-size // BLOCK) * BLOCK


def name_text(name: bytes) -> str:
    r"""A name as text. One that is not UTF-8 gets `\xNN` escapes, and its backslashes doubled."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.replace(b"\\", b"\\\\").decode(errors="backslashreplace")


def names_text(names: pa.LargeBinaryArray) -> pa.StringArray:
    try:
        return names.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([name_text(name) for name in names.to_pylist()], pa.string())


# Links. Only members of the same tar can be named.

MAX_LINK_DEPTH = 32


def is_link(members: Members) -> Mask:
    found: Mask = (members.kind == HARD_LINK) | (members.kind == SYMBOLIC_LINK)
    return found


def resolve_links(members: Members, tar_size: int) -> Members:
    """A link that reaches a whole file becomes that file under its own name; others stay links."""
    if not members.links:
        return members
    names = members.names.to_pylist()
    rows_by_name: dict[bytes, list[int]] = {}
    for row, name in enumerate(names):
        rows_by_name.setdefault(posixpath.normpath(name), []).append(row)

    def follow(row: int) -> int | None:
        link = members.links.get(int(members.start[row]), b"")
        if members.kind[row] == SYMBOLIC_LINK:
            link = posixpath.join(posixpath.dirname(names[row]), link)
        rows = rows_by_name.get(posixpath.normpath(link), [])
        # A name can recur. A hard link means the member that had it when the link was written.
        count = bisect_left(rows, row) if members.kind[row] == HARD_LINK else len(rows)
        return rows[count - 1] if count else None

    links = is_link(members)
    is_whole_file = (members.kind == FILE) & (members.offset + members.size <= tar_size)
    offset, size, kind = members.offset.copy(), members.size.copy(), members.kind.copy()
    for row in np.flatnonzero(links).tolist():
        target: int | None = row
        for _ in range(MAX_LINK_DEPTH):
            if target is None or not links[target]:
                break
            target = follow(target)
        if target is not None and is_whole_file[target]:
            offset[row], size[row], kind[row] = members.offset[target], members.size[target], FILE
    return replace(members, offset=offset, size=size, kind=kind)
