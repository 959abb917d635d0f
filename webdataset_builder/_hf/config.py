"""The builder's configuration, and the settings that it takes from `datasets`."""

from dataclasses import dataclass
from typing import Any

import datasets

from .._options import OPTION_NAMES, Options
from .._storage.access import Access
from .._storage.retries import Patience

# What a dataset's card may set: a stranger describes their format, but does not steer our reading.
FORMAT_OPTIONS = ("key_rule", "case_sensitive", "decoders")
# What changes the content of a cache.
CACHE_OPTIONS = (*FORMAT_OPTIONS, "columns", "missing", "on_error", "media")
# These change it too, but enter its name only where they are set.
SUBSET_OPTIONS = ("filters", "join", "join_on")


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
        later = OPTION_NAMES[OPTION_NAMES.index("max_member_size") + 1 :]
        return {
            name: value
            for name, value in vars(self).items()
            if name not in later or value is not getattr(Options, name)
        }


def options_of(config: WebDatasetConfig) -> Options:
    return Options(**{name: getattr(config, name) for name in OPTION_NAMES})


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
