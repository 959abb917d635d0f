"""Many tiny shards are read together, and must give what they give one by one."""

import gzip
import logging
import tarfile
import warnings

import pytest

from tests.support import keys, ours, tar_bytes, text_members, write_tar
from webdataset_builder import WebDatasetError
from webdataset_builder._index.references import Reference

WHOLE = tar_bytes(text_members(2, start=500))
LINK = tarfile.TarInfo("b.txt")
LINK.type, LINK.linkname = tarfile.SYMTYPE, "000000.txt"
ODD_SHARDS = {
    "ordinary": WHOLE,
    "empty tar": tar_bytes([]),
    "empty file": b"",
    "unclosed": WHOLE[: 6 * 2048],
    "cut in a member": tar_bytes({"a.txt": b"x" * 9000})[:2048],
    "zeros first": bytes(512) + WHOLE,
    "compressed": gzip.compress(WHOLE).ljust(512, b"\0"),
    "joined": WHOLE + tar_bytes(text_members(1, start=600)),
    "unsorted": tar_bytes({"a.txt": b"a", "b.txt": b"b", "a.cls": b"1"}),
    "the last key again": tar_bytes({"000009.json": b"{}"}),
    "an earlier key again": tar_bytes({"000000.bin": b""}),
    "a link to another shard": tar_bytes([LINK]),
    "left out": tar_bytes({"README": b""}),
    "only a folder's worth of clutter": tar_bytes({".DS_Store": b""}),
    "bad value": tar_bytes({"a.cls": b"1", "b.json": b"{", "c.cls": b"2"}),
    "new field": tar_bytes({"a.txt.gz": gzip.compress(b"late")}),
}


def write_shards(folder, odd, count=12):
    for number in range(count):
        content = odd if number == 5 else tar_bytes(text_members(2, start=2 * number))
        (folder / f"{number:03d}.tar").write_bytes(content)
    return f"{folder}/*.tar"


def outcome(pattern, caplog, **options):
    caplog.clear()
    rows = []
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.WARNING):
        warnings.simplefilter("always", UserWarning)
        try:
            rows.extend(ours(pattern, infer_samples=5, download_mode="force_redownload", **options))
        except WebDatasetError as error:
            rows.append(str(error))
    return rows, [str(warning.message) for warning in warned], caplog.messages


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("odd", ODD_SHARDS)
def test_a_bundle_equals_its_shards(tmp_path, use_sizes, caplog, streaming, odd, on_error):
    pattern = write_shards(tmp_path, ODD_SHARDS[odd])
    bundled = outcome(pattern, caplog, streaming=streaming, on_error=on_error)
    use_sizes(bundled_shard=0)
    assert bundled == outcome(pattern, caplog, streaming=streaming, on_error=on_error)


def test_a_stream_of_bundles_resumes_at_every_row(tmp_path, use_sizes):
    use_sizes(bundle=8)
    pattern = write_shards(tmp_path, WHOLE, count=20)
    stream = ours(pattern, streaming=True)
    assert [len(table) for _, table in stream._ex_iterable.iter_arrow()] == [16, 16, 2, 2, 2, 2]
    seen, states = zip(*((row["__key__"], stream.state_dict()) for row in stream), strict=True)
    for done, state in enumerate(states, 1):
        stream.load_state_dict(state)
        assert keys(stream) == list(seen[done:])


def test_a_resume_inside_a_rewritten_shard_is_refused(tmp_path):
    stream = ours(write_shards(tmp_path, WHOLE), streaming=True)
    batches = stream.with_format("arrow")
    next(batches.iter(11))
    write_shards(tmp_path, tar_bytes(text_members(2, start=700)))
    stream.load_state_dict(batches.state_dict())
    with pytest.raises(WebDatasetError, match=r"005\.tar.*has changed"):
        list(stream)


def test_references_name_their_own_shards(tmp_path):
    files = [write_tar(tmp_path / f"{n}.tar", {f"{n}.png": b"%d" % n}) for n in range(10)]
    stream = ours(files, streaming=True, media="reference").decode(False)
    paths = [row["png"]["path"] for row in stream]
    assert [Reference.parse(path).read() for path in paths] == [b"%d" % n for n in range(10)]
