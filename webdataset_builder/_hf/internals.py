"""All that we rely on in `datasets` beyond its top level, and the means to patch it."""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import datasets
from datasets import packaged_modules
from datasets.arrow_dataset import update_metadata_with_features
from datasets.builder import Key
from datasets.data_files import DataFilesDict, DataFilesList, sanitize_patterns
from datasets.exceptions import DatasetGenerationError
from datasets.features.features import (
    cast_to_python_objects,
    decode_nested_example,
    encode_nested_example,
    get_nested_type,
    require_decoding,
)
from datasets.fingerprint import Hasher
from datasets.formatting import get_formatter
from datasets.formatting.formatting import LazyDict, LazyRow
from datasets.iterable_dataset import ExamplesIterable
from datasets.table import InMemoryTable, cast_array_to_feature, concat_tables
from datasets.utils.file_utils import cached_path, hash_url_to_filename
from packaging.version import Version

__all__ = [
    "DataFilesDict",
    "DataFilesList",
    "DatasetGenerationError",
    "Hasher",
    "InMemoryTable",
    "Key",
    "LazyDict",
    "LazyRow",
    "cached_path",
    "cast_array_to_feature",
    "cast_to_python_objects",
    "concat_tables",
    "decode_nested_example",
    "encode_nested_example",
    "get_formatter",
    "get_nested_type",
    "hash_url_to_filename",
    "packaged_modules",
    "require_decoding",
    "sanitize_patterns",
    "update_metadata_with_features",
]

Stock = Callable[..., Any]
"""A function of `datasets` as it was before we wrapped it."""
Node: Any = ExamplesIterable.__base__
"""A link in the chain of iterables that an `IterableDataset` reads."""
ArrayXD = datasets.Array2D | datasets.Array3D | datasets.Array4D | datasets.Array5D
# Older versions fail to build a cache if some shard has given no table.
NEEDS_EVERY_SHARD = Version(datasets.__version__) < Version("5.2")

# Without one of these, our builder would be passed over, or would write wrong caches.
_FOR_THE_BUILDER = (
    "packaged_modules:_PACKAGED_DATASETS_MODULES",
    "builder:ArrowBasedBuilder._create_builder_config",
    "builder:ArrowBasedBuilder._download_and_prepare",
    "builder:ArrowBasedBuilder._prepare_split",
    "builder:ArrowBasedBuilder._get_examples_iterable_for_split",
    "iterable_dataset:ExamplesIterable._init_state_dict",
)
_FOR_TABLES = (
    "iterable_dataset:IterableDataset._prepare_ex_iterable_for_iteration",
    "iterable_dataset:IterableDataset._head",
    "iterable_dataset:shift_ex_examples_rngs",
    "iterable_dataset:DataSourcesShufflingDisallowed",
    "iterable_dataset:_maybe_share_with_torch_persistent_workers",
    "iterable_dataset:FormattedExamplesIterable._iter_arrow",
    "iterable_dataset:CyclingMultiSourcesExamplesIterable._get_indices_iterator",
    "formatting.np_formatter:NumpyFormatter._tensorize",
    "formatting.np_formatter:NumpyFormatter._recursive_tensorize",
    "formatting.np_formatter:NumpyFormatter._consolidate",
)
_STREAM_ATTRIBUTES = (
    "_ex_iterable _formatting _distributed _token_per_repo_id _starting_state_dict _epoch"
)
# We do the work of these nodes ourselves. Another parameter would mean that the work has changed.
_NODE_PARAMETERS = {
    "BufferShuffledExamplesIterable": "ex_iterable buffer_size generator",
    "CyclingMultiSourcesExamplesIterable": "ex_iterables stopping_strategy",
    "FormattedExamplesIterable": (
        "ex_iterable formatting features token_per_repo_id force_convert_to_python"
    ),
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "ex_iterables",
    "RandomlyCyclingMultiSourcesExamplesIterable": (
        "ex_iterables generator probabilities stopping_strategy"
    ),
    "RebatchedArrowExamplesIterable": (
        "ex_iterable batch_size drop_last_batch force_convert_to_arrow"
    ),
    "RepeatExamplesIterable": "ex_iterable num_times",
    "SelectColumnsIterable": "ex_iterable column_names",
    "SkipExamplesIterable": "ex_iterable n block_sources_order_when_shuffling split_when_sharding",
    "StepExamplesIterable": "ex_iterable step offset",
    "TakeExamplesIterable": "ex_iterable n block_sources_order_when_shuffling split_when_sharding",
    "VerticallyConcatenatedMultiSourcesExamplesIterable": "ex_iterables",
}


def find(path: str) -> Any:
    """What `module:name` names inside `datasets`, or None if this version lacks it."""
    try:
        return pkgutil.resolve_name(f"datasets.{path}")
    except (ImportError, AttributeError):
        return None


def builder_changes() -> list[str]:
    """What our builder cannot do without, and this version lacks."""
    return [path for path in _FOR_THE_BUILDER if find(path) is None]


def stream_changes() -> Iterator[str]:
    """What this version has changed that streams of tables rely on. Streams of rows do not."""
    yield from (path for path in _FOR_TABLES if find(path) is None)
    assigned = inspect.unwrap(datasets.IterableDataset.__init__).__code__.co_names
    for name in _STREAM_ATTRIBUTES.split():
        if name not in assigned:
            yield f"iterable_dataset:IterableDataset.{name}"
    for name, parameters in _NODE_PARAMETERS.items():
        node = find(f"iterable_dataset:{name}")
        if node is None or _parameters(node.__init__) != parameters:
            yield f"iterable_dataset:{name}"


@cache
def _parameters(method: Callable[..., Any]) -> str:
    return " ".join(list(inspect.signature(method).parameters)[1:])


def torchcodec_audio_decoder() -> type:
    """Imported late, because it imports torch."""
    from datasets.features._torchcodec import AudioDecoder

    decoder: type = AudioDecoder
    return decoder


class Patches(ExitStack):
    def set_item(self, table: dict[str, Any], key: str, value: object) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def append(self, items: list[str], item: str) -> None:
        self.callback(items.remove, item)
        items.append(item)

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, then its arguments. A missing one is skipped."""
        if (original := find(path)) is None:
            return

        @wraps(original)
        def function(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        module, _, qualified = path.partition(":")
        cls, _, name = qualified.rpartition(".")
        owner = find(f"{module}:{cls}")
        self.callback(setattr, owner, name, original)
        setattr(owner, name, function)


class Wrappers:
    """Wrappers by the path of their target, which are in place all together or not at all."""

    def __init__(self, by_path: dict[str, Callable[..., Any]]) -> None:
        self._by_path = by_path
        self._lock = threading.Lock()
        self._patches: Patches | None = None

    def missing(self) -> list[str]:
        return [path for path in self._by_path if find(path) is None]

    def install(self) -> None:
        if self._patches is not None:
            return
        with self._lock, Patches() as patches:
            if self._patches is None:
                for path, wrapper in self._by_path.items():
                    patches.wrap(path, wrapper)
                self._patches = patches.pop_all()

    def uninstall(self) -> None:
        with self._lock:
            if self._patches is not None:
                self._patches.close()
            self._patches = None
