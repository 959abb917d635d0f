"""A global shuffle in bounded memory.

Each sample draws a 64-bit number from the seed and its position, and the samples are sorted by
these draws. So the order is `permutation(count, seed)`, whatever the sizes of samples or of memory.
What does not fit in memory is dealt into spills by the leading bits of the draws, and each spill is
then sorted in the same way.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from .._order.random import draws
from .._tar.buffers import gather, ranges_of
from .._tar.members import Members
from .._tar.packing import Contents
from .._tar.samples import Samples
from .spill import Spill

MEMORY = 32 << 20
BITS_PER_PASS = 6


def shuffled(contents: Iterable[Contents], seed: int, scratch: Path) -> Iterator[Contents]:
    """About `MEMORY` bytes of samples are sorted at a time, in a few times that much heap."""
    return map(_as_contents, _sorted(_as_tables(contents, seed), scratch, 0))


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


def _as_tables(contents: Iterable[Contents], seed: int) -> Iterator[pa.Table]:
    """A row for each sample, with a list of its members."""
    done = 0
    for samples, data in chain.from_iterable(map(Contents.in_slices, contents)):
        members = samples.members
        fields = pa.array(samples.fields, pa.string()).take(samples.field)
        attributes = [members.names, fields, gather(data, members.offset, members.size)]
        structs = pa.StructArray.from_arrays(attributes, ["name", "field", "data"])
        lists = pa.LargeListArray.from_arrays(samples.bounds, structs)
        drawn = draws(done, done + len(samples), seed)
        yield pa.table({"draw": drawn, "key": samples.keys, "members": lists})
        done += len(samples)


def _as_contents(table: pa.Table) -> Contents:
    keys, lists = (table[name].chunk(0) for name in ("key", "members"))
    names, fields, bodies = lists.flatten().flatten()
    data, start, end = ranges_of(bodies)
    members = Members.of_files(names, start, end - start)
    fields = fields.dictionary_encode()
    field, bounds = fields.indices.to_numpy(), lists.offsets.to_numpy()
    return Contents(Samples(members, field, fields.dictionary.to_pylist(), keys, bounds), data)
