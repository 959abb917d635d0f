"""Our `Dataset`, and the patches that keep a dataset ours, its JSON exact and its media whole."""

import copy
import inspect
import json
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import wraps
from typing import Any

import datasets
import pyarrow as pa

from .._columns.types import MEDIA_STORAGE
from .._index.references import embedded
from .._tar.keys import KEY, URL
from . import internals
from .features.base import Json, Origin, Tokens, holds_json, leaves, map_leaves, recast, source_of
from .features.media import Image, OurMedia, original_of
from .features.schemas import (
    adopt,
    as_export,
    columns_with_keywords,
    has_keywords,
    origin_of,
    with_keywords,
)
from .internals import Stock, Wrappers
from .json_casts import with_common_json, with_json
from .rows.decoding import ROWS_AT_ONCE, Decoder, encoded_rows
from .rows.tensors import ARRAY_FORMATS, Tensors, on_own_device
from .rows.values import Row, as_dicts, change_media, holds_media, json_as_text, map_media

# Saved features are stock's and have no room for a mark, so ours goes into the description of the
# dataset's version. It is followed by the JSON list of the columns loaded with on_error="skip".
SAVED_MARK = "webdataset-builder-1 "
FEW_ROWS = 16

_WRITE = "arrow_writer:TypedSequence.__arrow_array__"
_EMBED = "table:embed_array_storage"
_EMBED_IN_PARQUET = "io.parquet:query_table"
_CONCATENATE = "combine:_concatenate_map_style_datasets"


