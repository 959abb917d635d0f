"""What ordinary web servers do: odd answers to HEAD, tags that vary, encodings and slow starts."""

import gzip
import itertools
import json
import time
from email.utils import formatdate
from itertools import islice

import pytest

from tests.servers import Fault, Server, file_answer, is_shard, running
from tests.support import image_bytes, ours, tar_bytes, text_members
from webdataset_builder import ShardError
from webdataset_builder._errors import TransferError
from webdataset_builder._storage.access import Access
from webdataset_builder._storage.storage import Storage

pytestmark = pytest.mark.usefixtures("pauses")

SHARD = tar_bytes(text_members(60))
TEXTS = [f"sample {number}" for number in range(60)]


def texts(rows):
    return [row["txt"] for row in rows]


HEADS = {
    **{str(status): Fault(status) for status in (401, 403, 404, 405, 500, 501, 503)},
    "hang-up": Fault(0),
    "length 0": Fault(headers={"Content-Length": 0}),
}


@pytest.mark.parametrize("fault", HEADS.values(), ids=HEADS)
def test_head_fails_and_get_works(http, streaming, fault):
    http.server.faults = lambda request: fault if request.method == "HEAD" else None
    assert texts(http.load(http.put(SHARD), streaming=streaming)) == TEXTS


def etag_on_get_only(request, number):
    return {"Last-Modified": formatdate(0)} | ({"ETag": None} if request.method == "HEAD" else {})


def mirrors(request, number):
    return {"ETag": f'"mirror {number % 3}"'}


def moving_time(request, number):
    return {"ETag": None, "Last-Modified": formatdate(number, usegmt=True)}


def clock(request, number):
    return {"ETag": None, "Last-Modified": formatdate(usegmt=True)}


@pytest.fixture(params=[etag_on_get_only, mirrors, moving_time])
def vary(request, http):
    """Makes the host's tags vary, and its answers meet a fault."""
    numbers = itertools.count()

    def with_fault(**fault):
        http.server.faults = lambda r: Fault(headers=request.param(r, next(numbers)), **fault)

    with_fault()
    return with_fault


def test_tags_that_vary_do_not_stop_a_shard(http, vary, streaming):
    vary(cut=100_000)
    dataset = http.load(http.put(SHARD), streaming=streaming)
    assert texts(dataset) == texts(dataset) == TEXTS


def test_tags_that_vary_do_not_stop_ranges(http, vary):
    ranges = [(start, start + 100) for start in range(0, 20_000, 1000)]
    pieces = Storage(Access()).source(*http.put(SHARD)).read_ranges(ranges)
    assert list(map(bytes, pieces)) == [SHARD[start:stop] for start, stop in ranges]


@pytest.mark.parametrize("tags", [etag_on_get_only, mirrors, moving_time, clock])
def test_references_and_states_outlast_tags_that_vary(http, tags):
    numbers = itertools.count()
    http.server.faults = lambda request: Fault(headers=tags(request, next(numbers)))
    urls = http.put(tar_bytes((f"{number}.png", image_bytes(number)) for number in range(9)))
    dataset, stream = http.load(urls, streaming=False, media="reference"), http.load(urls)
    assert len(list(islice(stream, 4))) == 4
    time.sleep(1 if tags is clock else 0)
    for _ in range(3):
        next(numbers)
        resumed = http.load(urls)
        resumed.load_state_dict(stream.state_dict())
        assert [row["__key__"] for row in resumed] == list("45678")
    assert [row["png"].size for row in dataset] == [(12, 8)] * 9


def test_mirrors_that_hold_other_bytes_are_not_spliced(http):
    """They differ in one early byte and one late one, far from where the connection drops."""
    other = SHARD.replace(b"sample 20", b"sample XX").replace(b"sample 59", b"sample YY")
    (url, _), turns = http.put(SHARD, other), itertools.cycle(["000.tar", "001.tar"])
    http.server.answer = lambda r: file_answer(http.server.folder / "org/repo" / next(turns), r)
    http.server.faults = lambda request: Fault(cut=300_000)
    with pytest.raises(ShardError, match="changed"):
        Storage(Access()).source(url).read(0, None)


@pytest.mark.parametrize("sample", [b"sample 1\0", b"sample 59"])
def test_a_change_between_passes_is_found_by_its_bytes(http, vary, sample):
    stream = http.load(http.put(SHARD))
    assert texts(stream) == TEXTS
    http.put(SHARD.replace(sample, sample.upper()))
    with pytest.raises(ShardError, match="changed"):
        list(stream)


