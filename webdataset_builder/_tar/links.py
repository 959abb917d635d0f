"""Gives each link the data of the member it names. Only members of the same tar can be named."""

import posixpath
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from .buffers import Mask
from .members import FILE, HARD_LINK, SYMBOLIC_LINK, Members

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
