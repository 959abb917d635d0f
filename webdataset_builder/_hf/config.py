"""The builder's configuration, and the settings that it takes from `datasets`."""

from dataclasses import dataclass
from typing import Any

import datasets

from .._options import OPTION_NAMES, Options
from .._storage.access import Access, Patience

# Version 1 of the cache of a folder is named after these options even at their defaults.
_ALWAYS_NAMED = (
    *("columns", "missing", "case_sensitive", "decoders", "key_rule", "infer_samples", "on_error"),
    *("media", "index_files", "shuffle", "seed", "rank", "world_size", "remainder", "num_threads"),
    "max_member_size",
)
# These shape no cache, but its name holds these values for them, whatever their defaults are.
_FIRST_DEFAULTS = {"on_unknown_field": "warn", "mmap": True}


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
        state = dict(vars(self))
        for name in OPTION_NAMES:
            if name not in _ALWAYS_NAMED and getattr(self, name) is getattr(Options, name):
                if name in _FIRST_DEFAULTS:
                    state[name] = _FIRST_DEFAULTS[name]
                else:
                    state.pop(name, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(item for item in state.items() if item not in _FIRST_DEFAULTS.items())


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
