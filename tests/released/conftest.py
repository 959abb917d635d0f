import shutil

import pytest

from tests.released import site


@pytest.fixture(scope="session")
def shards():
    if not site.SITE.parent.is_dir() or site.SITE.resolve() != site.SITE:
        pytest.skip(f"what the releases stored belongs in {site.SITE}")
    with site.unpacked_shards() as folder:
        yield folder


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in site.RELEASES:
        site.unpack(release, folder / release)
    return folder


@pytest.fixture
def restore(shards, archives):
    """Puts the shards in place. Calling it puts back one folder that a release has stored."""

    def restore(release, name):
        return shutil.copytree(archives / release / "stored" / name, site.STORED / name)

    with site.occupied(shards):
        yield restore
