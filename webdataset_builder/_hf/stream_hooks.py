"""Wrappers for methods of `IterableDataset`. A stream that reads none of our shards passes."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import datasets
import numpy as np

from . import host
from .features import adopt
from .patches import Patches, Stock
from .rows import Formatted, FormattedTables
from .source import sources_of
from .steps import Filter, Rename, buffer_shuffled
from .values import holds_media


def wrap_streams(patches: Patches) -> None:
    patches.wrap(host.FormattedExamplesIterable, "__init__", _take_over_formatting)
    patches.wrap(host.BufferShuffledExamplesIterable, "_iter_arrow", _shuffle_tables)
    wrap = partial(patches.wrap, datasets.IterableDataset)
    wrap("__init__", _refuse_second_split)
    wrap("__iter__", _iter_rows)
    wrap("iter", _iter_batches)
    wrap("filter", _filter)
    wrap("decode", _decode)
    wrap("remove_columns", _remove_columns)
    wrap("rename_columns", _rename_columns)
    wrap("load_state_dict", _load_state_dict)
    wrap("_prepare_ex_iterable_for_iteration", _explain_foreign_state)
    wrap("_head", _head_for_arrow)


def _is_ours(iterable: Any) -> bool:
    return next(sources_of(iterable), None) is not None


def _has_tables(dataset: Any) -> bool:
    chain = dataset._ex_iterable
    return bool(_is_ours(chain) and chain.iter_arrow and dataset.features)


def _take_over_formatting(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, *arguments, **keywords)
    inner = self.ex_iterable
    if not _is_ours(inner):
        return
    if not inner.iter_arrow:
        self.__class__ = Formatted
    elif isinstance(inner, host.RebatchedArrowExamplesIterable) and inner.ex_iterable.iter_arrow:
        self.__class__ = FormattedTables


def _shuffle_tables(stock: Stock, self: Any) -> Any:
    """Stock's copies its whole buffer several times over, and arrays number by number."""
    if not _is_ours(self):
        return stock(self)
    tables = (table for _, table in self.ex_iterable.iter_arrow())
    return (
        (0, t) for t in buffer_shuffled(tables, self.buffer_size, copy.deepcopy(self.generator))
    )


def _refuse_second_split(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, *arguments, **keywords)
    sources = sources_of(self._ex_iterable) if self._distributed else ()
    if any(source.stream.reader.options.world_size > 1 for source in sources):
        raise ValueError(
            "The stream is already one rank's share, through `rank` and `world_size`. Remove "
            "either those options or split_dataset_by_node."
        )


def _iter_rows(stock: Stock, self: Any) -> Any:
    """Until its first row, a worker would report the state of its parent, or of its last pass."""
    if _is_ours(self._ex_iterable):
        state = self._starting_state_dict
        if not state or state["epoch"] != self.epoch:
            state = {"examples_iterable": None, "epoch": self.epoch}
        self._state_dict = copy.deepcopy(state)
    return stock(self)


def _iter_batches(
    stock: Stock, self: Any, batch_size: int, drop_last_batch: bool = False
) -> Iterator[Any]:
    if not _is_ours(self._ex_iterable):
        yield from stock(self, batch_size, drop_last_batch)
        return
    last = self._prepare_ex_iterable_for_iteration(batch_size, drop_last_batch)
    is_fast = isinstance(last, FormattedTables) and last.converts_columns
    batches = last.tensor_batches() if is_fast else stock(self, batch_size, drop_last_batch)
    handed_out = self.state_dict()
    with closing(batches):
        try:
            for batch in batches:
                handed_out = self.state_dict()
                yield batch
        except (Exception, KeyboardInterrupt):
            self._state_dict = handed_out  # The rows of the unfinished batch are still to come.
            raise


def _filter(
    stock: Stock,
    self: Any,
    function: Callable[..., Any] | None = None,
    with_indices: bool = False,
    input_columns: str | list[str] | None = None,
    batched: bool = False,
    batch_size: int | None = 1000,
    fn_kwargs: dict[str, Any] | None = None,
) -> Any:
    names = [input_columns] if isinstance(input_columns, str) else input_columns or []
    is_plain = not (with_indices or batched or inspect.iscoroutinefunction(function))
    is_formatted = self._formatting and self._formatting.format_type
    if function and names and is_plain and not is_formatted and _has_tables(self):
        inputs = datasets.Features({n: self.features[n] for n in names if n in self.features})
        if list(inputs) == list(names) and not holds_media(inputs):
            step = Filter(self._ex_iterable, partial(function, **fn_kwargs or {}), adopt(inputs))
            return _after(self, step, self.features)
    return stock(self, function, with_indices, input_columns, batched, batch_size, fn_kwargs)


def _decode(stock: Stock, self: Any, enable: bool = True, *arguments: Any, **keywords: Any) -> Any:
    """Stock's threads are a `map`. Tables have our threads, and decoded rows need none."""
    if _is_ours(self._ex_iterable):
        without_map = stock(self, enable, num_threads=0)
        if _has_tables(self) or without_map.features == self.features:
            return without_map
    return stock(self, enable, *arguments, **keywords)


def _remove_columns(stock: Stock, self: Any, column_names: str | list[str]) -> Any:
    removed = [column_names] if isinstance(column_names, str) else column_names
    names = {name: name for name in self.features or () if name not in removed}
    return _renamed(self, names) if names and _has_tables(self) else stock(self, column_names)


def _rename_columns(stock: Stock, self: Any, column_mapping: dict[str, str]) -> Any:
    if _has_tables(self):
        names = {name: column_mapping.get(name, name) for name in self.features}
        if column_mapping.keys() <= names.keys() and len(set(names.values())) == len(names):
            return _renamed(self, names)
    return stock(self, column_mapping)


def _renamed(dataset: Any, names: dict[str, str]) -> Any:
    features = datasets.Features({new: dataset.features[old] for old, new in names.items()})
    return _after(dataset, Rename(dataset._ex_iterable, names), features)


def _after(dataset: Any, step: Any, features: datasets.Features) -> Any:
    info = dataset.info.copy()
    info.features = features
    settings = dataset._formatting, copy.deepcopy(dataset._distributed), dataset._token_per_repo_id
    return datasets.IterableDataset(step, info, dataset.split, *settings)


def _load_state_dict(stock: Stock, self: Any, state_dict: dict[str, Any]) -> None:
    """Until its first row, a resumed worker would report the start of the epoch as its state."""
    stock(self, state_dict)
    if _is_ours(self._ex_iterable):
        self._state_dict = copy.deepcopy(state_dict)


def _explain_foreign_state(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return stock(self, *arguments, **keywords)
    except (LookupError, TypeError) as error:
        if self._starting_state_dict and _is_ours(self._ex_iterable):
            raise ValueError(
                "The state was saved by another builder, or with other steps after loading. "
                "Build the dataset as it was built then, or start the epoch anew."
            ) from error
        raise


def _head_for_arrow(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """After a `map`, features are guessed from these rows by Arrow, whose arrays have one axis."""

    def split(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: split(item) for key, item in value.items()}
        is_nested = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 1)
        return list(map(split, value)) if is_nested else value

    head = stock(self, *arguments, **keywords)
    return split(head) if _is_ours(self._ex_iterable) else head
