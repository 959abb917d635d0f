"""What the command line needs of `datasets`: a card's features, Parquet, and media decoders."""

from pathlib import Path
from typing import Any

import datasets
import yaml

from .._columns.types import Schema
from .._options import OPTION_NAMES, Options
from .config import FORMAT_OPTIONS
from .features import MEDIA
from .schemas import features_of
from .webdataset import WebDataset


def card_yaml(schema: Schema, options: Options) -> str:
    card: dict[str, Any] = {"dataset_info": {"features": features_of(schema)._to_yaml_list()}}
    chosen = {name: getattr(options, name) for name in FORMAT_OPTIONS}
    if chosen := {n: value for n, value in chosen.items() if value != getattr(Options(), n)}:
        card["configs"] = [{"config_name": "default", **chosen}]
    return yaml.safe_dump(card, sort_keys=False, explicit_start=True) + "---"


def write_parquet(
    urls: list[str],
    options: Options,
    storage_options: dict[str, Any],
    scratch: Path,
    shard_size: int,
    shows_progress: bool,
) -> tuple[list[Path], int]:
    """The files, somewhere under `scratch`, and the number of rows."""
    if not shows_progress:
        datasets.disable_progress_bars()
    builder = WebDataset(
        data_files={"train": urls},
        dataset_name="data",
        storage_options=storage_options,
        **{name: getattr(options, name) for name in OPTION_NAMES},
    )
    folder = scratch / "parquet"
    builder.download_and_prepare(str(folder), file_format="parquet", max_shard_size=shard_size)
    return sorted(folder.glob("*.parquet")), builder.info.splits["train"].num_examples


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
