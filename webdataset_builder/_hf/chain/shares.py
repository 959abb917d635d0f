"""The chain that one pass reads: in the order of its epoch, and cut for its rank and its worker.

`datasets` divides a chain by whole shards. One whose samples are all counted is divided here, into
equal shares for ranks and whole batches for workers.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..._errors import logger
from ..._order.epoch import ROUND, Cut, Division
from ..._stream.stream import Stream
from .. import internals
from ..features.base import leaves
from .inlet import ShardsIterable, inlets_of, nodes_below, nodes_of, over, with_inlets, with_streams
from .parts import (
    CONCATENATION,
    FILTERS,
    REORDERING,
    ROW_BY_ROW,
    SKIP,
    TAKE,
    Whole,
    by_count,
    holds_out,
    is_endless,
    resolved,
)
from .steps import kind_of

Worker = tuple[int, int]
"""Its number, and the number of workers."""
Finish = Callable[[Any, Any, int], Any]
"""Has `datasets` order a chain for an epoch, split it as `split_dataset_by_node` asked, and add the
node that formats. Takes the chain, the split and the epoch."""


def for_pass(chain: Any, epoch: int, nodes: Any, worker: Worker | None, finish: Finish) -> Any:
    """`nodes` is what `split_dataset_by_node` asked for. None comes back for an idle worker."""
    has_counts = is_counted(chain)
    if nodes and has_counts:
        chain, nodes = for_rank(chain, nodes.rank, nodes.world_size), None
    if nodes or worker or _would_count_other_rows(chain, epoch):
        chain = resolved(chain, everywhere=not nodes)
    if worker and has_counts:
        chain = _for_worker(chain, *worker)
    if _is_in_step(chain):
        chain = with_inlets(chain, lambda inlet: inlet.over(inlet.stream, is_in_step=True))
    if epoch:
        with suppress(internals.find("iterable_dataset:DataSourcesShufflingDisallowed")):
            chain = chain.shuffle_data_sources(np.random.default_rng(epoch))
        chain = _reseeded(chain, epoch, is_epoch=True)
    chain = finish(chain, nodes, 0)
    if worker and not has_counts:
        chain = _by_shards(resolved(chain), *worker)
    return _reseeded(chain, worker[0], is_epoch=False) if worker and chain else chain


def in_first_order(
    chain: Any, epoch: int, nodes: Any, worker: Worker | None, finish: Finish
) -> Any:
    """`for_pass` for version 1 of the order, in which `datasets` does all the dividing."""
    chain = finish(with_streams(chain, Stream.in_first_order), nodes, epoch)
    if worker and (chain := _by_shards(chain, *worker)):
        return internals.find("iterable_dataset:shift_ex_examples_rngs")(chain, worker[0])
    return chain


def is_counted(chain: Any) -> bool:
    def allows(node: Any) -> bool:
        if nodes_below(node):
            # Datasets that lie side by side cannot be cut each by itself.
            return not kind_of(node).startswith("Horizontally")
        return isinstance(node, ShardsIterable) and node.stream.options.is_planned

    return all(map(allows, nodes_of(chain))) and not is_stored(chain)


def is_stored(chain: Any) -> bool:
    """`push_to_hub` calls `shard` to make files, which are no ranks and must get no padding."""
    return any(getattr(node, "is_stored", False) for node in nodes_of(chain))


def row_count(node: Any) -> int | None:
    """The number of rows, where that is known without reading them."""
    if isinstance(node, ShardsIterable):
        return node.stream.row_count
    if kind_of(node) in (TAKE, SKIP):
        return row_count(part) if (part := by_count(node)) else None
    counts = list(map(row_count, nodes_below(node)))
    if None in counts or getattr(node, "batched", False) or getattr(node, "drop_last_batch", False):
        return None
    return sum(filter(None, counts)) if kind_of(node) in ROW_BY_ROW | REORDERING else None


class GatheredLength(int):
    """The rows of all ranks, as Accelerate needs them to cut the padding off what it gathers.

    Of the last step it keeps `length % batch_size` rows, though that step has a batch of each rank.
    A plain number would therefore lose rows.
    """

    _ranks: int
    _own: int

    @staticmethod
    def of(chain: Any, own: int) -> "GatheredLength":
        stream = next(inlets_of(chain)).stream
        ranks = stream.division.world_size
        is_padding_last = by_count(chain) and not stream.options.bucket_by
        is_padded = (
            is_padding_last and stream.division.remainder == "pad" and not stream.division.cuts
        )
        length = GatheredLength(stream.total or 0 if is_padded else own * ranks)
        length._ranks, length._own = ranks, own
        return length

    def __mod__(self, batch_size: int) -> int:
        last_batch = self._own % batch_size or batch_size
        return self._ranks * last_batch - min(self._ranks * self._own - self, last_batch)


# Ranks


def for_rank(chain: Any, rank: int, world_size: int) -> Any:
    def divided(node: Any) -> Any:
        if isinstance(node, ShardsIterable):
            return node.over(node.stream.for_rank(rank, world_size))
        if isinstance(node, Whole):
            return node.every(world_size, rank)
        node = over(node, list(map(divided, nodes_below(node))))
        if getattr(node, "split_when_sharding", False):
            node.n = Division(rank, world_size).size(node.n)
        return node

    if not 0 <= rank < world_size:
        raise ValueError(f"There is no share {rank} among {world_size}, which count from 0")
    return divided(resolved(chain, everywhere=False)) if world_size > 1 else chain


def refuse_second_split(chain: Any, splitter: str, is_split_by_node: bool = False) -> None:
    streams = [inlet.stream for inlet in inlets_of(chain)]
    if any(stream.options.world_size > 1 for stream in streams):
        first = "`rank` and `world_size`"
    elif is_split_by_node:
        first = "`split_dataset_by_node`"
    elif any(stream.ranks.world_size > 1 for stream in streams):
        first = "the first `shard`"
    else:
        return
    raise ValueError(
        f"The stream is already one rank's share, and {splitter} would split it again, so that "
        f"many samples were never seen. Remove {first}."
    )


def refuse_split_by_accelerate(dataset: Any, chain: Any, is_split_by_node: bool) -> None:
    """Accelerate's loader calls `set_epoch` as it starts, and is then the active one."""
    if "accelerate" not in sys.modules:
        return
    from accelerate.data_loader import DataLoaderDispatcher
    from accelerate.state import GradientState, PartialState

    loader = GradientState().active_dataloader
    read = getattr(loader, "dataset", None)
    is_wrapped = getattr(read, "dataset", None) is dataset
    # Any other loader has called `shard`, which was the first split or has raised already.
    splits = is_split_by_node or issubclass(type(loader), DataLoaderDispatcher)
    if (is_wrapped or (read is dataset and splits)) and PartialState().num_processes > 1:
        refuse_second_split(chain, "Accelerate or Trainer", is_split_by_node)


