"""The Hub's own rules: signatures, quotas, tokens and messages, and the settings of its client."""

import itertools
import logging
import random
import ssl
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import httpx

from tests.servers import Fault, Proxy, running, serve_hub
from tests.storage.conftest import Remote
from tests.support import image_bytes, keys, tar_bytes, text_members
from webdataset_builder import ShardError
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.remote.hub import THREAD_NAME
from webdataset_builder._storage.storage import Storage

SHARD = tar_bytes(text_members(60))
KEYS = [f"{number:06d}" for number in range(60)]
RANGES = [(start, start + 100) for start in range(0, 200_000, 1000)]


def test_one_resolve_serves_every_range(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    source = Storage(Access()).source(*hub.put(SHARD))
    expected = [SHARD[start:stop] for start, stop in RANGES]
    assert list(map(bytes, source.read_ranges(RANGES))) == expected
    assert len(hub.front.resolves()) == 1
    hub.server.expire()
    assert list(map(bytes, source.read_ranges(RANGES))) == expected
    assert len(hub.front.resolves()) == 2


def test_references_share_a_resolve(hub):
    shard = tar_bytes((f"{number}.png", image_bytes(number)) for number in range(40))
    dataset = hub.load(hub.put(shard), streaming=False, media="reference")
    hub.front.forget()
    assert {image.size for image in dataset[:]["png"]} == {(12, 8)}
    assert len(hub.front.resolves()) == 1


def test_a_renewed_token_is_used(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_first")
    hub.front.token = "hf_first"
    stream = hub.load(hub.put(SHARD))
    assert keys(stream) == KEYS
    monkeypatch.setenv("HF_TOKEN", "hf_second")
    hub.front.token = "hf_second"
    hub.server.expire()
    assert keys(stream) == KEYS


def test_the_cdn_may_change_its_etag(hub):
    numbers = itertools.count()
    hub.server.faults = lambda r: Fault(headers={"ETag": f'"{next(numbers)}"'}, cut=50_000)
    stream = hub.load(hub.put(SHARD), infer_samples="all")
    hub.front.forget()
    hub.server.forget()
    assert keys(stream) == KEYS
    assert hub.server.bytes_sent == len(SHARD)
    assert not hub.front.resolves()


def test_a_new_version_behind_a_new_address_is_refused(hub):
    hub.server.faults = lambda request: Fault(headers={"ETag": None})
    stream = hub.load(hub.put(SHARD))
    hub.put(SHARD.replace(b"sample", b"SAMPLE"))
    hub.server.expire()
    with pytest.raises(ShardError, match="changed"):
        list(stream)


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [(403, "GatedRepo", "page"), (401, "GatedRepo", "page"), (402, None, "account")],
)
def test_a_refusal_bears_the_hubs_message(hub, pauses, streaming, status, code, remedy):
    message = "The authors have not let you in yet."
    hub.front.script(*[Fault(status, {"X-Error-Code": code, "X-Error-Message": message})] * 9)
    with pytest.raises(ShardError, match=rf"000\.tar.*{status}.*{message}.*{remedy}"):
        hub.load(hub.put(SHARD), streaming=streaming)
    assert not pauses


def test_offline_mode_sends_nothing(hub, monkeypatch):
    stream = hub.load(hub.put(SHARD))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ShardError, match="HF_HUB_OFFLINE"):
        list(stream)


def test_no_signature_reaches_the_programs_log(hub, caplog):
    caplog.set_level(logging.INFO)
    assert keys(hub.load(hub.put(SHARD))) == KEYS
    assert "/api/" in caplog.text
    assert "Signature" not in caplog.text


@pytest.mark.parametrize(
    ("source", "variable"), [("hub", "ALL_PROXY"), ("hub", "http_proxy"), ("http", "http_proxy")]
)
def test_a_proxy(request, new_hub_client, monkeypatch, source, variable):
    remote = request.getfixturevalue(source)
    with running(Proxy(remote.front, remote.server)) as proxy:
        monkeypatch.setenv(variable, proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        assert keys(remote.load(remote.put(SHARD))) == KEYS
    assert proxy.bytes_sent >= len(SHARD)
    assert not remote.front.requests + remote.server.requests


@pytest.mark.parametrize("trust", ["factory", "SSL_CERT_FILE"])
def test_a_companys_authority(tmp_path, tls, new_hub_client, monkeypatch, pauses, trust):
    with serve_hub(tmp_path, tls) as server:
        hub = Remote(server)
        urls = hub.put(SHARD)
        with pytest.raises(ShardError, match="certificate"):
            Storage(Access()).source(*urls).stat()
        assert not pauses
        if trust == "factory":
            context = ssl.create_default_context(cafile=tls[0])
            huggingface_hub.set_client_factory(lambda: httpx.Client(verify=context))
        else:
            monkeypatch.setenv(trust, tls[0])
            huggingface_hub.close_session()
        hub.server.faults = lambda request: Fault(cut=100_000)
        assert keys(hub.load(urls)) == KEYS


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_long_body_resumes_and_leaves_its_connection_for_reuse(
    tmp_path, tls, new_hub_client, monkeypatch, pauses, is_secure
):
    monkeypatch.setenv("SSL_CERT_FILE", tls[0])
    data = random.Random(0).randbytes(9_000_000)
    with serve_hub(tmp_path, tls if is_secure else None) as server:
        source = Storage(Access()).source(*Remote(server).put(data))
        server.cdn.script(Fault(cut=3_000_001), Fault(cut=1_000_000, reset=True))
        assert b"".join(source.open()) == data
        assert server.cdn.requests[1].range == "bytes=3000001-"
        connections = set(server.cdn.connections)
        assert source.read(5, 99).tobytes() == data[5:99]
        assert server.cdn.connections <= connections


def test_a_break_ends_a_download_that_has_stalled(hub):
    hub.server.script(Fault(cut=1000, stall=True))
    before = set(threading.enumerate())
    download = Storage(Access()).source(*hub.put(SHARD)).open()
    next(iter(download))
    download.close()
    assert not [
        thread for thread in {*threading.enumerate()} - before if thread.name == THREAD_NAME
    ]
    hub.server.wait_until(lambda: not hub.server.connections)


def test_paused_downloads_make_way_in_a_small_pool(hub, new_hub_client):
    limits = httpx.Limits(max_connections=2)
    huggingface_hub.set_client_factory(lambda: httpx.Client(limits=limits))
    source = Storage(Access()).source(*hub.put(SHARD))
    source.stat()
    downloads = [source.open(0, 1) for _ in range(3)]
    assert [b"".join(download) for download in reversed(downloads)] == [SHARD] * 3


def test_the_hubs_client_may_be_closed_at_any_time(hub, pauses):
    download = Storage(Access()).source(*hub.put(SHARD)).open(0, 1)
    pieces = iter(download)
    first = next(pieces)
    huggingface_hub.close_session()
    assert first + b"".join(pieces) == SHARD
