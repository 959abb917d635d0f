"""Requests to any other fsspec file system, seekable or not."""

from collections.abc import Generator
from contextlib import suppress
from zipfile import BadZipFile

from .._errors import AccessError, MissingShardError
from .access import Access
from .answers import failure_of
from .transport import Reply, Request, Transient

PIECE = 1 << 20
# Each file system has errors of its own for a lost connection, so all are retried but these.
_LASTING = ValueError, TypeError, LookupError, ImportError, NotImplementedError, BadZipFile


class GenericTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access

    def __call__(self, request: Request) -> Generator[Reply | bytes, None, None]:
        try:
            fs, path = self._access.file_system(self._url)
            info = fs.info(path)
            tags = [info[name] for name in ("ETag", "etag", "mtime") if name in info]
            with fs.open(path, "rb") as file:
                start = 0
                with suppress(ValueError, NotImplementedError):
                    if request.start and file.seekable():
                        file.seek(request.start)
                        start = request.start
                yield Reply(start, info.get("size") or None, str(tags[0]) if tags else None)
                while piece := file.read(PIECE):
                    yield piece
        except Exception as error:
            raise _failure(error) from None


def _failure(error: Exception) -> Exception:
    # zipfile reports a failed read of the archive's end as a bad archive.
    if failure := failure_of(error.__context__ if isinstance(error, BadZipFile) else error):
        return failure
    if isinstance(error, FileNotFoundError):
        return MissingShardError("there is no such file", "Check the address")
    if isinstance(error, PermissionError):
        return AccessError("access is denied", "Check `storage_options`")
    return error if isinstance(error, _LASTING) else Transient(type(error).__name__)
