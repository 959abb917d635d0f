"""Our `Dataset`, and the patches that keep a dataset ours, its JSON exact and its media whole."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any

import datasets
import pyarrow as pa

from .._columns.types import MEDIA_STORAGE
from .._errors import WebDatasetError
from .._index.references import embedded
from .._tar.keys import KEY, URL
from . import internals
from .features.adoption import adopt, as_export, origin_of
from .features.base import Json, Origin, leaves, map_leaves, recast
from .features.media import Image, OurMedia, is_stored
from .internals import Stock, Wrappers
from .rows.decoding import decode_all, decode_in_order, name_sample, name_sample_in, pace_for
from .rows.resizing import (
    decode_list,
    is_list_of_images,
    resizes,
    resizing_columns,
    unresized,
    with_resizing,
)
from .rows.tensors import FAST_FORMATS, Tensors
from .rows.values import change_media, holds_media, json_as_text

# A saved dataset of ours describes its version so, followed by the JSON list of the columns that
# were loaded with on_error="skip". Saved features are stock's, and have no room for a mark.
SAVED_MARK = "webdataset-builder-1 "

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

    def decode_example(self, example: Any, *arguments: Any, **keywords: Any) -> Any:
        if list(example) == list(self) and not any(map(internals.require_decoding, self.values())):
            return dict(example)
        lists = [name for name in example if is_list_of_images(self.get(name))]
        try:
            others = {**example, **dict.fromkeys(lists)} if lists else example
            decoded = super().decode_example(others, *arguments, **keywords)
            return decoded | {name: decode_list(example[name], self[name]) for name in lists}
        except WebDatasetError as error:
            name_sample(error, example)
            raise

    def decode_column(self, column: Any, column_name: str, *arguments: Any, **keywords: Any) -> Any:
        if self._suits_threads(column_name, column):
            return self._decoded(column_name, column)
        return super().decode_column(column, column_name, *arguments, **keywords)

    def decode_batch(self, batch: Any, *arguments: Any, **keywords: Any) -> Any:
        ours = [name for name in batch if self._suits_threads(name, batch[name])]
        others = {name: batch[name] for name in batch if name not in ours}
        decoded = super().decode_batch(others, *arguments, **keywords)
        try:
            decoded |= {name: self._decoded(name, batch[name]) for name in ours}
        except WebDatasetError as error:
            name_sample_in(error, batch)
            raise
        return {name: decoded[name] for name in batch}

    def _decoded(self, name: str, column: Any) -> list[Any]:
        if is_list_of_images(self[name]):
            return [decode_list(items, self[name]) for items in column]
        return decode_all(list(column), self[name])

    def _suits_threads(self, name: str, column: Any) -> bool:
        if is_list_of_images(self.get(name)):
            return True
        is_ours = isinstance(self.get(name), OurMedia) and self[name].decode
        return is_ours and all(value is None or is_stored(value) for value in column)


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

    cast_column = _handing_down("cast_column")
    flatten = _handing_down("flatten")
    rename_column = _handing_down("rename_column")
    rename_columns = _handing_down("rename_columns")
    select_columns = _handing_down("select_columns")

    def __iter__(self) -> Iterator[Any]:
        """Stock decodes one row at a time. A user's transform may not expect threads."""
        decodes = len(self) and self.format["type"] in (None, *FAST_FORMATS)
        shown = (
            {name: self.info.features[name] for name in self.format["columns"]} if decodes else {}
        )
        if images := [name for name, f in shown.items() if isinstance(f, Image) and f.decode]:
            examples = [self.data[name][0].as_py() for name in images]
            pace = pace_for(examples, shown[images[0]].origin)
            if pace.threads > 1:
                return decode_in_order(self.__getitem__, range(len(self)), pace)
        rows: Iterator[Any] = super().__iter__()
        return rows

    def _getitem(self, key: Any, **keywords: Any) -> Any:
        """Resized images go straight into a batch of tensors. The parent converts the rest."""
        is_fast = self._format_type in FAST_FORMATS and isinstance(key, list | slice | range)
        if keywords or not is_fast or self._format_kwargs or self._output_all_columns:
            return super()._getitem(key, **keywords)
        features, shown = self.info.features, self.format["columns"]
        fused = [n for n in shown if isinstance(features[n], Image) and resizes(features[n])]
        table = fused and super()._getitem(key, format_type="arrow", format_columns=None)
        if not (table and all(features[name].decode for name in fused)):
            return super()._getitem(key)
        batch = super()._getitem(key, format_columns=[n for n in shown if n not in fused])
        batch |= Tensors(self._format_type, None).columns(table, features, fused)
        return {name: batch[name] for name in features if name in batch}

    @wraps(datasets.Dataset.batch)
    def batch(self, *arguments: Any, **keywords: Any) -> Any:
        batched = super().batch(*arguments, **keywords)
        for name, feature in resizing_columns(self.info.features).items():
            if isinstance(feature, Image):
                images = recast(feature, type(feature), is_frame=False)
                batched.info.features[name] = datasets.List(images)
        return batched

    @wraps(datasets.Dataset.map)
    def map(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(feature, Json) for feature in leaves(self.info.features)):
            _require(_WRITE, "`map` would round the numbers in Json columns", "use a stream")
        mapped = super().map(*arguments, **keywords)
        resizing = resizing_columns(keywords.get("features") or self.info.features)
        return _claim(_resizing(mapped, resizing), _origins(self.info.features))

    @wraps(datasets.Dataset.save_to_disk)
    def save_to_disk(self, *arguments: Any, **keywords: Any) -> Any:
        skipping = [
            name for name, o in _origins(self.info.features).items() if o.on_error == "skip"
        ]
        version, fingerprint = self.info.version, self._fingerprint
        if resizes(self.info.features):  # What is saved gives other images, so it is another.
            self._fingerprint = internals.Hasher.hash([fingerprint, "saved"])
        self.info.version = replace(
            version or datasets.Version("0.0.0"), description=SAVED_MARK + json.dumps(skipping)
        )
        try:
            return super().save_to_disk(*arguments, **keywords)
        finally:
            self.info.version, self._fingerprint = version, fingerprint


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
    """`datasets` spells out its own class wherever it derives a dataset."""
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
    # The first release left no mark.
    if info.builder_name == "webdataset" and looks_exported(info.features):
        files = (file["filename"] for file in dataset.cache_files)
        if any(re.search(r"data-\d+-of-\d+\.arrow$", file) for file in files):
            return []
    return None