class Features(datasets.Features):
    """Decodes columns of media on threads, and names the sample when that fails."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # Unpickling or deriving a dataset copies its features. A spawned worker gets the patches
        # that way, and a dataset keeps them after `unregister()`.
        WRAPPERS.install()
        super().__init__(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (dict(self),)

    def decode_example(self, example: Any, token_per_repo_id: Tokens = None) -> Any:
        if list(example) == list(self) and not any(map(internals.require_decoding, self.values())):
            return dict(example)
        batch = {name: [example[name]] for name in self if name in example}
        return {name: one for name, (one,) in self.decode_batch(batch, token_per_repo_id).items()}

    def decode_column(self, column: Any, column_name: str, token_per_repo_id: Tokens = None) -> Any:
        return self.decode_batch({column_name: column}, token_per_repo_id)[column_name]

    def decode_batch(self, batch: Any, token_per_repo_id: Tokens = None) -> Any:
        media = {name: self[name] for name in batch if _holds_only_media(self[name])}
        decoded = Decoder(media, token_per_repo_id).batch(batch) if media else {}
        others = {name: batch[name] for name in batch if name not in decoded}
        decoded |= super().decode_batch(others, token_per_repo_id)
        return {name: decoded[name] for name in batch}


def _holds_only_media(feature: Any) -> bool:
    """JSON beside media in one column is left to `datasets`, which decodes both."""
    return holds_media(feature) and not holds_json(feature)


def _handing_down(name: str) -> Callable[..., Any]:
    """Overrides a method whose result has new features, from a cache file or from the user."""

    @wraps(getattr(datasets.Dataset, name))
    def method(self: "Dataset", *arguments: Any, **keywords: Any) -> Any:
        result = getattr(super(Dataset, self), name)(*arguments, **keywords)
        return _claim(result, _origins(self.info.features))

    return method


class Dataset(datasets.Dataset):
    """A cached dataset whose features are ours."""

    _fingerprint: str

    flatten = _handing_down("flatten")
    rename_column = _handing_down("rename_column")
    rename_columns = _handing_down("rename_columns")
    select_columns = _handing_down("select_columns")

    @wraps(datasets.Dataset.cast)
    def cast(self, features: Any, *more: Any, **keywords: Any) -> Any:
        return super(Dataset, with_json(self, features)).cast(features, *more, **keywords)

    @wraps(datasets.Dataset.cast_column)
    def cast_column(self, column: str, feature: Any, *more: Any, **keywords: Any) -> Any:
        dataset = with_json(self, {column: feature})
        cast = super(Dataset, dataset).cast_column(column, feature, *more, **keywords)
        return _claim(cast, _origins(self.info.features))

    def __iter__(self) -> Iterator[Any]:
        """Stock decodes one row at a time. A user's transform may not expect threads."""
        is_plain = self._format_type in (None, *ARRAY_FORMATS)
        media = self._shown(lambda f: has_keywords(f) or (isinstance(f, Image) and f.decode))
        if is_plain and (media or self._format_type == "jax"):
            return self._rows(media)
        rows: Iterator[Any] = super().__iter__()
        return rows

    @wraps(datasets.Dataset.iter)
    def iter(
        self, batch_size: int, drop_last_batch: bool = False, *more: Any, **keywords: Any
    ) -> Any:
        if self._formats_itself() and not (more or keywords):
            stop = len(self) - (len(self) % batch_size if drop_last_batch else 0)
            return (self[start : start + batch_size] for start in range(0, stop, batch_size))
        return super().iter(batch_size, drop_last_batch, *more, **keywords)

    def _getitem(self, key: Any, **keywords: Any) -> Any:
        """Media with keywords are decoded straight into tensors. The parent converts the rest."""
        if keywords or isinstance(key, str) or not self._formats_itself():
            return super()._getitem(key, **keywords)
        media, tensors = (
            self._shown(has_keywords),
            Tensors(self._format_type, **self._format_kwargs),
        )
        rest = self._without(media)._getitem(key)
        columns = Decoder(media, None, tensors).table(self._table(key))
        columns = {name: tensors.value(column) for name, column in columns.items()}
        is_row = isinstance(key, numbers.Integral)
        return self._in_order(rest | {n: c[0] if is_row else c for n, c in columns.items()})

    def _rows(self, media: dict[str, Any]) -> Iterator[Row]:
        tensors = Tensors(self._format_type, **self._format_kwargs) if self._format_type else None
        decoder, others = Decoder(media, None, tensors), self._without(media)
        # Stock is slow to make single rows, and holds the GIL meanwhile.
        rest = iter(others) if tensors else _rows_of(others)
        read = media | {name: None for name in (KEY, URL) if name in self.info.features}
        for start in range(0, len(self), ROWS_AT_ONCE):
            for rows in encoded_rows(self._table(slice(start, start + ROWS_AT_ONCE)), read):
                with closing(decoder.rows(rows)) as decoded:
                    for row in decoded:
                        yield self._in_order(next(rest) | {name: row[name] for name in media})

    def _formats_itself(self) -> bool:
        is_arrays = self._format_type in ARRAY_FORMATS
        return is_arrays and (self._format_type == "jax" or bool(self._shown(has_keywords)))

    def _shown(self, test: Callable[[Any], bool]) -> dict[str, Any]:
        """The features that pass the test, of the columns that the format applies to."""
        names = self.info.features if self._format_columns is None else self._format_columns
        return {n: self.info.features[n] for n in names if test(self.info.features[n])}

    def _without(self, media: dict[str, Any]) -> Any:
        """This dataset in the parent's class, with a format that leaves these columns out."""
        others = [name for name in self._shown(lambda _: True) if name not in media]
        options = on_own_device(self._format_type, self._format_kwargs)
        return recast(self, datasets.Dataset, _format_columns=others, _format_kwargs=options)

    def _table(self, key: Any) -> pa.Table:
        return super()._getitem(key, format_type="arrow", format_columns=None, format_kwargs=None)

    def _in_order(self, item: Row) -> Row:
        return {name: item[name] for name in self.info.features if name in item}

    @wraps(datasets.Dataset.batch)
    def batch(self, *arguments: Any, **keywords: Any) -> Any:
        def in_a_batch(leaf: Any) -> Any:
            is_ours = isinstance(leaf, OurMedia)
            return recast(leaf, type(leaf), batch_axes=leaf.batch_axes + 1) if is_ours else leaf

        batched = super().batch(*arguments, **keywords)
        for name, feature in columns_with_keywords(self.info.features).items():
            batched.info.features[name] = datasets.List(map_leaves(feature, in_a_batch))
        return batched

    @wraps(datasets.Dataset.map)
    def map(self, function: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(feature, Json) for feature in leaves(self.info.features)):
            _require(_WRITE, "`map` would round the numbers in Json columns", "use a stream")
        if function and len(drawn := columns_with_keywords(self.info.features)) > 1:
            function = with_one_draw(function, list(drawn))
        mapped = super().map(function, *arguments, **keywords)
        columns = columns_with_keywords(keywords.get("features") or self.info.features)
        return _claim(_with_keywords(mapped, columns), _origins(self.info.features))

    @wraps(datasets.Dataset.save_to_disk)
    def save_to_disk(self, *arguments: Any, **keywords: Any) -> Any:
        skipping = [
            name for name, o in _origins(self.info.features).items() if o.on_error == "skip"
        ]
        version, fingerprint = self.info.version, self._fingerprint
        if has_keywords(self.info.features):
            # The saved copy lacks the keywords, so it must not share our cached `map` results.
            self._fingerprint = internals.Hasher.hash([fingerprint, "saved"])
        self.info.version = replace(
            version or datasets.Version("0.0.0"), description=SAVED_MARK + json.dumps(skipping)
        )
        try:
            return super().save_to_disk(*arguments, **keywords)
        finally:
            self.info.version, self._fingerprint = version, fingerprint


