"""Rows in another order, without the copy of all chunks that Arrow's `take` begins with."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from .._tar.buffers import Ints, runs_of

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


def take_scattered(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """`column.take(rows)` as one array, for a few rows of a large column."""
    if not len(rows):
        return pa.nulls(0, column.type)
    chunks, order = column.chunks, rows.argsort()
    starts, ascending = np.cumsum([0, *map(len, chunks)]), rows[order]
    homes = starts.searchsorted(ascending, "right") - 1
    pieces = [
        chunks[homes[run.start]].take(ascending[run] - starts[homes[run.start]])
        for run in runs_of(homes)
    ]
    return pa.concat_arrays(pieces).take(order.argsort())
