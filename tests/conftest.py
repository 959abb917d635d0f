"""Keeps every test off the network and out of the user's caches."""

import atexit
import os
import shutil
import tempfile

_home = tempfile.mkdtemp(prefix="webdataset-builder-tests-")
_owner = os.getpid()
atexit.register(lambda: os.getpid() == _owner and shutil.rmtree(_home, True))
# A machine that raises these would hide what users meet with the defaults.
for _name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
    os.environ.pop(_name, None)
os.environ.update(
    HF_HOME=_home,
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    NO_GCE_CHECK="true",  # Even an anonymous gcsfs would ask Google's metadata address.
    RAY_USAGE_STATS_ENABLED="0",
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="--xla_force_host_platform_device_count=2",
)

import datasets  # noqa: E402
import hypothesis  # noqa: E402
import pytest  # noqa: E402

import webdataset_builder  # noqa: E402
from webdataset_builder import _sizes  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_datasets(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache, and with stock's builder in place."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", cache / "downloads")
    yield
    webdataset_builder.unregister()


@pytest.fixture
def use_sizes(monkeypatch):
    """Shrinks what is read at a time, so that small shards take every path."""
    defaults = {name: size for name, size in vars(_sizes).items() if name.isupper()}

    def use(**sizes):
        for name, size in (defaults | {n.upper(): size for n, size in sizes.items()}).items():
            monkeypatch.setattr(_sizes, name, size)

    return use


@pytest.fixture(params=[False, True], ids=["cached", "streaming"])
def streaming(request):
    return request.param
