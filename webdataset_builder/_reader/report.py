"""What becomes of problems, and the account of all that one pass leaves out."""

import warnings

from .._errors import SchemaError, WebDatasetError, logger, public_url
from .._options import OnError, OnUnknownField

# JSON that uses data as its keys would otherwise cause a warning for every sample.
MOST_WARNINGS = 1000


class Report:
    def __init__(
        self,
        on_error: OnError = "skip",
        on_unknown_field: OnUnknownField = "ignore",
        is_muted: bool = False,
    ) -> None:
        self.on_error, self.on_unknown_field, self.is_muted = on_error, on_unknown_field, is_muted
        self.damage: list[WebDatasetError] = []
        """The errors of the shards whose rest was skipped."""
        self._warned: set[str] = set()
        self._bad_samples = self._left_out = 0
        self._example = ""

    def bad_sample(self, error: WebDatasetError) -> None:
        if self.on_error == "raise":
            raise error
        self._bad_samples += 1
        self._log("Skipped a sample (%d so far): %s", self._bad_samples, error.finding)

    def bad_shard(self, error: WebDatasetError, whole_samples: int) -> None:
        if self.on_error == "raise":
            raise error
        self.damage.append(error)
        message = "Skipped the rest of a shard after %d whole samples: %s"
        self._log(message, whole_samples, error.finding)

    def unknown_field(self, name: str, error: SchemaError) -> None:
        has_room = len(self._warned) < MOST_WARNINGS
        if self.on_unknown_field == "warn" and has_room and name not in self._warned:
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
        if self._bad_samples or self.damage:
            message = "In all, skipped %d samples and the unreadable rest of %d shards"
            self._log(message, self._bad_samples, len(self.damage))

    def _log(self, message: str, *arguments: object) -> None:
        if not self.is_muted:
            logger.warning(message, *arguments)

    def _warn(self, message: str) -> None:
        if not self.is_muted:
            warnings.warn(message, stacklevel=2)