def _concatenate(stock: Stock, dsets: list[Any], *arguments: Any, **keywords: Any) -> Any:
    """A join rebuilds its features from the Arrow schema, in stock's classes."""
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
                    "another builder's dataset to the features of ours, or join them as streams."
                )
            origins[name] = replace(known, grants=known.grants | origin.grants)
    resizing = {n: f for d in dsets for n, f in resizing_columns(d.info.features).items()}
    joined = stock([_resizing(d, resizing) for d in dsets], *arguments, **keywords)
    return _claim(_resizing(joined, resizing), origins)


def _resizing(dataset: Any, columns: dict[str, Any]) -> Any:
    """The dataset with the keywords of these columns on its plain images of the same names."""
    if columns:
        dataset = copy.copy(dataset)
        dataset._info = dataset.info.copy()
        dataset.info.features = with_resizing(dataset.info.features, columns)
    return dataset


def _write_exactly(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """The writer would store resized images, and round JSON. We hand it members and strings."""
    feature = self.type or self.try_type
    if resizes(feature) and isinstance(self.data, list):
        self.data = unresized(self.data)
    if any(isinstance(leaf, Json) for leaf in leaves(feature)):
        string = datasets.Value("string")
        strings = map_leaves(feature, lambda leaf: string if isinstance(leaf, Json) else leaf)
        texts = [json_as_text(value, feature) for value in self.data]
        array = pa.array(type(self)(texts, try_type=strings))
        if array.type == internals.get_nested_type(strings):
            self.get_inferred_type = lambda: feature
            return internals.cast_array_to_feature(array, feature)
    return stock(self, *arguments, **keywords)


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
