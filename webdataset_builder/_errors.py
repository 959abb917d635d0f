"""One family of errors. Each says where, what went wrong, and what to do next."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

logger = logging.getLogger("webdataset_builder")

OR_SKIP = "or pass on_error='skip' to leave it out"


def public_url(url: str) -> str:
    """The URL without the parts that can hold a secret: user, password and query."""
    if re.search("https?://", url):
        return re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0])
    return re.sub(r"(?<=://)[^/]*:[^/]*@", "", url)


class WebDatasetError(ValueError):
    """Bad input. `shard`, `key`, `member` and `offset` are None where unknown."""

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        *,
        shard: str | None = None,
        key: str | None = None,
        member: str | None = None,
        offset: int | None = None,
    ) -> None:
        # One positional argument must do: pickle and torch's DataLoader rebuild errors that way.
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy
        self.shard, self.key, self.member, self.offset = shard, key, member, offset

    def in_shard(self, url: str) -> Self:
        self.shard = public_url(url)
        return self

    @property
    def finding(self) -> str:
        """Where and what, without the remedy."""
        place = {"shard": self.shard, "key": self.key, "member": self.member, "offset": self.offset}
        where = ", ".join(f"{name} {value!r}" for name, value in place.items() if value is not None)
        return f"{where}: {self.cause}" if where else self.cause

    def __str__(self) -> str:
        return f"{self.finding}. {self.remedy}." if self.remedy else self.finding


class ShardError(WebDatasetError):
    """A shard, or its index, cannot be read."""


class SampleError(WebDatasetError):
    """One sample cannot be read; its neighbours can."""


class SchemaError(WebDatasetError):
    """A value or a field does not fit the features."""


class DamagedShardError(ShardError):
    """The bytes of a shard are at fault: the only ShardError that `on_error="skip"` passes."""


class CutCompressionError(DamagedShardError):
    """Compressed data ends before its format says that it does."""


class UnclosedError(DamagedShardError):
    """A tar ends after a whole member, with no end-of-archive marker."""


class HeaderChecksumError(DamagedShardError):
    """A block lies where a header should, and is none."""


class TransferError(ShardError, ConnectionError):
    """A shard's host failed more often than the retry budget allows, or refused the request."""


class RetriesSpentError(TransferError):
    """The host is down or keeps failing, as opposed to refusing one request."""


class MissingShardError(ShardError, FileNotFoundError):
    """There is no file at a shard's address."""


class NotShardsError(MissingShardError):
    """What was named is there, but is something other than shards."""


class CountFileWarning(UserWarning):
    """Its argument is the ShardError that says which count file is malformed."""


class AccessError(ShardError, PermissionError):
    """A shard's host wants other credentials."""


@contextmanager
def naming(url: str) -> Iterator[None]:
    """Errors raised within name this shard, unless they name another file."""
    try:
        yield
    except WebDatasetError as error:
        error.in_shard(error.shard or url)
        raise


def damaged(
    cause: str,
    *,
    member: str | None = None,
    offset: int | None = None,
    kind: type[DamagedShardError] = DamagedShardError,
) -> ShardError:
    remedy = "Fetch or write the shard again, or pass on_error='skip' to keep its whole samples"
    return kind(cause, remedy, member=member, offset=offset)
