"""One suite of network faults, over HTTP, the Hub, S3, GCS and Azure."""

import gzip
import lzma
import os
import random
import time
import traceback
from collections import Counter
from email.utils import formatdate

import datasets
import pytest

from tests.index_support import entries_of, indexed_tar
from tests.servers import Fault, is_shard
from tests.support import keys, tar_bytes, text_members, write_tar
from webdataset_builder._errors import (
    AccessError,
    DamagedShardError,
    MissingShardError,
    ShardError,
    TransferError,
)

pytestmark = pytest.mark.usefixtures("pauses")

SAMPLE = 6144
SHARD = tar_bytes(text_members(60))
TEXTS = [f"sample {number}" for number in range(60)]


def texts(rows):
    return [row["txt"] for row in rows]


def ranges(server):
    return [r.range for r in server.requests if r.method == "GET" and is_shard(r)]


def ready(remote, *shards, **options):
    """A stream that is past inference, so that the next request is that of its first pass."""
    stream = remote.load(remote.put(*shards), infer_samples="all", **options)
    remote.server.forget()
    return stream


RECOVERABLE = {
    "drop in a payload": [Fault(cut=SAMPLE + 1537)],
    "drops at headers": [Fault(cut=SAMPLE), Fault(cut=0), Fault(cut=SAMPLE)],
    "drop before the last byte": [Fault(cut=len(SHARD) - 1)],
    "reset": [Fault(cut=SAMPLE, reset=True)],
    "no answer": [Fault(status=0), Fault(status=0, reset=True), Fault(status=0)],
    "statuses": [Fault(status=status) for status in (408, 429, 500, 502, 503, 504)],
    "status on resuming": [Fault(cut=SAMPLE), Fault(status=503), Fault(status=429)],
    "range ignored": [Fault(cut=9000), Fault(ignore_range=True, cut=100), Fault(ignore_range=True)],
    "chunked": [Fault(framing="chunked", cut=SAMPLE), Fault(framing="chunked")],
    "no length": [Fault(framing="close", cut=SAMPLE)] * 2 + [Fault(framing="close")],
}


@pytest.mark.parametrize("faults", RECOVERABLE.values(), ids=RECOVERABLE)
def test_a_stream_recovers(remote, faults):
    stream = ready(remote, SHARD, on_error="skip")
    left = remote.server.script(*faults)
    assert texts(stream) == TEXTS
    assert not left


@pytest.mark.parametrize("source", ["http", "s3", "gcs", "azure"])
def test_a_cached_load_recovers(request, source):
    remote = request.getfixturevalue(source)
    faults = [fault for faults in RECOVERABLE.values() for fault in faults if fault.cut is not None]
    left = remote.server.script(Fault(status=503), Fault(), Fault(), *faults[:4], Fault(status=429))
    assert texts(remote.load(remote.put(SHARD), streaming=False)) == TEXTS
    assert not left


