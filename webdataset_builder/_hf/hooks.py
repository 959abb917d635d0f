"""The places where `datasets` offers no extension point, and we wrap a method instead.

Each wrapper acts only on our streams, features or references, and passes all else through.
"""

import threading
from typing import Any

import datasets
import pyarrow as pa

from .._columns.types import MEDIA_STORAGE
from .._errors import WebDatasetError
from .._shards.references import embedded
from .._tar.keys import KEY, URL
from . import host
from .decoding import decode_all, decode_in_order, name_sample, name_sample_in, pace_for
from .features import Audio, Image, Json, OurMedia, Ours, adopt, is_stored, origin_of
from .patches import Patches, Stock
from .stream_hooks import wrap_streams
from .tensors import FAST_FORMATS
from .values import json_as_text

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
    wrap_streams(patches)
    patches.wrap(host.TypedSequence, "_arrow_array", _write_exact_json)
    patches.wrap(datasets.Dataset, "__iter__", _iter_on_threads)
    patches.wrap(datasets.Dataset, "map", _keep_our_features)
    patches.wrap(datasets.Dataset, "cast_column", _keep_our_features)
    patches.wrap(datasets.Features, "from_dict", _features_from_dict)
    patches.wrap(datasets.Features, "decode_example", _decode_example)
    patches.wrap(datasets.Features, "decode_batch", _decode_batch)
    patches.wrap(datasets.Features, "decode_column", _decode_column)
    for media in (datasets.Image, datasets.Audio, datasets.Video):
        patches.wrap(media, "embed_storage", _embed_references)
    patches.wrap(host.parquet, "query_table", _embed_in_parquet)
    if not datasets.config.TORCHCODEC_AVAILABLE:
        # Stock's could only raise, as it would after a `map` that dropped our two columns.
        patches.set_item(host.FEATURE_TYPES, "Audio", Audio)
    return patches


def _iter_on_threads(stock: Stock, self: Any) -> Any:
    """Stock decodes one row at a time. A user's transform may not expect threads, so gets none."""
    decodes = len(self) and self.format["type"] in (None, *FAST_FORMATS)
    shown = self.format["columns"] if decodes else ()
    images = [n for n in shown if isinstance(self.features[n], Image) and self.features[n].decode]
    if images:
        examples = [self.data[name][0].as_py() for name in images]
        pace = pace_for(examples, self.features[images[0]].origin)
        if pace.threads > 1:
            return decode_in_order(self.__getitem__, range(len(self)), pace)
    return stock(self)


def _keep_our_features(stock: Stock, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """The result's features come from a cache file or from the user, and know no origin."""
    result = stock(self, *arguments, **keywords)
    if origin := origin_of(self.features):
        result.info.features = adopt(result.features, origin)
    return result


def _features_from_dict(stock: Stock, cls: type, dic: dict[str, Any]) -> Any:
    """Features that are read back, as by `load_from_disk`, come in the parent classes."""
    features = stock(cls, dic)
    return adopt(features) if KEY in features and URL in features else features


def _write_exact_json(stock: Stock, self: Any, type: Any = None) -> Any:
    """A cached `map` writes JSON with an encoder of its own, which rounds. We hand it text."""
    feature = self.type or self.try_type
    as_text = host.visit(feature, lambda f: datasets.Value("string") if isinstance(f, Json) else f)
    if as_text != feature:
        texts = [json_as_text(value, feature) for value in self.data]
        array = stock(host.TypedSequence(texts, try_type=as_text))
        if array.type == host.get_nested_type(as_text):
            return host.cast_array_to_feature(array, feature)
    return stock(self, type)


def _decode_example(stock: Stock, self: Any, example: Any, *arguments: Any, **keywords: Any) -> Any:
    is_ours = isinstance(next(iter(self.values()), None), Ours)
    if is_ours and list(example) == list(self) and not any(self._column_requires_decoding.values()):
        return dict(example)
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
    return stock(self, embedded(storage), *arguments, **keywords)


def _embed_in_parquet(stock: Stock, *arguments: Any, **keywords: Any) -> pa.Table:
    """`to_parquet` embeds nothing."""
    table = stock(*arguments, **keywords)
    for number, field in enumerate(table.schema):
        if field.type == MEDIA_STORAGE:
            chunks = [embedded(chunk) for chunk in table.column(number).chunks]
            table = table.set_column(number, field, pa.chunked_array(chunks, field.type))
    return table
