"""How many rows a chain has, and how it is divided among ranks and workers."""

import sys
import warnings
from typing import Any

from .inlet import ShardsIterable, inlets_of, nodes_below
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


_ALREADY_SPLIT = "The stream is already one rank's share, through `rank` and `world_size`"


def refuse_split_by_node(chain: Any) -> None:
    if _is_ranked(chain):
        raise ValueError(f"{_ALREADY_SPLIT}. Remove either those options or split_dataset_by_node.")


def warn_of_shard(chain: Any) -> None:
    if _is_ranked(chain):
        _warn("`shard`, which Accelerate and Trainer call, keeps only a part of it")


def warn_of_accelerate(dataset: Any) -> None:
    """Accelerate's loader calls `set_epoch` as it starts, and is then the active one."""
    if "accelerate" not in sys.modules or not _is_ranked(dataset._ex_iterable):
        return
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    from accelerate.state import GradientState

    loader = GradientState().active_dataloader
    read = getattr(loader, "dataset", None)
    if isinstance(read, IterableDatasetShard) and read.dataset is dataset:
        _warn("Accelerate keeps only a part of it in each process")
    is_dispatched = isinstance(loader, DataLoaderDispatcher) and loader.state.num_processes > 1
    if is_dispatched and read is dataset:
        _warn("Accelerate reads only the first rank's, and deals that out to all")


def _is_ranked(chain: Any) -> bool:
    return any(inlet.stream.division.world_size > 1 for inlet in inlets_of(chain))


def _warn(cause: str) -> None:
    warnings.warn(
        f"{_ALREADY_SPLIT}, and {cause}: many samples are never seen. Remove `rank` and "
        "`world_size`, and keep `shuffle`.",
        stacklevel=4,
    )
