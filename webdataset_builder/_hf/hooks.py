"""The places where `datasets` offers no extension point, and we wrap a method instead.

Each wrapper acts only on our streams, features or references, and passes all else through.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.types import MEDIA_STORAGE
from .._errors import WebDatasetError
from .._reader.references import SCHEME, Reference
from .._tar.keys import KEY, URL
from .._threads import PARALLEL_REQUESTS, ordered_map
from . import host
from .decoding import decode_all, name_sample, name_sample_in
from .features import Audio, OurMedia, adopt, is_reference, is_stored
from .patches import Patches
from .rows import Formatted, FormattedTables
from .source import sources_of

Stock = Callable[..., Any]

_lock = threading.Lock()
_installed: Patches | None = None


def install() -> None:
    global _installed
    if _installed is not None:
        return
    with _lock:
        if _installed is None:
            _installed = _patched()


def uninstall() -> None:
    global _installed
    with _lock:
        if _installed is not None:
            _installed.close()
        _installed = None


def _patched() -> Patches:
    patches = Patches()
    patches.wrap(host.FormattedExamplesIterable, "__init__", _take_over_formatting)
    patches.wrap(datasets.IterableDataset, "__init__", _refuse_second_split)
    patches.wrap(datasets.IterableDataset, "iter", _iter_batches)
    patches.wrap(datasets.IterableDataset, "remove_columns", _remove_columns)
    patches.wrap(datasets.IterableDataset, "load_state_dict", _load_state_dict)
    patches.wrap(datasets.Features, "from_dict", _features_from_dict)
    patches.wrap(datasets.Features, "decode_example", _decode_example)
    patches.wrap(datasets.Features, "decode_batch", _decode_batch)
    patches.wrap(datasets.Features, "decode_column", _decode_column)
    for media in (datasets.Image, datasets.Audio, datasets.Video):
        patches.wrap(media, "embed_storage", _embed_references)
    if not datasets.config.TORCHCODEC_AVAILABLE:
        # Stock's could only raise, as it would after a `map` that dropped our two columns.
        patches.set_item(host.FEATURE_TYPES, "Audio", Audio)
    return patches


def _is_ours(iterable: Any) -> bool:
    return next(sources_of(iterable), None) is not None


def _take_over_formatting(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, *arguments, **keywords)
    inner = self.ex_iterable
    if not _is_ours(inner):
        return
    if not inner.iter_arrow:
        self.__class__ = Formatted
    elif isinstance(inner, host.RebatchedArrowExamplesIterable) and inner.ex_iterable.iter_arrow:
        self.__class__ = FormattedTables


def _refuse_second_split(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    stock(self, *arguments, **keywords)
    sources = sources_of(self._ex_iterable) if self._distributed else ()
    if any(source.stream.reader.options.world_size > 1 for source in sources):
        raise ValueError(
            "The stream is already one rank's share, through `rank` and `world_size`. Remove "
            "either those options or split_dataset_by_node."
        )


def _iter_batches(
    stock: Stock, self: Any, batch_size: int, drop_last_batch: bool = False
) -> Iterator[Any]:
    if _is_ours(self._ex_iterable):
        last = self._prepare_ex_iterable_for_iteration(batch_size, drop_last_batch)
        if isinstance(last, FormattedTables) and last.converts_columns:
            yield from last.tensor_batches()
            return
    yield from stock(self, batch_size, drop_last_batch)


def _remove_columns(stock: Stock, self: Any, column_names: str | list[str]) -> Any:
    """Stock's is a `map`, which decodes the columns before it drops them."""
    removed = [column_names] if isinstance(column_names, str) else column_names
    kept = [name for name in self.features or () if name not in removed]
    if kept and _is_ours(self._ex_iterable) and self._ex_iterable.iter_arrow:
        return self.select_columns(kept)
    return stock(self, column_names)


def _load_state_dict(stock: Stock, self: Any, state_dict: dict[str, Any]) -> None:
    """Until its first row, a resumed worker would report the start of the epoch as its state."""
    stock(self, state_dict)
    if _is_ours(self._ex_iterable):
        self._state_dict = copy.deepcopy(state_dict)


def _features_from_dict(stock: Stock, cls: type, dic: dict[str, Any]) -> Any:
    """Features that are read back, as from the cache of a `map`, come in the parent classes."""
    features = stock(cls, dic)
    return adopt(features) if KEY in features and URL in features else features


def _decode_example(stock: Stock, self: Any, example: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return stock(self, example, *arguments, **keywords)
    except WebDatasetError as error:
        name_sample(error, example)
        raise


def _decodes_on_threads(feature: Any, column: Any) -> bool:
    is_ours = isinstance(feature, OurMedia) and feature.decode
    return is_ours and all(value is None or is_stored(value) for value in column)


def _decode_column(
    stock: Stock, self: Any, column: Any, column_name: str, token_per_repo_id: Any = None
) -> Any:
    if _decodes_on_threads(self[column_name], column):
        return decode_all(list(column), self[column_name])
    return stock(self, column, column_name, token_per_repo_id)


def _decode_batch(stock: Stock, self: Any, batch: Any, token_per_repo_id: Any = None) -> Any:
    ours = [name for name in batch if _decodes_on_threads(self.get(name), batch[name])]
    if not ours:
        return stock(self, batch, token_per_repo_id)
    decoded = stock(self, {n: batch[n] for n in batch if n not in ours}, token_per_repo_id)
    try:
        decoded |= {name: decode_all(list(batch[name]), self[name]) for name in ours}
    except WebDatasetError as error:
        name_sample_in(error, batch)
        raise
    return {name: decoded[name] for name in batch}


def _embed_references(
    stock: Stock, self: Any, storage: Any, *arguments: Any, **keywords: Any
) -> Any:
    """`save_to_disk` embeds local files only, and would leave our references dangling."""
    if pc.starts_with(storage.field("path"), SCHEME).true_count:
        values = storage.to_pylist()
        found = [value for value in values if value and is_reference(value)]
        references = [Reference.parse(value["path"]) for value in found]
        contents = ordered_map(Reference.read, references, PARALLEL_REQUESTS // 2)
        for value, reference, content in zip(found, references, contents, strict=True):
            value.update(bytes=content, path=reference.member)
        storage = pa.array(values, MEDIA_STORAGE)
    return stock(self, storage, *arguments, **keywords)
