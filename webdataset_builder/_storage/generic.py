"""Requests to any other fsspec file system, seekable or not."""

from collections.abc import Generator
from contextlib import suppress

from .._errors import AccessError, MissingShardError
from .access import Access
from .transport import Reply, Request, Transient

PIECE = 1 << 20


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
                with suppress(OSError, ValueError, NotImplementedError):
                    if request.start and file.seekable():
                        file.seek(request.start)
                        start = request.start
                yield Reply(start, info.get("size") or None, str(tags[0]) if tags else None)
                while piece := file.read(PIECE):
                    yield piece
        except FileNotFoundError:
            raise MissingShardError("there is no such file", "Check the address") from None
        except PermissionError:
            raise AccessError("access is denied", "Check `storage_options`") from None
        except OSError as error:
            raise Transient(type(error).__name__) from None
