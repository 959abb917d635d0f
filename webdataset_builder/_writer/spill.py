"""Tables that wait on disk."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

# The disk space of a spill is given back one file at a time.
FILE_SIZE = 64 << 20


class Spill:
    """Each table is an Arrow stream of its own, so their columns may differ."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._paths: list[Path] = []

    def add(self, table: pa.Table) -> None:
        if not self._paths or self._paths[-1].stat().st_size >= FILE_SIZE:
            self._paths.append(self._scratch / secrets.token_hex(16))
        with self._paths[-1].open("ab") as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __iter__(self) -> Iterator[pa.Table]:
        for path in self._paths:
            yield from _tables_in(path)

    def drain(self) -> Iterator[pa.Table]:
        """The tables for the last time: each file is deleted once it has been read."""
        for path in self._paths:
            yield from _tables_in(path)
            with suppress(PermissionError):  # Windows keeps a file for as long as it is mapped.
                path.unlink()


def _tables_in(path: Path) -> Iterator[pa.Table]:
    with pa.memory_map(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()
