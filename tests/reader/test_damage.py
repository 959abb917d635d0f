"""Damage is named, and under on_error="skip" every whole sample is kept."""

import bz2
import gzip
import io
import lzma
import multiprocessing
import os
import pickle
import signal
import tarfile
import zipfile

import datasets
import lz4.frame
import pytest

from tests.reader.routes import mode, route  # noqa: F401
from tests.support import keys, ours, tar_bytes, text_members, write_tar
from webdataset_builder import WebDatasetError
from webdataset_builder._errors import SampleError, ShardError
from webdataset_builder._storage.compression import zstd

# ruff: noqa: F811

SHARD = tar_bytes(text_members(120))
MEMBER = 2048  # A PAX header, its records, the header and the data: a block each.
AT = (100 * 3 + 1) * MEMBER  # The second member of sample 100.
LATER = {"later.cls": b"1", "later.txt": b"x"}


def numbered(count):
    return [f"{n:06d}" for n in range(count)]


def overwritten(data, at, new):
    return data[:at] + new + data[at + len(new) :]


DAMAGE = {
    "cut in payload": (SHARD[: AT + 1540], "member '000100.json'.*cut inside a member"),
    "cut in header": (SHARD[: AT + 1100], f"offset {AT}: .*cut inside a header"),
    "cut in records": (SHARD[: AT + 520], f"offset {AT}: .*cut inside a header"),
    "cut at boundary": (SHARD[:AT], "member '000100.cls'.*was cut, or .* never closed"),
    "flipped bit": (overwritten(SHARD, AT + 1024, b"1"), f"offset {AT + 1024}: .*checksum"),
    "zeroed stretch": (overwritten(SHARD, AT, bytes(1536)), f"offset {AT}: .*zero"),
    "zeroed block": (SHARD[:AT] + bytes(512) + SHARD[AT + MEMBER :], f"offset {AT}: .*zeroed"),
}


@pytest.mark.parametrize(("shard", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_shards(route, caplog, shard, message):
    with pytest.raises(ShardError, match=rf"shard-0\.tar.*{message}"):
        route.rows(shard, LATER)
    rows = route.rows(shard, LATER, on_error="skip")
    assert keys(rows) == [*numbered(100), "later"]
    assert all(None not in row.values() for row in rows[:-1])
    assert caplog.text.count("after 100 whole samples") == 1
    assert "shard-0.tar" in caplog.text


def test_a_stream_gives_the_whole_samples_before_it_raises(tmp_path):
    (tmp_path / "cut.tar").write_bytes(SHARD[:AT])
    seen = []
    with pytest.raises(ShardError):
        seen.extend(row["__key__"] for row in ours(str(tmp_path / "cut.tar"), streaming=True))
    assert seen == numbered(100)


@pytest.mark.parametrize(
    "shard",
    [overwritten(SHARD, AT, bytes(2 * MEMBER)), SHARD[:AT] + bytes(2 << 20)],
    ids=["between members", "to the end"],
)
def test_zeros_that_could_be_padding_give_a_warning(route, shard):
    with pytest.warns(UserWarning, match=f"zeros at offset {AT}"):
        route.rows(shard)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>" + b" " * 900, "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
    ids=["empty", "html", "lfs"],
)
def test_files_that_are_no_tars(route, content, message):
    with pytest.raises(ShardError, match=rf"shard-0\.tar.*offset 0.*{message}"):
        route.rows(content, LATER)
    assert keys(route.rows(content, LATER, on_error="skip")) == ["later"]


def zip_with_bad_crc(compression):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as archive:
        for name, data in text_members(120):
            archive.writestr(name, data)
        entry = archive.getinfo("000100.json")
    return overwritten(out.getvalue(), entry.header_offset + 30 + len(entry.filename) + 5, b"\xff")


def cut_gzip(size):
    out = io.BytesIO()
    with gzip.GzipFile(fileobj=out, mode="wb") as file:
        file.write(SHARD[:size])
        file.flush()
        return out.getvalue()


def then_cut(compress):
    return compress(SHARD[: AT + 100]) + compress(SHARD[AT + 100 :])[:12]


GZIPPED = gzip.compress(SHARD)
BAD_COMPRESSION = {
    "gzip crc": (overwritten(GZIPPED, len(GZIPPED) - 8, b"????"), 119),
    "gzip trailer cut": (GZIPPED[:-3], 119),
    "gzip cut in header": (cut_gzip(AT + 100), 100),
    "gzip magic only": (GZIPPED[:2], 0),
    "bzip2": (then_cut(bz2.compress), 100),
    "xz": (then_cut(lambda data: lzma.compress(data, preset=0)), 100),
    "zstd": (then_cut(zstd.compress), 100),
    "lz4": (then_cut(lz4.frame.compress), 100),
    "zip": (zip_with_bad_crc(zipfile.ZIP_STORED), 100),
    "zip of bzip2": (zip_with_bad_crc(zipfile.ZIP_BZIP2), 100),
    "zip cut": (zip_with_bad_crc(zipfile.ZIP_STORED)[:5000], 0),
}


@pytest.mark.parametrize(("shard", "whole"), BAD_COMPRESSION.values(), ids=BAD_COMPRESSION)
def test_damaged_compression(tmp_path, streaming, shard, whole):
    (tmp_path / "bad.tar").write_bytes(shard)
    urls = [str(tmp_path / "bad.tar"), write_tar(tmp_path / "later.tar", LATER)]
    with pytest.raises(ShardError, match=r"bad\.tar.*offset \d+: the (gzip|bzip2|xz|zstd|lz4|zip)"):
        list(ours(urls, streaming=streaming))
    assert keys(ours(urls, streaming=streaming, on_error="skip")) == [*numbered(whole), "later"]


BAD_MEMBERS = {
    "bad json": [("bad.json", b'{"half": 1')],
    "empty json": [("bad.json", b"")],
    "two objects": [("bad.json", b'{"half": 1}\n{"half": 2}')],
    "deep json": [("bad.json", b"[" * 100_000 + b"]" * 100_000)],
    "not utf-8": [("bad.txt", b"caf\xe9")],
    "empty label": [("bad.cls", b"\n")],
    "twice": [("bad.txt", b"a"), ("bad.txt", b"b")],
    "two cbor values": [("bad.cbor", b"\1\2")],
    "cut npy": [("bad.npy", b"\x93NUMPY\x01\x00")],
    "cut gzip": [("bad.txt.gz", gzip.compress(b"text")[:-9])],
    "not gzip": [("bad.txt.gz", b"text")],
    "too large": [("bad.txt", b"x" * 300_001)],
    "inflates too far": [("bad.txt.gz", gzip.compress(b"x" * 300_001))],
}


@pytest.mark.parametrize("bad", BAD_MEMBERS.values(), ids=BAD_MEMBERS)
def test_bad_samples(mode, caplog, bad):
    members, options = [*bad, *text_members(3)], {"max_member_size": 300_000}
    with pytest.raises(SampleError, match="on_error='skip'") as caught:
        mode.rows(members, **options)
    error = caught.value
    assert (error.key, error.member) == ("bad", bad[0][0])
    assert error.shard.endswith("shard-0.tar")
    assert tar_bytes(members)[error.offset :].startswith(bad[-1][1])
    rows = mode.rows([*text_members(3), *bad, *text_members(3)], on_error="skip", **options)
    assert keys(rows) == numbered(3) * 2
    assert caplog.text.count(repr(bad[0][0])) == 1
    assert "skipped 1 samples" in caplog.text


def test_errors_survive_pickling(mode):
    with pytest.raises(SampleError) as caught:
        mode.rows({"a.json": b"{"})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), vars(copy)) == (
        SampleError,
        str(caught.value),
        vars(caught.value),
    )


