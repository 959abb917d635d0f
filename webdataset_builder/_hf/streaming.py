"""Our `IterableDataset`: any stream that reads our shards, whatever was done to it since."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial, wraps
from operator import itemgetter
from typing import Any

import datasets
import fsspec.asyn
import numpy as np

from .._threads import this_worker
from . import cached, internals
from .chain import buffer, shares
from .chain.inlet import adopted, inlets_of, late_names, nodes_of, salted, with_inlets
from .chain.parts import CONCATENATION, resolved
from .chain.run import Run
from .chain.shares import row_count
from .chain.start import Start
from .chain.states import Beginning, State, as_text, deferred
from .chain.steps import Cast, ColumnFilter, Fold, Rename, WithoutLate, aligned, kind_of, with_casts
from .features.base import recast
from .features.schemas import adopt, as_export, has_keywords, origin_of
from .internals import Stock, Wrappers
from .json_casts import cast_to_json, reading_text, with_common_json
from .rows.late import collatable
from .rows.values import holds_media


def _storing(name: str) -> Callable[..., Any]:
    """The parent's method of this name, which then stops before it would lose a late value."""

    def store(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(datasets.IterableDataset, name)(self._to_store(), *arguments, **keywords)

    return wraps(getattr(datasets.IterableDataset, name, store))(store)


class IterableDataset(datasets.IterableDataset):
    """Each override leaves to its parent the arguments that it does not know."""

    _start: Start
    _reached: tuple[int, Any] | None = None
    """The epoch and the live state of the pass that handed out the last row."""

    @property
    def _ex_iterable(self) -> Any:
        """Every step reads this, so it reinstalls the patches that `unregister()` removes."""
        install()
        return self._chain_at(self._start.upcoming())

    @_ex_iterable.setter
    def _ex_iterable(self, chain: Any) -> None:
        self._chain = chain

    def _chain_at(self, beginning: Beginning) -> Any:
        nodes = self._distributed.world_size if self._distributed else 1
        return with_inlets(self._chain, lambda inlet: inlet.at(beginning._replace(nodes=nodes)))

    # Epochs and states

    @property
    def epoch(self) -> int:
        return self._start.epoch

    def set_epoch(self, epoch: int) -> None:
        shares.refuse_split_by_accelerate(self, self._chain, self._is_split_by_node)
        if epoch != self.epoch:
            self._reached = None
        self._start.set_epoch(epoch)

    def state_dict(self) -> State:
        if self._start.is_read_by_workers:
            raise ValueError(
                "DataLoader workers read this stream, and only they know how far they have come. "
                "Use torchdata's StatefulDataLoader, and save the loader's `state_dict()`."
            )
        beginning = self._start.upcoming()
        if self._reached:
            return Beginning(self._reached[0], as_text(self._reached[1])).as_state()
        if beginning.chain == Beginning().chain:
            run = self._run(beginning, this_worker()) or self._run(beginning, None)
            beginning = beginning._replace(chain=as_text(run._state_dict))
        return beginning.as_state()

    def load_state_dict(self, state_dict: State, *more: Any, **keywords: Any) -> None:
        self._start.load(Beginning.of_state(state_dict))
        self._reached = None
        super().load_state_dict(state_dict, *more, **keywords)

    # Reading

    def __iter__(self) -> Iterator[Any]:
        """A loader's pass begins at once. Any other waits for its first row, and so sees a
        `set_epoch` or a `load_state_dict` that comes before that."""
        self._reached = None
        self._start.note_reader()
        is_for_loader = this_worker() or self._start.is_claimed
        # An error has to wait for the first row: raised here, it would kill a persistent worker.
        begins = is_for_loader and not self._start.has_missed_a_state
        rows = self._rows(self._begin(this_worker()) if begins else None)
        return collatable(rows, late_names(self._chain))

    def _rows(self, begun: tuple[Run, bool] | None) -> Iterator[Any]:
        run, is_idle = begun or self._begin(None)
        reached = self._reached
        if is_idle:
            return
        if this_worker():
            fsspec.asyn.reset_lock()  # A thread that the fork left behind may hold it.
        rows: Iterator[Any]
        if self._formatting and run.iter_arrow:
            formatter = internals.get_formatter(
                self._formatting.format_type, features=self.features
            )
            rows = (formatter.format_row(table) for _, table in run.iter_arrow())
        else:
            rows = map(itemgetter(1), run)
        for row in rows:
            self._reached = reached
            yield row

    def iter(
        self, batch_size: int, drop_last_batch: bool = False, *more: Any, **keywords: Any
    ) -> Iterator[Any]:
        run, _ = self._begin(None, batch_size, drop_last_batch)
        epoch, progress = self.epoch, run._state_dict
        host = self._as_stocks(_prepare_ex_iterable_for_iteration=lambda *_, **__: run)
        fast = None if more or keywords else run.tensor_batches(batch_size, drop_last_batch)
        with closing(fast or host.iter(batch_size, drop_last_batch, *more, **keywords)) as batches:
            # The state stays at whole batches, also if an error ends one half way.
            self._reached = epoch, deferred(progress)
            for batch in batches:
                self._reached = epoch, deferred(progress)
                yield batch

    def _begin(self, worker: shares.Worker | None, *batching: Any) -> tuple[Run, bool]:
        """The run of a pass that begins now, and whether it is that of an idle worker."""
        shares.refuse_broken_buckets(self._chain, self.info.features)
        beginning = self._start.use()
        own = self._run(beginning, worker, *batching)
        run = own or self._run(beginning, None)
        self._reached = beginning.epoch, run._state_dict
        return run, not own

    def _run(self, beginning: Beginning, worker: shares.Worker | None, *batching: Any) -> Any:
        """None for a worker that has no shard."""

        def finish(chain: Any, nodes: Any, epoch: int) -> Any:
            host = self._as_stocks(_ex_iterable=chain, _distributed=nodes, _epoch=epoch)
            return host._prepare_ex_iterable_for_iteration(*batching)

        build = shares.in_first_order if beginning.is_in_first_order else shares.for_pass
        chain = build(self._chain_at(beginning), beginning.epoch, self._distributed, worker, finish)
        if run := chain and Run(chain):
            run.load_state_dict(json.loads(beginning.chain))
        return run

    def _as_stocks(self, **attributes: Any) -> Any:
        return recast(self, datasets.IterableDataset, _starting_state_dict=None, **attributes)

    def _head(self, *arguments: Any, **keywords: Any) -> Any:
        """After a `map`, Arrow guesses features from these rows, and its arrays have one axis."""
        fresh = recast(self, type(self), _start=Start(self._start.afresh()))
        return _with_flat_arrays(super(IterableDataset, fresh)._head(*arguments, **keywords))

    # Shares and order

    @property
    def n_shards(self) -> int:
        """Accelerate has every process read everything if there are more of them than this."""
        return sys.maxsize if shares.is_counted(self._chain) else int(self.num_shards)

    @property
    def _is_split_by_node(self) -> bool:
        return bool(self._distributed and self._distributed.world_size > 1)

    def shard(self, num_shards: int, index: int, *more: Any, **keywords: Any) -> Any:
        chain, is_counted = self._ex_iterable, shares.is_counted(self._chain)
        if num_shards > 1 and not shares.is_stored(chain):
            shares.refuse_second_split(
                chain,
                "`shard`, which Accelerate and Trainer call,",
                is_counted and self._is_split_by_node,
            )
        if is_counted:
            return self._after(shares.for_rank(chain, index, num_shards), self.info.features)
        host = self._as_stocks(_ex_iterable=resolved(chain, everywhere=False))
        return host.shard(num_shards, index, *more, **keywords)

    def shuffle(self, *arguments: Any, **keywords: Any) -> Any:
        chain = self._ex_iterable
        if any(kind_of(node) == CONCATENATION for node in nodes_of(chain)):
            chain = resolved(chain, everywhere=False)  # It is about to be cut into its shards.
        shuffled = self._as_stocks(_ex_iterable=chain).shuffle(*arguments, **keywords)
        top = shuffled._chain
        shuffled._chain = salted(top, buffer.seed_of(top)) if kind_of(top) == buffer.KIND else top
        return shuffled

    # Late values

    def with_format(self, *arguments: Any, **keywords: Any) -> Any:
        """From plain rows, `datasets` would make tables and tensors of whatever keys they have."""
        stream = super().with_format(*arguments, **keywords)
        chain, features = stream._chain, stream.features
        if isinstance(chain, WithoutLate):
            if chain.is_stored:
                return stream
            chain = chain.ex_iterable
        if features and stream._formatting.format_type and not chain.iter_arrow:
            chain = WithoutLate(chain, features, is_stored=False)
        return stream if chain is stream._chain else stream._after(chain, features)

    def _to_store(self) -> Any:
        stream = self.with_format(None)._resolve_features()
        step = WithoutLate(stream._ex_iterable, stream.features, is_stored=True)
        return stream._after(step, stream.features)

    to_csv, to_json, to_sql = map(_storing, ("to_csv", "to_json", "to_sql"))
    to_parquet = _storing("to_parquet")
    _push_parquet_shards_to_hub = _storing("_push_parquet_shards_to_hub")

    # Steps that leave media encoded

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | list[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict[str, Any] | None = None,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        names = [input_columns] if isinstance(input_columns, str) else input_columns or []
        is_special = with_indices or batched or inspect.iscoroutinefunction(function)
        is_formatted = self._formatting and self._formatting.format_type
        if function and self._has_tables and not (is_special or is_formatted or more or keywords):
            inputs = datasets.Features(
                {n: self.info.features[n] for n in names if n in self.info.features}
            )
            if names and list(inputs) == list(names) and not holds_media(inputs):
                test = partial(function, **fn_kwargs or {})
                return self._after(
                    ColumnFilter(self._ex_iterable, test, adopt(inputs)), self.info.features
                )
        known = function, with_indices, input_columns, batched, batch_size, fn_kwargs
        return super().filter(*known, *more, **keywords)

    def batch(self, *arguments: Any, **keywords: Any) -> Any:
        batched = super().batch(*arguments, **keywords)
        given = inspect.signature(super().batch).bind(*arguments, **keywords).arguments
        is_plain = given.keys() <= {"batch_size", "drop_last_batch"}
        if not (
            is_plain and self._formatting and self._has_tables and has_keywords(self.info.features)
        ):
            return batched
        rebatched = internals.find("iterable_dataset:RebatchedArrowExamplesIterable")
        step = Fold(rebatched(self._ex_iterable, **given), self.info.features)
        return self._after(step, batched.info.features)

    def decode(self, enable: bool = True, num_threads: Any = 0, *more: Any, **keywords: Any) -> Any:
        """Stock decodes on threads through a `map`, which tables and decoded rows do not need."""
        without_map = super().decode(enable, 0, *more, **keywords)
        if self._has_tables or without_map.features == self.info.features:
            return without_map
        return super().decode(enable, num_threads, *more, **keywords)

    def cast(self, features: Any, *more: Any, **keywords: Any) -> Any:
        return super(IterableDataset, self._for_cast(features)).cast(features, *more, **keywords)

    def cast_column(self, column: str, feature: Any, *more: Any, **keywords: Any) -> Any:
        """After a `map` without features, the other columns stay unknown and as they are."""
        stream = self._for_cast({column: feature})
        if self.info.features is not None:
            return super(IterableDataset, stream).cast_column(column, feature, *more, **keywords)
        step = Cast(stream._ex_iterable, {column: feature}, None, self._token_per_repo_id)
        return self._after(step, None)

    def _for_cast(self, features: Any) -> Any:
        names = cast_to_json(self.info.features, features)
        return recast(self, type(self), _chain=reading_text(self._chain, names)) if names else self

    def remove_columns(self, column_names: str | list[str], *more: Any, **keywords: Any) -> Any:
        removed = [column_names] if isinstance(column_names, str) else column_names
        names = {name: name for name in self.info.features or () if name not in removed}
        if names and self._has_tables and not (more or keywords):
            return self._renamed(names)
        return super().remove_columns(column_names, *more, **keywords)

    def rename_columns(self, column_mapping: dict[str, str], *more: Any, **keywords: Any) -> Any:
        if self._has_tables and not (more or keywords):
            names = {name: column_mapping.get(name, name) for name in self.info.features}
            if column_mapping.keys() <= names.keys() and len(set(names.values())) == len(names):
                return self._renamed(names)
        return super().rename_columns(column_mapping, *more, **keywords)

    @property
    def _has_tables(self) -> bool:
        return bool(self._ex_iterable.iter_arrow and self.info.features)

    def _renamed(self, names: dict[str, str]) -> Any:
        features = datasets.Features({new: self.info.features[old] for old, new in names.items()})
        return self._after(Rename(self._ex_iterable, names, self.info.features), features)

    def _after(self, step: Any, features: datasets.Features | None) -> Any:
        dataset = super().cast(features)  # `cast` hands on all settings that `datasets` has.
        dataset._ex_iterable = step
        dataset.__class__ = _class_for(step)
        return dataset


class CountedIterableDataset(IterableDataset):
    """Trainers tell by `len` whether a stream is `Sized`, so only this class may have it."""

    def __len__(self) -> int:
        chain = self._ex_iterable
        if nodes := self._distributed:
            chain = shares.for_rank(chain, nodes.rank, nodes.world_size)
        count = row_count(chain)
        assert count is not None
        return count

    @property
    def total_dataset_length(self) -> int:
        """Accelerate asks a share for this."""
        return shares.GatheredLength.of(self._ex_iterable, len(self))

    def __bool__(self) -> bool:
        """A stream is true even if it is empty. Python would otherwise ask `__len__`."""
        return True


def _class_for(chain: Any) -> type[IterableDataset]:
    return IterableDataset if row_count(chain) is None else CountedIterableDataset


def install() -> None:
    cached.WRAPPERS.install()
    WRAPPERS.install()


def _with_flat_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_flat_arrays(item) for key, item in value.items()}
    is_nested = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1)
    return list(map(_with_flat_arrays, value)) if is_nested else value


