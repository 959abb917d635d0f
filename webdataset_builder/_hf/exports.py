"""What the command line needs of `datasets`: a card, Parquet, and media decoders."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from .._columns.paths import splits_of
from .._columns.types import Schema
from .._options import Options
from .._tar.keys import KEY
from .._writer.card import card_text, split_infos
from .features.media import MEDIA
from .features.schemas import features_of
from .layout import format_options
from .parquet import ParquetExport
from .registry import registered
from .webdataset import WebDataset
from .write import for_card


def card_yaml(
    schema: Schema,
    options: Options,
    paths: Mapping[str, list[str]],
    counts: Mapping[str, int],
    sizes: Mapping[str, int],
) -> str:
    features = features_of({name: for_card(type_) for name, type_ in schema.items()})
    info = {"features": features._to_yaml_list(), "splits": split_infos(counts, sizes)}
    return card_text(paths, format_options(options), info)


def write_parquet(
    files: Mapping[str, list[str]],
    options: Options,
    storage_options: dict[str, Any],
    scratch: Path,
    shard_size: int,
    shows_progress: bool,
) -> tuple[list[Path], dict[str, int]]:
    """The Parquet files, somewhere under `scratch`, and the number of rows in each split."""
    if not shows_progress:
        datasets.disable_progress_bars()
    builder = ParquetExport(
        data_files=files,
        dataset_name="data",
        storage_options=storage_options,
        **options.by_name(),
    )
    folder = scratch / "parquet"
    builder.download_and_prepare(str(folder), file_format="parquet", max_shard_size=shard_size)
    counts = {split: builder.info.splits[split].num_examples for split in files}
    return sorted(folder.glob("*.parquet")), counts


def read_shards(
    files: Mapping[str, list[str]], options: Options, storage_options: dict[str, Any]
) -> dict[str, datasets.IterableDataset]:
    """A stream for each split, whose features hold every value."""
    given = options.by_name() | {"infer_samples": "all"}
    builder = WebDataset(data_files=files, storage_options=storage_options, **given)
    return dict(builder.as_streaming_dataset())


def files_of_splits(address: Mapping[str, Any]) -> dict[str, list[str]]:
    with registered():
        files = datasets.load_dataset_builder(**address).config.data_files
    return {str(split): list(urls) for split, urls in files.items()}


def read_parquet(
    address: Mapping[str, Any], options: Options, storage_options: dict[str, Any]
) -> dict[str, datasets.IterableDataset]:
    """A stream for each split. The key is kept whichever columns are selected."""
    load = partial(datasets.load_dataset, **address, storage_options=storage_options)
    with registered():
        splits = load(streaming=True)
        if options.filters:
            features = next(iter(splits.values())).features or datasets.Features()
            is_flat = isinstance(options.filters[0], tuple)
            choices = [options.filters] if is_flat else options.filters
            filters = [[_nested(condition, features) for condition in each] for each in choices]
            _check_types(filters, features.arrow_schema)
            splits = load(streaming=True, filters=filters)
    if columns := options.columns:
        entries = columns if isinstance(columns, Mapping) else {name: name for name in columns}
        renamed = {entry: name for name, entry in entries.items() if entry != name}
        for split, rows in splits.items():
            keys = {KEY}.intersection(rows.column_names or ()).difference(entries.values())
            splits[split] = rows.select_columns([*entries.values(), *keys]).rename_columns(renamed)
    return {str(split): rows for split, rows in splits.items()}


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