def _is_in_step(chain: Any) -> bool:
    """Whether all ranks have read equally many samples whenever they have had equally many rows."""

    def may_drop(node: Any) -> bool:
        function = getattr(getattr(node, "function", None), "__module__", None) or ""
        is_users_batch = getattr(node, "batched", False) and not function.startswith("datasets.")
        is_sifted = isinstance(node, ShardsIterable) and node.stream.held_out
        return bool(is_users_batch or is_sifted or kind_of(node) in FILTERS)

    return not any(map(may_drop, nodes_of(chain)))


# Buckets


def refuse_broken_buckets(chain: Any, features: Any) -> None:
    """With a list of sizes, rows collate only in the batches that `bucket_by` made."""
    declared = [features, *(node.features for node in nodes_of(chain))]
    if any(getattr(leaf, "has_sizes", False) for each in declared for leaf in leaves(each)):
        for node in nodes_of(chain):
            sizes = {size for below in nodes_below(node) for size in _bucket_sizes(below)}
            if step := next(filter(None, (_breaking_step(node, size) for size in sizes)), None):
                raise ValueError(
                    f"{step} breaks up the batches of `bucket_by`, so that images of different "
                    "sizes would meet in one. Call `.batch(batch_size)` before it, use the "
                    "options `filters`, `shuffle` and `repeat`, or cast to a single size."
                )


