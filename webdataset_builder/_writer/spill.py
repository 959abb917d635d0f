"""Samples that wait on disk: until a split's size is known, or for a shuffle in bounded memory."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from .._order.random import draws
from .._tar.buffers import gather, ranges_of
from .._tar.members import Members
from .._tar.packing import Contents
from .._tar.samples import Samples

# The disk space of a spill is given back one file at a time.
FILE_SIZE = 64 << 20
# About this many bytes of samples are sorted at a time, in a few times that much heap.
MEMORY = 32 << 20
BITS_PER_PASS = 6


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


def spilled(contents: Iterable[Contents], scratch: Path) -> Iterator[Contents]:
    """Copies the samples to disk now, and gives them back when it is iterated."""
    spill = Spill(scratch)
    for table in _as_tables(contents):
        spill.add(table)
    return map(_as_contents, spill.drain())


def shuffled(contents: Iterable[Contents], seed: int, scratch: Path) -> Iterator[Contents]:
    """The samples in the order `permutation(count, seed)`, whatever their sizes.

    Each sample draws a 64-bit number from the seed and its position, and is sorted by that draw.
    What does not fit in memory is dealt into spills by the leading bits of the draws, and each
    spill is then sorted in the same way.
    """
    return map(_as_contents, _sorted(_with_draws(_as_tables(contents), seed), scratch, 0))


def _with_draws(tables: Iterable[pa.Table], seed: int) -> Iterator[pa.Table]:
    done = 0
    for table in tables:
        yield table.append_column("draw", [draws(done, done + len(table), seed)])
        done += len(table)


def _sorted(tables: Iterable[pa.Table], scratch: Path, equal_bits: int) -> Iterator[pa.Table]:
    """The draws of all samples in `tables` agree in their first `equal_bits`."""
    spills = [Spill(scratch) for _ in range(1 << BITS_PER_PASS)]
    for number, (run, is_last) in enumerate(_sorted_runs(tables)):
        if number == 0 and is_last:
            yield run
            return
        homes = run["draw"].to_numpy() << np.uint64(equal_bits) >> np.uint64(64 - BITS_PER_PASS)
        bounds = homes.searchsorted(np.arange(len(spills) + 1, dtype=np.uint64)).tolist()
        for spill, (start, stop) in zip(spills, pairwise(bounds), strict=True):
            if start < stop:
                spill.add(run[start:stop])
        del run
    for spill in spills:
        if spill:
            yield from _sorted(spill.drain(), scratch, equal_bits + BITS_PER_PASS)


def _sorted_runs(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Tables joined up to `MEMORY` bytes and sorted, each with whether it is the last."""
    held: list[pa.Table] = []
    size = 0
    for table in chain(tables, [None]):
        if held and (table is None or size + table.nbytes > MEMORY):
            yield pa.concat_tables(held).sort_by("draw"), table is None
            held, size = [], 0
        if table is not None:
            held.append(table)
            size += table.nbytes


def _as_tables(contents: Iterable[Contents]) -> Iterator[pa.Table]:
    """A row for each sample, with a list of its members."""
    for samples, data in chain.from_iterable(map(Contents.in_slices, contents)):
        members = samples.members
        fields = pa.array(samples.fields, pa.string()).take(samples.field)
        attributes = [members.names, fields, gather(data, members.offset, members.size)]
        structs = pa.StructArray.from_arrays(attributes, ["name", "field", "data"])
        lists = pa.LargeListArray.from_arrays(samples.bounds, structs)
        yield pa.table({"key": samples.keys, "members": lists})


def _as_contents(table: pa.Table) -> Contents:
    keys, lists = (table[name].chunk(0) for name in ("key", "members"))
    names, fields, bodies = lists.flatten().flatten()
    data, start, end = ranges_of(bodies)
    members = Members.of_files(names, start, end - start)
    fields = fields.dictionary_encode()
    field, bounds = fields.indices.to_numpy(), lists.offsets.to_numpy()
    return Contents(Samples(members, field, fields.dictionary.to_pylist(), keys, bounds), data)