def _choose_class(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    """Restores our class, since `datasets` makes every derived stream in its own."""
    stock(self, *arguments, **keywords)
    inlets = list(inlets_of(getattr(self, "_ex_iterable", None)))
    if inlets and (nodes := getattr(self, "_distributed", None)) and nodes.world_size > 1:
        is_again = inlets[0].beginning.nodes not in (1, nodes.world_size)
        is_again &= shares.is_counted(self._ex_iterable)
        shares.refuse_second_split(self._ex_iterable, "`split_dataset_by_node`", is_again)
    if not inlets:
        if cached.looks_exported(self.info.features) and not origin_of(self.info.features):
            self.info.features = as_export(self.info.features)
    elif type(self) is datasets.IterableDataset and all(s.has_tables for s in inlets):
        chain = vars(self).pop("_ex_iterable")
        self.__class__ = _class_for(chain)
        # `Start` takes the place of stock's epoch, whose shared memory holds a file open.
        self._epoch, self._state_dict = 0, None
        self._start = Start(_latest([inlet.beginning for inlet in inlets]))
        if hasattr(chain, "ex_iterables") and self.info.features:
            # Each feature is that of the first dataset, whose on_error the others may not share.
            self.info.features = adopted(self.info.features, chain)
            chain = aligned(chain, self.info.features, self._token_per_repo_id)
        self._ex_iterable = with_casts(chain, self.info.features, self._token_per_repo_id)


def _latest(beginnings: list[Beginning]) -> Beginning:
    """A mixture is in the latest epoch of its datasets, and a state that one has loaded counts."""
    return max(beginnings, key=lambda b: (b.epoch, b.chain != Beginning().chain, b.resumes))


def _combine(stock: Stock, dsets: list[Any], *arguments: Any, **keywords: Any) -> Any:
    """The combined stream is not told which features each of its datasets had."""
    if any(isinstance(dataset, IterableDataset) for dataset in dsets) and not keywords.get("axis"):
        dsets = with_common_json([dataset._resolve_features() for dataset in dsets])
    return stock(dsets, *arguments, **keywords)


WRAPPERS = Wrappers(
    {
        "iterable_dataset:IterableDataset.__init__": _choose_class,
        "combine:_concatenate_iterable_datasets": _combine,
        "combine:_interleave_iterable_datasets": _combine,
    }
)