def test_a_change_between_ranges_is_found_by_its_bytes(http):
    source = Storage(Access()).source(*http.put(SHARD))
    source.read(0, 100)
    source.read(100_000, 200_000)
    http.put(SHARD.replace(b"sample 20", b"sample XX"))
    with pytest.raises(ShardError, match="changed"):
        source.read(300_000, None)


def encoding(server, ranges):
    """Compresses each answer unasked. `ranges` is what becomes of a request for a range."""

    def answer(request):
        path = server.folder / request.path.lstrip("/")
        if not path.is_file() or (request.range and ranges == "plain"):
            return file_answer(path, request)
        if request.method == "HEAD" and ranges == "plain":
            return file_answer(path, request)
        if ranges == "of the encoding":
            encoded = path.with_name("encoded")
            encoded.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
            status, headers, body = file_answer(encoded, request)
            return status, headers | {"Content-Encoding": "gzip", "ETag": None}, body
        status, headers, body = file_answer(path, request._replace(range=None))
        return status, headers | {"Content-Encoding": "gzip"}, gzip.compress(body, mtime=0)

    server.answer = answer


@pytest.mark.parametrize("ranges", ["ignored", "plain", "of the encoding"])
@pytest.mark.parametrize(
    ("name", "data"), [("a.tar", SHARD), ("a.tar.gz", gzip.compress(SHARD))], ids=["tar", "gz"]
)
def test_a_host_that_compresses_unasked(http, streaming, ranges, name, data):
    (http.server.folder / name).write_bytes(data)
    encoding(http.server, ranges)
    cuts = itertools.cycle([900, None, None])
    http.server.faults = lambda r: Fault(cut=next(cuts)) if is_shard(r) else None
    assert texts(http.load(http.server.url(name), streaming=streaming)) == TEXTS
    assert Storage(Access()).source(http.server.url(name)).read(1000, None).tobytes() == data[1000:]


def test_an_encoded_shard_resumes_past_its_encoded_size(http):
    encoding(http.server, "of the encoding")
    source = Storage(Access()).source(*http.put(SHARD))
    assert source.read(300_000, None).tobytes() == SHARD[300_000:]


def test_an_encoded_count_file(http):
    urls = http.put(SHARD)
    (http.server.folder / "org/repo/sizes.json").write_text(json.dumps({"000.tar": 60}))
    encoding(http.server, "ignored")
    assert http.load(urls).info.splits["train"].num_examples == 60


def test_a_gzip_file_that_is_labelled_as_encoded_keeps_its_ranges(http, streaming):
    (http.server.folder / "a.tar.gz").write_bytes(data := gzip.compress(SHARD))
    http.server.faults = lambda r: Fault(headers={"Content-Encoding": "gzip"}, cut=len(data) // 5)
    assert texts(http.load(http.server.url("a.tar.gz"), streaming=streaming)) == TEXTS


def test_eleven_seconds_to_the_first_byte(http, hub, s3):
    """All hosts wait at the same time, which keeps the test short."""
    downloads = []
    for remote in (http, hub, s3):
        (url,) = remote.put(SHARD)
        remote.server.faults = lambda request: Fault(delay=11)
        access = Access(storage_options=remote.options["storage_options"] or {})
        downloads.append((Storage(access).source(url).open(), remote.server))
    for download, server in downloads:
        assert b"".join(download) == SHARD
        assert len(list(filter(is_shard, server.requests))) == 1


def test_over_tls(tmp_path, tls, pauses, monkeypatch):
    (tmp_path / "a.tar").write_bytes(SHARD)
    server = Server(tmp_path)
    server.use_tls(*tls)
    with running(server):
        with pytest.raises(TransferError, match="certificate"):
            ours(server.url("a.tar"), streaming=True)
        assert not pauses
        server.faults = lambda request: Fault(cut=30_000)
        options = {"storage_options": {"ssl": False}}
        assert texts(ours(server.url("a.tar"), streaming=True, **options)) == TEXTS
        monkeypatch.setenv("SSL_CERT_FILE", tls[0])
        assert texts(ours(server.url("a.tar"), streaming=True)) == TEXTS


def test_aiohttps_own_settings_are_passed_on(http):
    client = {"cookies": {"a": "b"}, "headers": {"X-Client": "yes"}}
    options = {"client_kwargs": client, "params": {"q": "1"}}
    assert texts(http.load(http.put(SHARD), storage_options=options)) == TEXTS
    sent = {(r.headers["Cookie"], r.headers["X-Client"], r.query) for r in http.server.requests}
    assert sent == {("a=b", "yes", "q=1")}