def test_errors_cross_from_build_processes(tmp_path):
    urls = [write_tar(tmp_path / "a.tar", LATER), write_tar(tmp_path / "b.tar", {"b.cls": b""})]
    with pytest.raises(SampleError) as caught:
        ours(urls, num_proc=2, infer_samples=1)
    assert (caught.value.shard, caught.value.member) == (urls[1], "b.cls")


def test_errors_are_readable_after_a_dataloader_worker(tmp_path):
    torch = pytest.importorskip("torch")
    rows = ours(write_tar(tmp_path / "a.tar", {"a.json": b"{"}), streaming=True)
    with pytest.raises(WebDatasetError, match=r"a\.tar', key 'a', member 'a\.json'.*on_error"):
        list(torch.utils.data.DataLoader(rows, num_workers=1))


def test_a_cache_built_under_skip_is_not_served_to_a_strict_load(tmp_path):
    url = write_tar(tmp_path / "a.tar", {"a.json": b"{", "b.json": b"1"})
    assert keys(ours(url, on_error="skip")) == ["b"]
    with pytest.raises(SampleError):
        ours(url)


def test_a_killed_build_leaves_no_cache_that_looks_complete(tmp_path):
    urls = [write_tar(tmp_path / f"{n}.tar", text_members(50, 50 * n)) for n in range(3)]
    fuse = tmp_path / "fuse"

    def decode(data):
        if data == b"sample 120" and fuse.exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return data.decode()

    def build():
        return ours(urls, decoders={"txt": decode}, infer_samples=1, num_threads=1)

    fuse.touch()
    process = multiprocessing.get_context("fork").Process(target=build)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (left,) = datasets.config.HF_DATASETS_CACHE.rglob("*.arrow")
    fuse.unlink()
    rows = build()
    assert keys(rows) == numbered(150)
    assert rows.cache_files[0]["filename"].startswith(str(left.parent).removesuffix(".incomplete"))


def test_a_never_closed_tar(tmp_path, streaming):
    with open(tmp_path / "a.tar", "wb") as file:
        tarfile.TarFile(fileobj=file, mode="w").addfile(tarfile.TarInfo("a.txt"))
    with pytest.raises(ShardError, match=r"never closed.*convert"):
        list(ours(str(tmp_path / "a.tar"), streaming=streaming))
