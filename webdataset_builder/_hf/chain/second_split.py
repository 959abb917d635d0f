"""Notices when a stream that is one rank's share is split among the ranks once more."""

import sys
import warnings
from typing import Any

from .inlet import inlets_of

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
