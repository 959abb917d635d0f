"""The number of rows of a chain, where that is known without reading them."""

from typing import Any

from .inlet import ShardsIterable, nodes_below
from .steps import kind_of

# These give as many rows as the nodes below them, unless they work on batches.
_KEEP_COUNT = {
    "Align",
    "BufferShuffledExamplesIterable",
    "Cast",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "Rename",
    "Run",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def row_count(node: Any) -> int | None:
    if isinstance(node, ShardsIterable):
        stream = node.stream
        return None if node.skips and not stream.refills else stream.row_count
    counts = list(map(row_count, nodes_below(node)))
    if None in counts or getattr(node, "batched", False) or getattr(node, "drop_last_batch", False):
        return None
    count = sum(filter(None, counts))
    if kind_of(node) == "StepExamplesIterable":
        return len(range(node.offset, count, node.step))
    return count if kind_of(node) in _KEEP_COUNT else None
