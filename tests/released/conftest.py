"""Unpacks the release from Git's history and has it store things, once for all test processes."""

import io
import os
import pickle
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.released.programs import Site
from tests.released.shards import write_shards
from tests.servers import Server, running

RELEASE = "545d707"
ROOT = Path(__file__).parents[2]


class _ServerAt(Server):
    """Caches and states name their shards' address, so each server takes the same port."""

    def __init__(self, site):
        self._port = site.port
        super().__init__(site.shards)

    def server_bind(self):
        self.server_address = "127.0.0.1", self._port
        super().server_bind()


@pytest.fixture(scope="session", autouse=True)
def history():
    if not (ROOT / ".git").exists():
        pytest.skip("the release is unpacked from Git's history")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "released"
    folder.mkdir(exist_ok=True)
    # A socket that is bound but does not listen keeps the port free for our servers.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with FileLock(folder / "port.lock"):
            port_file = folder / "port"
            is_first = not port_file.exists()
            reserved.bind(("127.0.0.1", 0 if is_first else int(port_file.read_text())))
            site = Site(folder, reserved.getsockname()[1])
            if is_first:
                port_file.write_text(str(site.port))
                _store(site)
        yield site


def unpack_release(release):
    git = ["git", "archive", RELEASE, "webdataset_builder", "pyproject.toml"]
    archive = subprocess.run(git, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(release, filter="data")


def _store(site):
    unpack_release(release := site.folder / "release")
    write_shards(site.shards)
    script = [sys.executable, "-m", "tests.released.store", str(site.folder), str(site.port)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(release), str(ROOT)])}
    with running(_ServerAt(site)):
        subprocess.run(script, cwd=release, env=env, check=True)


@pytest.fixture(scope="session")
def released(site):
    """What `store.py` recorded."""
    return pickle.loads((site.folder / "record.pickle").read_bytes())


@pytest.fixture
def server(site):
    with FileLock(site.folder / "port.lock"), running(_ServerAt(site)) as server:
        yield server
