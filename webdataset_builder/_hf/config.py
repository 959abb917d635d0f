"""The builder's configuration, and the settings that it takes from `datasets`."""

from dataclasses import dataclass
from typing import Any

import datasets

from .._options import OPTION_NAMES, Options
from .._storage.access import Access, Patience

# The options that a folder's cache is named after even at their defaults, as in version 1.
_ALWAYS_NAMED = [
    "columns",
    "missing",
    "case_sensitive",
    "decoders",
    "key_rule",
    "infer_samples",
    "on_unknown_field",
    "on_error",
    "media",
    "index_files",
    "shuffle",
    "seed",
    "rank",
    "world_size",
    "remainder",
    "num_threads",
    "mmap",
    "max_member_size",
]


@dataclass(eq=False)
class WebDatasetConfig(Options, datasets.BuilderConfig):
    """The options of `load_dataset("webdataset", ...)`."""

    def __post_init__(self) -> None:
        datasets.BuilderConfig.__post_init__(self)
        # Only a card gives unresolved patterns. The builder checks what it takes from a card.
        if not isinstance(self.data_files, datasets.data_files.DataFilesPatternsDict):
            self.validate()

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` names a folder's cache after this, so a new option must not show in it."""
        later = set(OPTION_NAMES).difference(_ALWAYS_NAMED)
        return {
            name: value
            for name, value in vars(self).items()
            if name not in later or value is not getattr(Options, name)
        }


def access_with(token: str | bool | None, storage_options: dict[str, Any] | None) -> Access:
    config = datasets.config
    patience = Patience(
        read_retries=config.STREAMING_READ_MAX_RETRIES,
        read_pause=config.STREAMING_READ_RETRY_INTERVAL,
        open_tries=config.STREAMING_OPEN_MAX_RETRIES,
        open_pause=config.STREAMING_OPEN_RETRY_INTERVAL,
        unavailable_pause=config.STREAMING_READ_SERVER_UNAVAILABLE_RETRY_INTERVAL,
        rate_limit_pause=config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL,
    )
    return Access(token, storage_options or {}, config.HF_ENDPOINT, patience)