def _rows_of(dataset: datasets.Dataset) -> Iterator[Row]:
    for start in range(0, len(dataset), FEW_ROWS):
        batch = dataset[start : start + FEW_ROWS]
        yield from as_dicts([*batch], [*batch.values()], min(FEW_ROWS, len(dataset) - start))


def require_embedding() -> None:
    for path in (_EMBED, _EMBED_IN_PARQUET):
        _require(path, "a saved dataset would hold references, not media", "pass media='embed'")


def looks_exported(features: datasets.Features | None) -> bool:
    return bool(features and KEY in features and URL in features)


def _require(path: str, harm: str, remedy: str) -> None:
    if internals.find(path) is None:
        raise RuntimeError(
            f"datasets {datasets.__version__} lacks {path}, so {harm}. Upgrade "
            f"webdataset-builder, install an older datasets, or {remedy}."
        )


def _origins(features: datasets.Features) -> dict[str, Origin]:
    return {name: origin for name, f in features.items() if (origin := origin_of(f))}


def _claim(dataset: Any, origins: dict[str, Origin]) -> Any:
    """Makes a dataset ours. A new column keeps its own origin, or takes that of the first."""
    first = next(iter(origins.values()), Origin())
    dataset.info.features = Features(
        (name, adopt(feature, origins.get(name) or origin_of(feature) or first))
        for name, feature in dataset.info.features.items()
    )
    if type(dataset) is datasets.Dataset:  # A user's subclass stays what it is.
        dataset.__class__ = Dataset
    return dataset