def test_a_stall_is_given_up(remote, impatient):
    stream = ready(remote, SHARD)
    left = remote.server.script(Fault(status=0, stall=True), Fault(cut=5000, stall=True))
    assert texts(stream) == TEXTS
    assert not left
    assert ranges(remote.server)[-1] == "bytes=5000-"


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_every_response_is_cut_and_no_byte_comes_twice(remote, few_tries, compress):
    data = compress(SHARD)
    stream, step = ready(remote, data), len(data) // 12
    remote.server.faults = lambda request: Fault(cut=step)
    assert texts(stream) == TEXTS
    assert ranges(remote.server) == [None] + [f"bytes={n}-" for n in range(step, len(data), step)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("fault", [Fault(cut=0), Fault(status=503)], ids=["drop", "503"])
def test_a_lasting_failure_is_not_skipped_as_damage(remote, few_tries, compress, fault):
    data = compress(SHARD)
    stream = ready(remote, data, on_error="skip")
    remote.server.script(Fault(cut=len(data) // 2), *[fault] * 9)
    with pytest.raises(TransferError, match=r"000\.tar.*STREAMING_READ_MAX_RETRIES") as caught:
        list(stream)
    assert caught.value.offset == len(data) // 2
    assert len(ranges(remote.server)) == 1 + 2


def test_opening_has_a_budget_of_its_own(remote, few_tries):
    stream = ready(remote, SHARD)
    remote.server.faults = lambda request: Fault(status=503)
    with pytest.raises(TransferError, match=r"HTTP 503.*STREAMING_OPEN_MAX_RETRIES"):
        list(stream)
    assert len(ranges(remote.server)) == 4


@pytest.mark.parametrize(
    ("status", "headers", "least", "most"),
    [
        (429, {"Retry-After": "7"}, 7, 7),
        (503, {"Retry-After": "90"}, 90, 90),
        (429, {"RateLimit": '"resolvers";r=0;t=123'}, 124, 124),
        (429, {"RateLimit": '"resolvers";r=5;t=123'}, 1, 1),
        (429, {"Retry-After": "999999"}, 900, 900),
        (429, {"Retry-After": "soon"}, 0.01, 1),
        (503, {"Retry-After": formatdate(time.time() + 86_400, usegmt=True)}, 900, 900),
    ],
)
def test_the_host_decides_the_pause(remote, pauses, status, headers, least, most):
    stream = ready(remote, SHARD)
    remote.server.script(Fault(status, headers))
    assert texts(stream) == TEXTS
    assert least <= sum(pauses) <= most


@pytest.mark.parametrize(
    ("status", "setting"),
    [
        (500, "OPEN_RETRY_INTERVAL"),
        (429, "READ_RATE_LIMIT_RETRY_INTERVAL"),
        (504, "READ_SERVER_UNAVAILABLE_RETRY_INTERVAL"),
    ],
)
def test_pauses_grow_up_to_the_setting_of_datasets(http, pauses, monkeypatch, status, setting):
    monkeypatch.setattr(datasets.config, f"STREAMING_{setting}", 1.25)
    stream = ready(http, SHARD)
    http.server.script(*[Fault(status)] * 9)
    assert texts(stream) == TEXTS
    assert pauses == sorted(pauses)
    assert pauses[0] < pauses[-1] == 1.25


@pytest.mark.parametrize(("status", "kind"), [(401, AccessError), (404, MissingShardError)])
def test_what_retrying_cannot_cure_comes_at_once(remote, pauses, status, kind):
    stream = ready(remote, SHARD, on_error="skip")
    remote.server.faults = lambda request: Fault(status)
    with pytest.raises(kind, match=rf"000\.tar.*HTTP {status}"):
        list(stream)
    assert not pauses


def test_load_names_a_missing_shard(remote, pauses, streaming):
    (url,) = remote.put(SHARD)
    with pytest.raises(FileNotFoundError, match=r"absent\.tar"):
        remote.load([url, url.replace("000.tar", "absent.tar")], streaming=streaming)
    assert not pauses


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_shard_that_changed_meanwhile_is_refused(remote, ignore_range):
    stream = ready(remote, SHARD, on_error="skip")

    def faults(request):
        if not request.range:
            return Fault(cut=SAMPLE)
        remote.put(SHARD.replace(b"sample", b"SAMPLE"))
        return Fault(ignore_range=ignore_range)

    remote.server.faults = faults
    with pytest.raises(ShardError, match=r"000\.tar.*changed"):
        list(stream)


def test_a_host_without_lengths_ranges_or_tags(http, streaming):
    bare = {"headers": {"ETag": None}, "ignore_range": True, "framing": "close"}
    cuts = iter([None, SAMPLE, 3 * SAMPLE, 2 * SAMPLE] * 2)
    http.server.faults = lambda r: Fault(cut=next(cuts, None) if is_shard(r) else None, **bare)
    assert texts(http.load(http.put(SHARD), streaming=streaming, on_error="skip")) == TEXTS


def test_an_end_that_may_be_a_drop_is_not_skipped(http):
    http.server.faults = lambda request: Fault(cut=9 * SAMPLE, ignore_range=True, framing="close")
    with pytest.raises(TransferError, match="states no length"):
        list(http.load(http.put(SHARD), on_error="skip"))


def test_a_shard_that_is_cut_on_the_host_is_damage(remote, pauses, streaming):
    urls = remote.put(SHARD[: 9 * SAMPLE + 100], SHARD)
    with pytest.raises(DamagedShardError, match=r"000\.tar"):
        list(remote.load(urls, streaming=streaming))
    assert texts(remote.load(urls, streaming=streaming, on_error="skip")) == TEXTS[:8] + TEXTS
    assert not pauses


def test_a_cached_load_from_the_hub_recovers(hub):
    """The Hub's client gives up on the first shard, and fetches the second."""
    left = [Fault(cut=SAMPLE), Fault(503), Fault(503)]
    hub.server.faults = lambda request: left.pop() if left and "000" in request.path else None
    dataset = hub.load(hub.put(SHARD, SHARD), streaming=False)
    assert texts(dataset) == TEXTS * 2
    assert [path.name for path in hub.front.folder.glob(".hub-cache/**/*.tar")] == ["001.tar"]
    assert not left


def test_a_cached_load_that_fails_shows_no_signature(hub, few_tries):
    urls = hub.put(SHARD)
    hub.server.faults = lambda request: Fault(503)
    with pytest.raises(TransferError, match="HTTP 503") as caught:
        hub.load(urls, streaming=False)
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


def test_an_expired_signature_is_resolved_again(hub):
    stream = ready(hub, SHARD)
    hub.front.forget()

    def faults(request):
        if request.range == "bytes=100000-" and not hub.server.generation:
            hub.server.expire()
        return Fault(cut=50_000)

    hub.server.faults = faults
    assert texts(stream) == TEXTS
    assert [request.range for request in hub.front.resolves()] == [None]


def test_a_thousand_faults_change_nothing(hub):
    """On the Hub, where there is most to go wrong: two origins, and signatures."""
    injected = Counter()
    chances = [random.Random(seed) for seed in range(4)]  # Shards are fetched side by side.
    shards = [tar_bytes(text_members(40, 40 * number)) for number in range(4)]
    shards[1], shards[3] = gzip.compress(shards[1]), lzma.compress(shards[3])
    stream = ready(hub, *shards)
    clean = list(stream)

    def faults(request):
        number = int(request.path[-7:-4])
        size, chance = len(shards[number]), chances[number]
        cut = chance.randrange(size // 75)
        if int((request.range or "bytes=0-")[6:-1]) + cut >= size:
            return None
        kind, fault = chance.choice(
            [
                ("drop", Fault(cut=cut)),
                ("reset", Fault(cut=cut, reset=True)),
                ("chunked", Fault(cut=cut, framing="chunked")),
                ("no length", Fault(cut=cut, framing="close")),
                ("range ignored", Fault(cut=cut, ignore_range=True)),
                ("status", Fault(chance.choice([0, 429, 500, 502, 503, 504]))),
            ]
        )
        injected[kind] += 1
        if chance.random() < 0.05:
            hub.server.expire()
        return fault

    hub.server.faults = faults
    assert list(stream) == clean
    assert len(clean) == 160
    assert injected.total() >= 1000


@pytest.mark.parametrize("sample", [0, 4, 9])
def test_a_cut_in_a_member_that_is_left_out_costs_the_same_rows_everywhere(http, sample):
    sizes = {"cls": b"1", "bin": bytes(400_000)}
    members = [(f"{n}.{field}", data) for n in range(10) for field, data in sizes.items()]
    path = indexed_tar(http.server.folder / "a.tar", members)
    os.truncate(path, entries_of(path)[sample][1][1] + 200_000)
    whole = write_tar(http.server.folder / "b.tar", {"z.cls": b"2"})
    options = {"columns": ["cls"], "shuffle": 4, "on_error": "skip"}
    for files in ([path, whole], [http.server.url("a.tar"), http.server.url("b.tar")]):
        for index_files in (None, False):
            rows = http.load(files, index_files=index_files, **options)
            assert sorted(keys(rows)) == [*map(str, range(sample)), "z"]