def _bucket_sizes(node: Any) -> list[int]:
    """The batch sizes of the bucketed streams whose rows are still single."""
    if isinstance(node, ShardsIterable):
        return [node.stream.options.batch_size or 1] if node.stream.options.bucket_by else []
    is_batched = kind_of(node) == "Fold" or getattr(node, "batched", False)
    return [] if is_batched else [n for below in nodes_below(node) for n in _bucket_sizes(below)]


def _breaking_step(node: Any, batch_size: int) -> str | None:
    kind = kind_of(node)
    if kind == SKIP:
        return "`skip`" if node.n % batch_size else None
    if kind in (CONCATENATION, "RepeatExamplesIterable"):
        is_short = any((row_count(below) or 0) % batch_size for below in nodes_below(node))
        return "A short batch before the end of `concatenate_datasets` or `repeat`" * is_short
    if kind in FILTERS or kind in REORDERING:
        return "`filter`" if kind in FILTERS else "The method `shuffle`"
    return "Interleaving rows" if hasattr(node, "stopping_strategy") else None


# Workers


def _for_worker(chain: Any, number: int, count: int) -> Any:
    # Unequal shares would tilt a mixture, and an endless loader would favour the smaller ones.
    is_mixture = any(hasattr(node, "stopping_strategy") for node in nodes_of(chain))

    def divided(node: Any, is_repeated: bool) -> Any:
        is_repeated = is_repeated or is_endless(node)
        if isinstance(node, ShardsIterable):
            unit = node.stream.options.batch_size or (1 if is_mixture else ROUND)
            return node.over(node.stream.cut(Cut(number, count, 1 if is_repeated else unit)))
        if isinstance(node, Whole):
            return node.every(count, number)
        node = over(node, [divided(below, is_repeated) for below in nodes_below(node)])
        if kind_of(node) in (TAKE, SKIP):
            unit = next(inlets_of(node)).stream.options.batch_size or ROUND
            node.n = len(range(*Cut(number, count, unit).bounds(node.n)))
        return node

    return divided(chain, False)


def _by_shards(chain: Any, number: int, count: int) -> Any:
    if number == chain.num_shards:
        logger.warning(
            "%d of the %d workers have no shard to read. With the option `shuffle` or "
            "`batch_size`, any number of workers can share the shards.",
            *(count - number, count),
        )
    is_idle = number >= chain.num_shards
    return None if is_idle else chain.shard_data_sources(count, number, contiguous=False)


# Epochs


def _would_count_other_rows(chain: Any, epoch: int) -> bool:
    """Whether `take` and `skip` need replacing even for one reader."""

    def is_reason(node: Any) -> bool:
        if not isinstance(node, ShardsIterable):
            return bool(epoch) and kind_of(node) in REORDERING
        stream, total = node.stream, node.stream.total or 0
        is_padded = stream.division.remainder == "pad" and total % stream.division.world_size
        return bool((epoch and stream.options.shuffle) or stream.options.bucket_by or is_padded)

    return any(map(is_reason, nodes_of(chain)))


def _reseeded(node: Any, value: int, is_epoch: bool) -> Any:
    """Gives each random node another seed, except below a node that counts the rows."""
    if holds_out(node):
        return node
    if isinstance(node, ShardsIterable):
        follows = is_epoch and not node.is_pinned
        return node.over(replace(node.stream, epoch=value)) if follows else node
    node = over(node, [_reseeded(below, value, is_epoch) for below in nodes_below(node)])
    return node.shift_rngs(value) if hasattr(node, "shift_rngs") else node