def _choose_class(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> None:
    """Restores our class, since `datasets` makes every derived dataset in its own."""
    stock(self, *arguments, **keywords)
    features = self.info.features
    if origin_of(features):
        _claim(self, _origins(features))
    elif (skipping := _saved_by_us(self)) is not None:
        _claim(self, {name: Origin("skip" if name in skipping else "raise") for name in features})
    elif looks_exported(features) or internals.find(_CONCATENATE) is None:
        self.info.features = as_export(features)


def _saved_by_us(dataset: Any) -> list[str] | None:
    """The columns that skip corrupt members, if `save_to_disk` wrote this dataset from ours."""
    info = dataset.info
    if info.version and (info.version.description or "").startswith(SAVED_MARK):
        skipping: list[str] = json.loads(info.version.description.removeprefix(SAVED_MARK))
        info.version = replace(info.version, description=None)
        return skipping
    # A dataset of ours may also lack the mark, and is then known by its builder and its files.
    if info.builder_name == "webdataset" and looks_exported(info.features):
        files = (file["filename"] for file in dataset.cache_files)
        if any(re.search(r"data-\d+-of-\d+\.arrow$", file) for file in files):
            return []
    return None


def _concatenate(stock: Stock, dsets: list[Any], *arguments: Any, **keywords: Any) -> Any:
    """Concatenating rebuilds the features from the Arrow schema, in stock's classes."""
    if not any(isinstance(dataset, Dataset) for dataset in dsets):
        return stock(dsets, *arguments, **keywords)
    origins: dict[str, Origin] = {}
    for dataset in filter(len, dsets):
        for name, feature in dataset.info.features.items():
            origin = origin_of(feature) or Origin()
            known = origins.get(name, origin)
            if known.on_error != origin.on_error and holds_media(feature):
                raise ValueError(
                    f"Only some of these datasets skip the corrupt members of {name!r}, and a "
                    "cached column has one policy. Load them all with the same on_error, cast "
                    "another builder's dataset to the features of ours, or combine them as streams."
                )
            origins[name] = replace(
                known,
                grants=known.grants | origin.grants,
                written=(*{*known.written, *origin.written},),
            )
    dsets = dsets if keywords.get("axis") else with_common_json(dsets)
    columns = {n: f for d in dsets for n, f in columns_with_keywords(d.info.features).items()}
    combined = stock([_with_keywords(d, columns) for d in dsets], *arguments, **keywords)
    return _claim(_with_keywords(combined, columns), origins)


def _with_keywords(dataset: Any, columns: dict[str, Any]) -> Any:
    """The dataset with the keywords of these columns on its plain media of the same names."""
    if columns:
        dataset = copy.copy(dataset)
        dataset._info = dataset.info.copy()
        dataset.info.features = with_keywords(dataset.info.features, columns)
    return dataset


def _write_exactly(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """The writer would store media as their keywords shaped them, and would round JSON."""
    feature = self.type or self.try_type
    if has_keywords(feature) and isinstance(self.data, list):
        self.data = [map_media(value, feature, _to_store) for value in self.data]
    if any(isinstance(leaf, Json) for leaf in leaves(feature)):
        string = datasets.Value("string")
        strings = map_leaves(feature, lambda leaf: string if isinstance(leaf, Json) else leaf)
        texts = [json_as_text(value, feature) for value in self.data]
        array = pa.array(type(self)(texts, try_type=strings))
        if array.type == internals.get_nested_type(strings):
            self.get_inferred_type = lambda: feature
            return internals.cast_array_to_feature(array, feature)
    return stock(self, *arguments, **keywords)


def _to_store(value: Any, feature: Any, _: object) -> Any:
    return feature.to_store(value) if has_keywords(feature) else value


def _embed_references(stock: Stock, array: Any, *arguments: Any, **keywords: Any) -> Any:
    """`save_to_disk` embeds local files only, and would leave our references dangling."""
    if array.type == MEDIA_STORAGE:
        is_chunked = isinstance(array, pa.ChunkedArray)
        chunks = map(embedded, array.chunks if is_chunked else [array])
        array = pa.chunked_array(chunks, array.type) if is_chunked else next(chunks)
    return stock(array, *arguments, **keywords)


def _embed_in_parquet(stock: Stock, *arguments: Any, **keywords: Any) -> pa.Table:
    """`to_parquet` embeds nothing, and a stream's goes through a dataset of stock's class."""
    return change_media(stock(*arguments, **keywords), MEDIA_STORAGE, embedded)


WRAPPERS = Wrappers(
    {
        "arrow_dataset:Dataset.__init__": _choose_class,
        # `concatenate_datasets` and `interleave_datasets` find this function in different modules.
        _CONCATENATE: _concatenate,
        "arrow_dataset:_concatenate_map_style_datasets": _concatenate,
        _WRITE: _write_exactly,
        _EMBED: _embed_references,
        _EMBED_IN_PARQUET: _embed_in_parquet,
    }
)


def with_one_draw(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """The function, for which the columns in `names` are decoded together."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return _Together(arguments[0], names).settled(function(*arguments, **keywords))

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return _Together(arguments[0], names).settled(await function(*arguments, **keywords))

    return call_async if inspect.iscoroutinefunction(function) else call


class _Together:
    def __init__(self, row: Any, names: list[str]) -> None:
        self._row, self._names = row, names
        self._is_one_row = isinstance(row, internals.LazyRow)
        self._decoded: Row = {}
        if isinstance(row, internals.LazyDict):
            row.format = self._format

    def _format(self, name: str) -> Any:
        row = self._row
        if name not in self._names:
            return type(row).format(row, name)
        if not self._decoded:
            encoded = row.pa_table.select(self._names).to_pydict()
            self._decoded = row.formatter.features.decode_batch(encoded)
        return self._decoded[name][0] if self._is_one_row else self._decoded[name]

    def settled(self, result: Any) -> Any:
        """Once the function has changed one column, the others are stored as they were drawn too.

        Otherwise a mask would be drawn anew at each read, and no longer match its photo.
        """
        row, media = self._row, []
        if self._decoded and isinstance(result, Mapping):
            for name in filter(row.__contains__, self._names):
                column = result[name] if name in result else row[name]
                for value in [column] if self._is_one_row else column:
                    map_media(value, row.formatter.features[name], lambda v, *_: media.append(v))
        if not all(map(original_of, media)):
            for value in filter(source_of, media):
                value.decoded_from = None
        if isinstance(row, internals.LazyDict):
            del row.format  # It refers back to the row, whose pixels would wait for the collector.
        return result
