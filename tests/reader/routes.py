"""Every way in which a shard's bytes reach the reader, under one signature."""

import gzip
import io
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support import ours, tar_bytes


class OneWayFile(io.RawIOBase):
    """Cannot seek, and gives fewer bytes than it is asked for."""

    def __init__(self, path):
        self._file = io.BytesIO(Path(path).read_bytes())

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._file.readinto(memoryview(buffer)[:30_011])


class OneWayFileSystem(LocalFileSystem):
    protocol = "oneway"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("oneway://"))

    def unstrip_protocol(self, name):
        return f"oneway://{self._strip_protocol(name)}"

    def _open(self, path, *_, **__):
        return OneWayFile(self._strip_protocol(path))


fsspec.register_implementation("oneway", OneWayFileSystem, clobber=True)


@dataclass
class Route:
    folder: Path
    kind: str
    streaming: bool

    @property
    def is_sequential(self):
        return self.kind != "local"

    def write(self, shard, name):
        """`shard` is a tar's bytes, or its members."""
        data = shard if isinstance(shard, bytes) else tar_bytes(shard)
        path = self.folder / f"{name}.tar"
        path.write_bytes(gzip.compress(data, 1, mtime=0) if self.kind == "gzip" else data)
        return f"oneway://{path}" if self.kind == "oneway" else str(path)

    def load(self, *shards, **options):
        urls = [self.write(shard, f"shard-{number}") for number, shard in enumerate(shards)]
        return ours(urls, streaming=self.streaming, **options)

    def rows(self, *shards, **options):
        return [without_url(row) for row in self.load(*shards, **options)]

    def column(self, name, *shards, **options):
        return [row[name] for row in self.load(*shards, **options)]


def without_url(row):
    return {name: value for name, value in row.items() if name != "__url__"}


def _routes(*names):
    @pytest.fixture(params=names)
    def fixture(request, tmp_path, use_sizes):
        # Small parts, so that a shard of a megabyte spans a dozen.
        use_sizes(part=1 << 16, smallest_part=1 << 16)
        kind, mode = request.param.split("-")
        return Route(tmp_path, kind, mode == "streaming")

    return fixture


route = _routes("local-cached", "local-streaming", "gzip-cached", "oneway-streaming")
mode = _routes("local-cached", "gzip-streaming")
cached = _routes("local-cached")
stream = _routes("local-streaming")
