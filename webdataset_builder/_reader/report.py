"""What becomes of problems, and the account of all that one pass leaves out."""

import warnings

from .._errors import SchemaError, WebDatasetError, logger, public_url
from .._options import Options

# Keys that are used as data never stop being new.
MOST_WARNINGS = 1000


class Report:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.is_muted = False
        self._warned: set[str] = set()
        self._bad_samples = self._bad_shards = self._left_out = 0
        self._example = ""

    def bad_sample(self, error: WebDatasetError) -> None:
        if self.options.on_error == "raise":
            raise error
        self._bad_samples += 1
        self._log("Skipped a sample (%d so far): %s", self._bad_samples, error.finding)

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        if self.options.on_error == "raise":
            raise error
        self._bad_shards += 1
        message = "Skipped the rest of a shard after %d whole samples: %s"
        self._log(message, whole_samples, error.finding)

    def unknown_field(self, name: str, error: SchemaError) -> None:
        has_room = len(self._warned) < MOST_WARNINGS
        if self.options.on_unknown_field == "warn" and has_room and name not in self._warned:
            self._warned.add(name)
            is_last = len(self._warned) == MOST_WARNINGS
            self._warn(f"{error} No more are listed." if is_last else str(error))

    def left_out(self, url: str, names: list[str]) -> None:
        if names and not self._left_out:
            self._example = f"{', '.join(map(repr, names[:5]))} in {public_url(url)!r}"
        self._left_out += len(names)

    def odd_gaps(self, url: str, offsets: list[int]) -> None:
        if offsets:
            self._warn(
                f"shard {public_url(url)!r} has a run of zeros at offset {offsets[0]}. Unless a "
                "tar with unusual padding ends there, members were wiped."
            )

    def close(self) -> None:
        if self._left_out:
            self._warn(
                f"Left out {self._left_out} members that belong to no sample, such as "
                f"{self._example}. A member needs a suffix, and a name that starts with neither "
                "'.' nor '__'; see also the key_rule option."
            )
        if self._bad_samples or self._bad_shards:
            message = "In all, skipped %d samples and the unreadable rest of %d shards"
            self._log(message, self._bad_samples, self._bad_shards)

    def _log(self, message: str, *arguments: object) -> None:
        if not self.is_muted:
            logger.warning(message, *arguments)

    def _warn(self, message: str) -> None:
        if not self.is_muted:
            warnings.warn(message, stacklevel=2)
