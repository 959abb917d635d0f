"""Rows of a table in another order, by whichever of two ways copies less."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from .._tar.buffers import Ints

# Arrow's `take` first joins all chunks, and moves the numbers of an array one by one.
SMALLEST_SLICED_ROW = 16 << 10
LARGEST_JOINED = 1 << 30


def take_each(table: pa.Table, groups: Iterable[Ints]) -> Iterator[pa.Table]:
    """`table.take(rows)` for each group of rows. No result keeps `table` alive."""
    if table.nbytes < min(SMALLEST_SLICED_ROW * len(table), LARGEST_JOINED):
        yield from map(table.combine_chunks().take, groups)
        return
    rows = table.to_batches(max_chunksize=1)
    for group in groups:
        yield pa.Table.from_batches([pa.concat_batches([rows[row] for row in group.tolist()])])
