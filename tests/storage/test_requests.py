"""What is asked of a host, and when."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import datasets
import fsspec
import pytest

import webdataset_builder
from tests.servers import Fault, is_shard
from tests.support import keys, ours, tar_bytes, text_members
from webdataset_builder._errors import TransferError
from webdataset_builder._files.patterns import find_files
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._storage.storage import Storage

SMALL = tar_bytes(text_members(3))


def blobs(count, size=1 << 16):
    return tar_bytes((f"{number:05d}.bin", bytes([number % 251]) * size) for number in range(count))


def gets(server):
    return [r for r in server.requests if r.method == "GET" and is_shard(r)]


def source_of(remote, url):
    return Storage(Access(storage_options=remote.options["storage_options"] or {})).source(url)


def test_a_pass_costs_one_request_per_shard(remote):
    stream = remote.load(remote.put(*[SMALL] * 6), infer_samples=1)
    remote.server.forget()
    assert len(list(stream)) == 18
    paths = [request.path for request in remote.server.requests]
    assert len(paths) == len(set(paths)) == 6


def test_the_next_shard_opens_before_this_one_ends(remote):
    rows = iter(remote.load(remote.put(blobs(20), SMALL, SMALL), infer_samples=1, columns=["bin"]))
    remote.server.forget()
    next(rows)
    remote.server.wait_until(lambda: any("001.tar" in r.path for r in gets(remote.server)))


def test_read_ahead_is_bounded(http):
    data = blobs(64, 1 << 20)
    with closing(source_of(http, *http.put(data)).open(0, 4 << 20)) as download:
        http.server.wait_until(lambda: http.server.bytes_sent > 4 << 20)
        with http.server.changed:
            while http.server.changed.wait(0.2):
                pass
        assert http.server.bytes_sent < len(data) / 2  # The kernel's buffers hold some, too.
        assert b"".join(download) == data


def test_paused_downloads_do_not_use_up_the_connections(remote):
    source = source_of(remote, *remote.put(SMALL))
    count = 12 if remote.options["storage_options"] else 110  # More than each client's default.
    source.stat()
    remote.server.forget()
    remote.server.script(*[Fault(cut=100, stall=True)] * count)
    downloads = [source.open(0, 1) for _ in range(count)]
    remote.server.wait_until(lambda: len(remote.server.requests) == count)
    assert source.read(0, None).tobytes() == SMALL
    for download in downloads:
        download.close()


@pytest.mark.parametrize("ignore_range", [False, True])
def test_ranges_equal_slices(remote, pauses, ignore_range):
    data = blobs(2, 3000)
    source = source_of(remote, *remote.put(data))
    remote.server.faults = lambda r: Fault(ignore_range=True) if ignore_range else Fault(cut=900)
    wanted = [(0, 10), (10, 2000), (5000, 5001), (100, 200), (9000, 99_999), (8000, None)]
    assert list(map(bytes, source.read_ranges(wanted))) == [data[a:b] for a, b in wanted]


def test_ranges_fetch_what_is_asked(remote):
    data = blobs(64)
    source = source_of(remote, *remote.put(data))
    wanted = [(start, start + 1000) for start in range(0, len(data) - 1000, 400_000)]
    assert list(map(bytes, source.read_ranges(wanted))) == [data[a:b] for a, b in wanted]
    assert remote.server.bytes_sent == 1000 * len(wanted)


def test_an_empty_file(remote):
    source = source_of(remote, *remote.put(b""))
    assert (source.stat().size, b"".join(source.open())) == (0, b"")


def resumed(load, after):
    """The rows that follow a state, and a function that reads them from a new stream."""
    stream = load()
    rows = iter(stream)
    assert len(list(islice(rows, after))) == after
    state, fresh = json.loads(json.dumps(stream.state_dict())), load()
    fresh.load_state_dict(state)
    return keys(rows), fresh


def test_a_remote_resume_seeks(remote):
    data = blobs(170)
    urls = remote.put(SMALL, data)
    rest, stream = resumed(lambda: remote.load(urls, infer_samples=4), 3 + 165)
    remote.server.forget()
    assert keys(stream) == rest == [f"{number:05d}" for number in range(165, 170)]
    (request,) = gets(remote.server)
    assert int(request.range[6:-1]) > len(data) * 0.9


def test_a_local_resume_seeks(tmp_path, monkeypatch):
    (path := tmp_path / "a.tar").write_bytes(blobs(170))
    rest, stream = resumed(lambda: ours(str(path), streaming=True), 165)
    starts = []
    for name in ("open", "read"):
        method = getattr(LocalFile, name)
        spy = lambda self, start=0, *more, m=method: starts.append(start) or m(self, start, *more)  # noqa: E731
        monkeypatch.setattr(LocalFile, name, spy)
    assert keys(stream) == rest
    assert min(starts) > path.stat().st_size * 0.9


def test_load_checks_a_long_list_in_parallel_and_with_retries(http, pauses):
    urls = http.put(*[SMALL] * 48)
    together, answer, seen = threading.Barrier(16, timeout=30), http.server.answer, set()

    def faults(request):
        is_first = is_shard(request) and request.path not in seen
        seen.add(request.path)
        return Fault(status=503) if is_first else None

    def answer_together(request):
        if request.method == "HEAD":
            together.wait()
        return answer(request)

    http.server.faults, http.server.answer = faults, answer_together
    stream = http.load(urls[0].replace("000.tar", "{000..047}.tar"), infer_samples=1)
    assert [row["__url__"] for row in stream][::3] == urls
    assert len(pauses) == 48


@pytest.mark.parametrize("status", [403, 405, 501])
def test_a_host_that_refuses_head(http, streaming, status):
    http.server.faults = lambda request: Fault(status) if request.method == "HEAD" else None
    assert len(list(http.load(http.put(SMALL), streaming=streaming))) == 3


@pytest.mark.parametrize("source", ["http", "s3", "gcs", "azure"])
def test_a_download_is_reused_until_the_shard_changes(request, source):
    remote = request.getfixturevalue(source)
    urls = remote.put(SMALL)
    remote.load(urls, streaming=False)
    remote.server.forget()
    assert len(remote.load(urls, streaming=False, columns=["txt"])) == 3
    assert remote.server.bytes_sent < len(SMALL) / 10  # Listings count too.
    remote.put(tar_bytes(text_members(5)))
    assert len(remote.load(urls, streaming=False)) == 5


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_patterns_with_nested_options(request, streaming, cloud):
    remote = request.getfixturevalue(cloud)
    pattern = remote.put(SMALL, SMALL)[0].replace("000.tar", "00[01].tar")
    options = {pattern.partition(":")[0]: remote.front.storage_options}
    assert len(list(remote.load(pattern, streaming=streaming, storage_options=options))) == 6
    urls = [pattern.replace("[01]", digit) for digit in "01"]
    assert find_files([pattern], Access(storage_options=options)) == urls


def test_load_dataset_takes_the_same_urls(remote, streaming):
    webdataset_builder.register()
    options = {"storage_options": dict(remote.options["storage_options"] or {})}
    urls = remote.put(SMALL, SMALL)
    splits = datasets.load_dataset("webdataset", data_files=urls, streaming=streaming, **options)
    assert len(list(splits["train"])) == 6


def test_any_other_file_system(streaming):
    fsspec.filesystem("memory").pipe("/requests/a.tar", SMALL)
    assert len(list(ours("memory://requests/a.tar", streaming=streaming))) == 3


def test_headers_come_from_storage_options(http, streaming):
    options = {"headers": {"Authorization": "Bearer mine"}}
    list(http.load(http.put(SMALL), streaming=streaming, storage_options=options))
    assert {request.headers["Authorization"] for request in http.server.requests} == {"Bearer mine"}


def test_netrc_serves_plain_hosts_and_yields_to_a_hub_token(http, hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.front.token = "hf_mine"
    assert len(list(hub.load(hub.put(SMALL), token="hf_mine"))) == 3
    list(http.load(http.put(SMALL), token="hf_mine"))
    assert {r.headers["Authorization"] for r in http.server.requests} == {"Basic bWU6cHc="}


def test_the_proxy_of_the_environment_is_used(http, hub, monkeypatch):
    (url,) = http.put(SMALL)
    monkeypatch.setenv("http_proxy", hub.server.origin)
    monkeypatch.setenv("no_proxy", "")
    hub.server.answer = lambda r: http.server.answer(r._replace(path="/org/repo/000.tar"))
    assert source_of(http, url).read(0, None).tobytes() == SMALL
    assert [request.path for request in hub.server.requests] == [url]
    assert not http.server.requests


def test_a_host_that_is_down(few_tries):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(TransferError, match="4 times in a row"):
            ours(f"http://127.0.0.1:{closed.getsockname()[1]}/a.tar", streaming=True)


def test_threads_share_one_session(http):
    (url,) = http.put(SMALL)
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(source_of(http, url).stat).result()
    assert len(http.server.connections) <= 1
