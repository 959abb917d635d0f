"""Tokens, keys and signatures stay out of errors, logs, states and caches."""

import logging
import traceback
from itertools import islice

import datasets
import pytest

from tests.servers import Fault
from tests.support import image_bytes, tar_bytes, text_members
from webdataset_builder import WebDatasetError

SECRET = "s3cr3t"  # Also in the stand-in's signatures, and the S3 server's key.
SHARD = tar_bytes([*text_members(9), ("z.json", b"{"), ("zz.png", image_bytes())])


@pytest.fixture(params=["query", "password", "hub", "s3"])
def guarded(request):
    """A host, and a function that loads a shard from it with a secret."""
    remote = request.getfixturevalue(request.param if request.param in ("hub", "s3") else "http")
    (url,) = remote.put(SHARD)
    remote.front.token = f"hf_{SECRET}"
    url = {
        "query": f"{url}?Signature={SECRET}%2F",
        "password": url.replace("//", f"//me:{SECRET}@"),
    }.get(request.param, url)
    return remote, lambda **options: remote.load(url, token=remote.front.token, **options)


@pytest.mark.parametrize("fault", [None, Fault(cut=0), Fault(0), Fault(403), Fault(500)])
def test_errors_and_logs(guarded, few_tries, caplog, fault):
    remote, load = guarded
    caplog.set_level(logging.DEBUG, "webdataset_builder")
    stream = load(infer_samples="all")
    remote.server.faults = lambda request: fault
    with pytest.raises(WebDatasetError, match=r"000\.tar") as caught:
        list(stream)
    told = [*traceback.format_exception(caught.value), repr(vars(caught.value)), caplog.text]
    assert SECRET not in "".join(told)


def test_rows(guarded, streaming):
    rows = list(guarded[1](streaming=streaming, on_error="skip"))
    assert rows[0]["__url__"].endswith("org/repo/000.tar")
    assert SECRET not in repr(rows)


def test_states(guarded, caplog):
    stream = guarded[1](on_error="skip", infer_samples="all")
    assert len(list(islice(stream, 10))) == 10
    assert "z.json" in caplog.text
    assert SECRET not in repr([stream.state_dict(), stream.info, caplog.text])


@pytest.mark.parametrize("media", ["embed", "reference"])
def test_caches(guarded, media):
    dataset = guarded[1](streaming=False, on_error="skip", media=media)
    assert dataset[-1]["png"].size == (12, 8)
    files = [path for path in datasets.config.HF_DATASETS_CACHE.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if SECRET.encode() in bytes(path) + path.read_bytes()]


def test_a_signed_query_is_sent_as_it_is_spelled(hub, streaming):
    hub.put(tar_bytes(text_members(2)))
    url = f"{hub.server.url('org/repo/000.tar')}?{hub.server.signature}"
    assert len(list(hub.load(url, streaming=streaming, token=f"hf_{SECRET}"))) == 2
