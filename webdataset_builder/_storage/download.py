"""Downloads a remote shard for a cache build, with the recovery that streams have."""

import threading
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from .atomic import write_atomically
from .source import Source


def download(source: Source, path: Path, force: bool, abandoned: threading.Event) -> None:
    """A copy is reused while the host reports the size and tag that it was fetched under."""
    stat, record = source.stat(), path.with_name(f"{path.name}.identity")
    identity = repr(tuple(stat))
    with FileLock(f"{path}.lock"):
        with suppress(FileNotFoundError):
            if not force and any(stat) and path.exists():
                recorded = record.read_text()
                if recorded == identity or recorded == repr(tuple(source.former_stat())):
                    return
        with write_atomically(path) as file, closing(source.open()) as pieces:
            for piece in pieces:
                if abandoned.is_set():
                    raise InterruptedError
                file.write(piece)
            record.unlink(missing_ok=True)
        record.write_text(identity)
