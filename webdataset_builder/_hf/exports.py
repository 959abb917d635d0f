"""What the command line needs of `datasets`.

`datasets` patches `open` and `os` in a module that defines a builder, so do not use them here.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._columns.selection import splits_of
from .._errors import SchemaError
from .._index.shard import Shard
from .._options import Options
from .._storage.access import Access
from .._storage.storage import Storage
from .._tar.keys import KEY, URL
from . import internals
from .card import card_beside
from .features.media import MEDIA
from .registry import registered
from .rows.values import Row, holds_media, map_media
from .webdataset import WebDataset

Files = Mapping[str, list[str]]
"""URLs by split."""


def card_of(
    address: Mapping[str, str] | None, shards: Sequence[Shard], storage: Storage
) -> datasets.DatasetInfo:
    """The card of the dataset at an address, or else the one beside the shards."""
    if not address:
        return card_beside(shards, storage)
    with registered():
        options = storage.access.storage_options or None
        return datasets.load_dataset_builder(**address, storage_options=options).card


def read_shards(
    files: Files, options: Options, access: Access, card: datasets.DatasetInfo
) -> dict[str, datasets.IterableDataset]:
    """A stream for each split, whose features hold every value."""
    given = options.by_name() | {"infer_samples": "all", "storage_options": access.storage_options}
    return dict(WebDataset(data_files=_resolved(files), info=card, **given).as_streaming_dataset())


class ParquetExport(WebDataset):
    """`__url__` holds only the shard's name, so that an export reveals no local path."""

    @classmethod
    def of(cls, files: Files, options: Options, access: Access, card: datasets.DatasetInfo) -> Self:
        given = options.by_name() | {"storage_options": access.storage_options}
        return cls(data_files=_resolved(files), dataset_name="data", info=card, **given)

    def write(self, folder: str, shard_size: int, shows_progress: bool) -> dict[str, int]:
        """Returns the number of rows in each split."""
        if not shows_progress:
            datasets.disable_progress_bars()
        self.download_and_prepare(folder, file_format="parquet", max_shard_size=shard_size)
        return {str(name): split.num_examples for name, split in self.info.splits.items()}

    def _generate_tables(self, shards: list[Shard]) -> Iterator[tuple[Any, pa.Table]]:
        for key, table in super()._generate_tables(shards):
            names = pc.replace_substring_regex(table[URL], "(?s).*/", "")
            yield key, table.set_column(table.schema.get_field_index(URL), URL, names)


def folder_features(kind: str, classes: list[str]) -> dict[str, Any]:
    """The features of a folder of media without metadata."""
    return {
        kind: MEDIA[kind](),
        **({"label": datasets.ClassLabel(names=classes)} if classes else {}),
    }


def listed_rows(
    kind: str, files: list[str], access: Access
) -> tuple[dict[str, Any], list[tuple[str, Row]]]:
    """What `imagefolder` or its kin reads from the metadata among `files`, with media as paths.

    Each row comes with the first file that it names.
    """
    load = partial(datasets.load_dataset, f"{kind}folder", storage_options=access.storage_options)
    try:
        stream = load(data_files=_resolved({"train": files}), split="train", streaming=True)
    except ValueError as error:
        remedy = "Correct them, or pass key_rule='first_dot' to take only the other files"
        raise SchemaError(f"the metadata cannot be read: {error}", remedy) from error

    def first_path(row: Row) -> str:
        paths: list[str] = []
        map_media(row, features, lambda path, *_: paths.append(path))
        return next(iter(paths), "")

    # The stream itself would encode its rows, which for sound takes torchcodec.
    features = stream.features
    return features, [(first_path(row), row) for _, row in stream._ex_iterable]


def has_media(table: str, access: Access) -> bool:
    given = {"data_files": table, "storage_options": access.storage_options}
    return holds_media(datasets.load_dataset("parquet", streaming=True, **given)["train"].features)


def read_parquet(
    address: Mapping[str, Any], options: Options, access: Access
) -> tuple[dict[str, datasets.IterableDataset], set[str]]:
    """A stream for each split, and all their files. `columns` never drop the key."""
    given = {**address, "storage_options": access.storage_options}
    with registered():
        builder = datasets.load_dataset_builder(**given)
        splits = builder.as_streaming_dataset()
        if options.filters:
            features = next(iter(splits.values())).features or datasets.Features()
            is_flat = isinstance(options.filters[0], tuple)
            choices = [options.filters] if is_flat else options.filters
            filters = [[_nested(condition, features) for condition in each] for each in choices]
            _check_types(filters, features.arrow_schema)
            splits = datasets.load_dataset(**given, streaming=True, filters=filters)
    if columns := options.columns:
        entries = columns if isinstance(columns, Mapping) else {name: name for name in columns}
        renamed = {entry: name for name, entry in entries.items() if entry != name}
        for split, rows in splits.items():
            keys = {KEY}.intersection(rows.column_names or ()).difference(entries.values())
            splits[split] = rows.select_columns([*entries.values(), *keys]).rename_columns(renamed)
    return dict(splits), set().union(*builder.config.data_files.values())


def _resolved(files: Files) -> Any:
    """`datasets` would take each name for a pattern, and look at each file in turn."""
    return internals.DataFilesDict((s, internals.DataFilesList(files[s], [])) for s in files)


def _nested(condition: tuple[str, str, Any], columns: Collection[str]) -> tuple[Any, ...]:
    """The Parquet builder takes a path into a struct as a tuple."""
    name, operator, value = condition
    if found := [(column, *path) for column, path in splits_of(name) if column in columns]:
        return found[0], operator, value
    raise ValueError(f"--filter names {name!r}, which does not exist. Use one of {list(columns)}.")


def _check_types(filters: list[Any], schema: pa.Schema) -> None:
    try:
        pa.Table.from_batches([], schema).filter(pq.filters_to_expression(filters))
    except pa.ArrowException as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"--filter does not fit the types of the columns: {cause}") from None


def decode_fully(kind: str, value: dict[str, Any]) -> None:
    """Raises what a user would meet. Sound and video are decoded lazily, so they are read too."""
    feature = MEDIA[kind]()

    def read(stored: dict[str, Any]) -> None:
        decoded = feature.decode_example(stored)
        if kind == "audio":
            decoded["array"]
        elif kind == "video":
            for frame in range(len(decoded)):
                decoded[frame]

    feature.guarded(read, value)
