"""Our `IterableDataset`: any stream that reads our shards, whatever was done to it since."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial, wraps
from typing import Any

import datasets
import numpy as np

from . import cached, internals
from .chain import shares
from .chain.inlet import adopted, inlets_of, late_names
from .chain.run import Run
from .chain.shares import row_count
from .chain.states import Progress, State
from .chain.steps import Cast, ColumnFilter, Fold, Rename, WithoutLate, aligned, with_casts
from .features.schemas import adopt, as_export, has_keywords, origin_of
from .internals import Stock, Wrappers
from .rows.late import collatable
from .rows.values import holds_media


def _storing(name: str) -> Callable[..., Any]:
    """The parent's method of this name, which then stops before it would lose a late value."""

    def store(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(datasets.IterableDataset, name)(self._to_store(), *arguments, **keywords)

    return wraps(getattr(datasets.IterableDataset, name, store))(store)


class IterableDataset(datasets.IterableDataset):
    """Each override leaves to its parent the arguments that it does not know."""

    _state_dict: Any

    @property
    def _ex_iterable(self) -> Any:
        install()  # Whatever derives a stream asks for this, also after `unregister()`.
        return self._chain

    @_ex_iterable.setter
    def _ex_iterable(self, chain: Any) -> None:
        self._chain = chain

    # Reading

    def _prepare_ex_iterable_for_iteration(self, *arguments: Any, **keywords: Any) -> Run:
        run = self._run(*arguments, **keywords)
        self._state_dict = self._starting_state()
        progress = run.load_state_dict(self._state_dict["examples_iterable"])
        self._state_dict["examples_iterable"] = progress
        return run

    def _run(self, *arguments: Any, **keywords: Any) -> Run:
        """The chain for this epoch and node."""
        # The parent must not load the state, which is laid out for a `Run`, nor replace it.
        saved, live = self._starting_state_dict, vars(self).get("_state_dict")
        self._starting_state_dict: dict[str, Any] | None = None
        try:
            run = Run(super()._prepare_ex_iterable_for_iteration(*arguments, **keywords))
        finally:
            self._starting_state_dict = saved
            self._state_dict = live
        if self.epoch:  # Then the parent has copied the inlets.
            for inlet in inlets_of(run):
                inlet.epoch = self.epoch
        return run

    def _starting_state(self) -> dict[str, Any]:
        saved = self._starting_state_dict
        if saved and saved["epoch"] == self.epoch:
            return copy.deepcopy(saved)
        return {"examples_iterable": None, "epoch": self.epoch}

    def __iter__(self) -> Iterator[Any]:
        """Resets the state at once, since a worker may be asked for it before its first row."""
        self._state_dict = state = self._starting_state()
        state["examples_iterable"] = state["examples_iterable"] or Progress(self._start_of_worker)
        return collatable(super().__iter__(), late_names(self._chain))

    def _start_of_worker(self) -> State:
        """`datasets` cuts a worker's share only at its first row, but a state must name it."""
        run, torch_data = self._run(), sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if worker and worker.id < run.num_shards:
            run = run.shard_data_sources(worker.num_workers, worker.id, contiguous=False)
            run = internals.find("iterable_dataset:shift_ex_examples_rngs")(run, worker.id)
        return run._init_state_dict().read()

    def set_epoch(self, *arguments: Any, **keywords: Any) -> None:
        shares.warn_of_accelerate(self)
        super().set_epoch(*arguments, **keywords)
        progress = self._state_dict["examples_iterable"]
        if isinstance(progress, Progress) and not progress.has_begun:
            self._prepare_ex_iterable_for_iteration()  # Its state is of the new epoch already.

    def shard(self, *arguments: Any, **keywords: Any) -> Any:
        shares.warn_of_shard(self._ex_iterable)
        return super().shard(*arguments, **keywords)

    def load_state_dict(self, state_dict: dict[str, Any], *more: Any, **keywords: Any) -> None:
        """Keeps the state at once, since a worker may be asked for it before its first row."""
        super().load_state_dict(state_dict, *more, **keywords)
        self._state_dict = copy.deepcopy(state_dict)

    def iter(
        self, batch_size: int, drop_last_batch: bool = False, *more: Any, **keywords: Any
    ) -> Iterator[Any]:
        run = self._prepare_ex_iterable_for_iteration(batch_size, drop_last_batch)
        fast = None if more or keywords else run.tensor_batches(batch_size, drop_last_batch)
        batches = fast or super().iter(batch_size, drop_last_batch, *more, **keywords)
        handed_out = self.state_dict()
        with closing(batches):
            try:
                for batch in batches:
                    handed_out = self.state_dict()
                    yield batch
            except (Exception, KeyboardInterrupt):
                self._state_dict = handed_out  # The rows of the unfinished batch are still to come.
                raise

    def _head(self, *arguments: Any, **keywords: Any) -> Any:
        """After a `map`, Arrow guesses features from these rows, and its arrays have one axis."""
        return _with_flat_arrays(super()._head(*arguments, **keywords))

    # Late values

    def with_format(self, *arguments: Any, **keywords: Any) -> Any:
        """From plain rows, `datasets` would make tables and tensors of whatever keys they have."""
        stream = super().with_format(*arguments, **keywords)
        chain, features = stream._ex_iterable, stream.features
        if isinstance(chain, WithoutLate):
            if chain.is_stored:
                return stream
            chain = chain.ex_iterable
        if features and stream._formatting.format_type and not chain.iter_arrow:
            chain = WithoutLate(chain, features, is_stored=False)
        return stream if chain is stream._ex_iterable else stream._after(chain, features)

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

    def cast_column(self, column: str, feature: Any, *more: Any, **keywords: Any) -> Any:
        """After a `map` without features, the other columns stay unknown and as they are."""
        if self.info.features is not None:
            return super().cast_column(column, feature, *more, **keywords)
        step = Cast(self._ex_iterable, {column: feature}, None, self._token_per_repo_id)
        return self._after(step, None)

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
        dataset = self.cast(features)  # `cast` hands on all settings that `datasets` has.
        dataset._ex_iterable = step
        dataset.__class__ = _class_for(step)
        dataset._prepare_ex_iterable_for_iteration()
        return dataset


class CountedIterableDataset(IterableDataset):
    """Trainers tell by `len` whether a stream is `Sized`, so only this class may have it."""

    def __len__(self) -> int:
        count = row_count(self._run())
        assert count is not None
        return count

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
    """`datasets` spells out its own class wherever it derives a stream."""
    stock(self, *arguments, **keywords)
    inlets = list(inlets_of(getattr(self, "_ex_iterable", None)))
    if inlets and getattr(self, "_distributed", None):
        shares.refuse_split_by_node(self._ex_iterable)
    if not inlets:
        if cached.looks_exported(self.info.features) and not origin_of(self.info.features):
            self.info.features = as_export(self.info.features)
    elif type(self) is datasets.IterableDataset and all(s.has_tables for s in inlets):
        chain = vars(self).pop("_ex_iterable")
        self.__class__ = _class_for(chain)
        if hasattr(chain, "ex_iterables") and self.info.features:
            # Each feature is that of the first dataset, whose on_error the others may not share.
            self.info.features = adopted(self.info.features, chain)
            chain = aligned(chain, self.info.features, self._token_per_repo_id)
        self._ex_iterable = with_casts(chain, self.info.features, self._token_per_repo_id)
        self._prepare_ex_iterable_for_iteration()


WRAPPERS = Wrappers({"iterable_dataset:IterableDataset.__init__": _choose_class})
