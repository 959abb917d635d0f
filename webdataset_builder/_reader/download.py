"""Downloads a remote shard for a cache build, with the recovery that streams have."""

from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from .._storage.atomic import write_atomically
from .._storage.source import Source


def download(source: Source, path: Path, force: bool) -> None:
    """A copy is reused while the host reports the size and tag that it was fetched under."""
    identity, record = repr(tuple(source.stat())), path.with_name(f"{path.name}.identity")
    with FileLock(f"{path}.lock"):
        with suppress(FileNotFoundError):
            if not force and path.exists() and record.read_text() == identity:
                return
        with write_atomically(path) as file, closing(source.open()) as pieces:
            file.writelines(pieces)
        record.write_text(identity)
