"""The one place, and the one port, at which the releases saw the shards.

What a release stores is named after its shards' absolute paths, times and addresses. So the
tests put the shards back exactly there, and take turns if several processes run them.
"""

import hashlib
import json
import shutil
import tarfile
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from filelock import FileLock

from tests.servers import Server, running, serve_hub

ARCHIVES = Path(__file__).parents[2] / "fixtures/released"
RELEASES = ("545d707", "c560d30")
SITE = Path("/tmp/webdataset-builder-released")
SHARDS, STORED = SITE / "shards", SITE / "stored"
PORT = 24817  # Below the ports that systems hand out by themselves.
BASES = {"local": SHARDS, "http": f"http://127.0.0.1:{PORT}", "hub": "hf://datasets/org/repo"}


@cache
def record(release):
    """What the release gave when it ran the programs."""
    with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
        return json.load(archive.extractfile("record.json"))


def each_stored(kind):
    return [(release, name) for release in RELEASES for name in record(release)[kind]]


def unpack(name, folder):
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@contextmanager
def unpacked_shards():
    """A folder beside the site, so that renaming it keeps the shards' times."""
    with tempfile.TemporaryDirectory(dir=SITE.parent) as folder:
        unpack("shards", shards := Path(folder, "shards"))
        yield shards


@contextmanager
def occupied(shards):
    with FileLock(f"{SITE}.lock", mode=0o666):
        shutil.rmtree(SITE, ignore_errors=True)  # A killed run leaves it behind.
        STORED.mkdir(parents=True)
        shards.rename(SHARDS)
        try:
            yield
        finally:
            SHARDS.rename(shards)
            shutil.rmtree(SITE)


class _ServerAtPort(Server):
    def server_bind(self):
        self.server_address = "127.0.0.1", PORT
        super().server_bind()


def _etag(path):
    """What is stored holds these tags, so they must not follow changes to the test servers."""
    return hashlib.sha256(f"{path.name} {path.stat().st_mtime_ns}".encode()).hexdigest()


@contextmanager
def serving(host):
    """Yields the server that sends the shards' bytes, or None if they are local."""
    with mock.patch("tests.servers.etag_of", _etag):
        if host == "hub":
            with serve_hub(SHARDS) as hub:
                yield hub.cdn
        elif host == "http":
            with running(_ServerAtPort(SHARDS)) as server:
                yield server
        else:
            yield None
