"""`take` and `skip`, so that each gives the same rows in every epoch and on any layout.

Stock's nodes count whatever rows reach them. Under workers or in another order those are other
rows, and a part that was held out is trained on. So before a chain is divided or reordered, each
such node is replaced by the quickest of three things that keep its rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from ..._errors import public_url
from ..._stream.stream import Numbers, names_in
from ..._tar.keys import KEY, URL
from .. import internals
from ..rows.values import Row
from .inlet import ShardsIterable, inlets_of, nodes_below, over, with_inlets, with_streams
from .run import Run
from .steps import KeepingFeatures, Link, Step, kind_of

TAKE, SKIP = "TakeExamplesIterable", "SkipExamplesIterable"
CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"
FILTERS = {"ColumnFilter", "FilteredExamplesIterable"}
REORDERING = {"BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable", CONCATENATION}
_REBATCHING = "RebatchedArrowExamplesIterable"
_DECODING = {"Align", "Cast", "FormattedExamplesIterable"}
_CHANGING_COLUMNS = {"Rename", "WithoutLate", "SelectColumnsIterable"}
# These make one row of each row, unless they work on batches or skip corrupt media.
ROW_BY_ROW = {*_DECODING, *_CHANGING_COLUMNS, _REBATCHING, "MappedExamplesIterable"}
_KEEPING_KEYS = {*_DECODING, *FILTERS, *REORDERING, _REBATCHING, SKIP}


def resolved(node: Any, everywhere: bool = True, is_one_shard: bool = False) -> Any:
    """The chain with its `take` and `skip` nodes replaced, except those of an endless stream.

    Unless `everywhere`, those after `split_dataset_by_node` stay too, as they count a rank's rows.
    """
    kind = kind_of(node)
    if isinstance(node, Whole):
        return Whole(node.ex_iterable, is_one_shard)
    if not (holds_out(node) and (everywhere or node.split_when_sharding)):
        # A concatenation reads each shard of its parts by itself.
        is_one_shard = is_one_shard or kind == CONCATENATION
        return over(node, [resolved(n, everywhere, is_one_shard) for n in nodes_below(node)])
    if chain := by_count(node):
        return chain
    if kind == SKIP and _reads_each_shard_once(node) and (keys := _keys_only(node.ex_iterable)):
        below = resolved(node.ex_iterable, everywhere, is_one_shard)
        return _without(below, keys, node.n) or _whole(node, is_one_shard)
    return _whole(node, is_one_shard)


def holds_out(node: Any) -> bool:
    is_counting = kind_of(node) in (TAKE, SKIP) and any(inlets_of(node))
    return is_counting and not is_endless(node.ex_iterable)


def is_endless(node: Any) -> bool:
    if isinstance(node, ShardsIterable):
        return node.stream.options.repeat
    if kind_of(node) == TAKE:
        return False
    below = list(map(is_endless, nodes_below(node)))
    if getattr(node, "stopping_strategy", None) == "first_exhausted":
        return all(below)
    return any(below) or (kind_of(node) == "RepeatExamplesIterable" and node.num_times is None)


def _maps_rows(node: Any) -> bool:
    """Whether it makes one row of each row, and the same one wherever that row stands."""
    if any(getattr(node, name, False) for name in ("batched", "drop_last_batch", "with_indices")):
        return False
    skips = any(inlet.skips for inlet in inlets_of(node))
    return kind_of(node) in ({*_CHANGING_COLUMNS, _REBATCHING} if skips else ROW_BY_ROW)


# Where the samples are counted, the stream reads just those of the part.


def by_count(node: Any) -> Any:
    """The chain over a stream that does its `take` and `skip`, or None if it cannot."""
    if isinstance(node, ShardsIterable):
        is_known = node.stream.row_count is not None and not (node.skips or node.stream.earlier)
        return node if is_known else None
    is_counting = kind_of(node) in (TAKE, SKIP)
    if not (below := (is_counting or _maps_rows(node)) and by_count(node.ex_iterable)):
        return None
    if not is_counting:
        return over(node, [below])
    first, last = (0, node.n) if kind_of(node) == TAKE else (node.n, None)
    return with_streams(below, lambda stream: stream.rows(first, last))


# Otherwise `skip` finds the keys of its rows, and drops those samples wherever they come.


class KeyRows(Link):
    """Stands for a step without tables, since `.shuffle()` mixes rows and tables differently."""

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        for _, table in self.ex_iterable.iter_arrow():
            yield from ((0, {URL: url, KEY: key}) for url, key in names_in(table))


def _reads_each_shard_once(chain: Any) -> bool:
    urls = [public_url(shard.url) for inlet in inlets_of(chain) for shard in inlet.stream.shards]
    return len(set(urls)) == len(urls)


def _keys_only(node: Any, needs_values: bool = False) -> Any:
    """A chain that gives the same samples in the same order, with their keys. None if unsure."""
    if isinstance(node, ShardsIterable):
        return node if node.has_keys else None
    kind = kind_of(node)
    if _maps_rows(node) and kind != _REBATCHING and not needs_values:
        below = _keys_only(node.ex_iterable)
        return KeyRows(below) if below and below.iter_arrow and not node.iter_arrow else below
    has_keys = kind not in _DECODING or {URL, KEY} <= set(node.features or (URL, KEY))
    if kind not in _KEEPING_KEYS or getattr(node, "with_indices", False) or not has_keys:
        return None
    below = [_keys_only(n, needs_values or kind in FILTERS | _DECODING) for n in nodes_below(node)]
    return over(node, below) if all(below) else None


def _without(chain: Any, keys: Any, count: int) -> Any:
    """None if one of the rows has a namesake, since its key then does not tell which it is."""
    sighted: Numbers = {}
    run = Run(with_streams(keys, lambda stream: replace(stream, sighted=sighted)))
    run._init_state_dict()
    rows = KeyRows(run) if run.iter_arrow else run
    names = [(row[URL], row[KEY]) for _, row in islice(rows, count)]
    if any(len(sighted[name]) > 1 for name in names):
        return None

    def without(inlet: ShardsIterable) -> ShardsIterable:
        stream = inlet.stream.without({name: sighted[name] for name in names}, count)
        # In another epoch's order, a rank would read what the other ranks have held out.
        return inlet.over(stream, is_pinned=stream.ranks.world_size > 1)

    return with_inlets(chain, without)


# As a last resort, each worker reads the whole part and keeps every n-th row.


class Whole(KeepingFeatures, Step):
    def __init__(self, ex_iterable: Any, is_one_shard: bool) -> None:
        super().__init__(ex_iterable)
        self._is_one_shard = is_one_shard

    @property
    def num_shards(self) -> Any:
        return 1 if self._is_one_shard else self.ex_iterable.num_shards

    def __iter__(self) -> Iterator[tuple[Any, Row]]:
        yield from self.ex_iterable

    def apply(self, table: pa.Table) -> tuple[pa.Table, None]:
        return table, None

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        return self.every(min(num_shards, self.num_shards), index)

    def every(self, step: int, first: int) -> Any:
        if first >= step:
            return internals.find(f"iterable_dataset:{TAKE}")(self, 0)
        return internals.find("iterable_dataset:StepExamplesIterable")(self, step, first)


def _whole(node: Any, is_one_shard: bool) -> Any:
    """Steps that map rows move above it, so that a worker does them only for its own rows."""
    if _maps_rows(step := node.ex_iterable):
        return over(step, [_whole(over(node, [step.ex_iterable]), is_one_shard)])
    return Whole(node, is_one_shard)
