import base64
import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.index_support import entries_of, index_text
from tests.support import text_members, write_tar
from webdataset_builder import ShardError
from webdataset_builder._index.scan import scan
from webdataset_builder._index.sidecars import read_count_file
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._tar.index_formats import (
    read_dali_index,
    read_kept_index,
    write_dali_index,
)
from webdataset_builder._tar.samples import Naming

# Written by release 0.1.0. Never regenerate it: caches like it are on users' disks.
KEPT_VERSION_1 = base64.b64decode(
    "/////3gBAAAQAAAAAAAKAA4ABgAFAAgACgAAAAABBAAQAAAAAAAKAAwAAAAEAAgACgAAAGAAAAAEAAAAAgAAADQAAAAE"
    "AAAA3P///xAAAAAEAAAAAQAAADAAAAAKAAAAY29tcHJlc3NlZAAACAAMAAQACAAIAAAAEAAAAAQAAAABAAAAMQAAAAcA"
    "AAB2ZXJzaW9uAAQAAAC4AAAAbAAAADgAAAAEAAAAaP///wAAAQIQAAAAHAAAAAQAAAAAAAAABAAAAGtpbmQAAAYACAAE"
    "AAYAAAAIAAAAmP///wAAAQIQAAAAGAAAAAQAAAAAAAAABAAAAHNpemUAAAAA0P///wAAAAFAAAAAyP///wAAAQIQAAAA"
    "IAAAAAQAAAAAAAAABgAAAG9mZnNldAAACAAMAAgABwAIAAAAAAAAAUAAAAAQABQACAAGAAcADAAAABAAEAAAAAAAARMQ"
    "AAAAHAAAAAQAAAAAAAAABAAAAG5hbWUAAAAABAAEAAQAAAAAAAAA/////ygBAAAUAAAAAAAAAAwAFgAGAAUACAAMAAwA"
    "AAAAAwQAGAAAAFAAAAAAAAAAAAAKABgADAAEAAgACgAAAKwAAAAQAAAAAgAAAAAAAAAAAAAACQAAAAAAAAAAAAAAAAAA"
    "AAAAAAAAAAAAAAAAABgAAAAAAAAAGAAAAAAAAAAKAAAAAAAAACgAAAAAAAAAAAAAAAAAAAAoAAAAAAAAABAAAAAAAAAA"
    "OAAAAAAAAAAAAAAAAAAAADgAAAAAAAAAEAAAAAAAAABIAAAAAAAAAAAAAAAAAAAASAAAAAAAAAACAAAAAAAAAAAAAAAE"
    "AAAAAgAAAAAAAAAAAAAAAAAAAAIAAAAAAAAAAAAAAAAAAAACAAAAAAAAAAAAAAAAAAAAAgAAAAAAAAAAAAAAAAAAAAAA"
    "AAAAAAAABQAAAAAAAAAKAAAAAAAAAGEuanBnYS5jbHMAAAAAAAAAAgAAAAAAAAAGAAAAAAAAAwAAAAAAAAABAAAAAAAA"
    "AAAAAAAAAAAA/////wAAAAAAdNbF"
)


def written(path):
    return write_dali_index(scan(LocalFile(path), Naming()).samples)


def facts(listing):
    members = listing.members
    return members.names.to_pylist(), members.offset.tolist(), members.size.tolist()


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_written_index_states_what_tarfile_finds(tmp_path, format):
    long = "d" * 90 + "/" + "é" * 20
    members = [*text_members(30), (f"{long}.seg.PNG", b""), (f"{long}.txt", b"x" * 513)]
    path = write_tar(tmp_path / "a.tar", members, format)
    assert written(path).decode() == index_text(entries_of(path))


def test_an_empty_shard_has_an_index_of_no_samples(tmp_path):
    assert written(write_tar(tmp_path / "a.tar", [])) == b"v1.2 0\n"
    assert facts(read_dali_index(b"v1.2 0\n")) == ([], [], [])


@pytest.mark.parametrize("name", ["a b.txt", "a\tb.txt", "a\nb.txt", "a\vb.txt"])
def test_a_name_with_whitespace_is_not_written(tmp_path, name):
    with pytest.raises(ShardError, match="cannot hold") as raised:
        written(write_tar(tmp_path / "a.tar", {name: b""}))
    assert raised.value.member == name


@pytest.mark.parametrize(
    "data",
    [
        b"v1.2 1\njpg 512 3 a.jpg cls 1536 1 a.cls\n",
        b"v1.2 1\r\njpg 512 3 a.jpg cls 1536 1 a.cls\r\n",
        b"\xef\xbb\xbfv1.2 1\r\njpg 512 3 a.jpg cls 1536 1 a.cls",
        b"v1.2\t 1 \n\njpg\t512  3 a.jpg cls 1536 1 a.cls \n\n",
        b"v1.2 1\ncls 1536 1 a.cls jpg 512 3 a.jpg\n",
    ],
)
def test_an_index_is_read_however_it_was_saved(data):
    assert facts(read_dali_index(data)) == ([b"a.jpg", b"a.cls"], [512, 1536], [3, 1])


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"v1.2",
        b"v1.3 1\njpg 512 3 a.jpg\n",
        b"v1.2 2\njpg 512 3 a.jpg\n",
        b"v1.2 1\njpg 512 3\n",
        b"v1.1 1\njpg 512 3 a.jpg\n",
        b"v1.2 1\njpg 513 3 a.jpg\n",
        b"v1.2 1\njpg 0 3 a.jpg\n",
        b"v1.2 1\njpg 512 -3 a.jpg\n",
        b"v1.2 1\njpg 512 x a.jpg\n",
        b"v1.2 1\njpg 512 9223372036854775807 a.jpg\n",
        b"v1.2 1\njpg 512 99999999999999999999 a.jpg\n",
    ],
)
def test_a_malformed_index_is_refused(data):
    with pytest.raises(ShardError, match="webdataset-builder index"):
        read_dali_index(data)


def test_a_kept_index_of_version_1_still_opens():
    listing = read_kept_index(KEPT_VERSION_1)
    assert facts(listing) == ([b"a.jpg", b"a.cls"], [512, 1536], [3, 1])
    assert listing.members.kind.tolist() == [0, 0]
    assert not listing.compressed


@given(st.integers(0, len(KEPT_VERSION_1) - 1), st.integers(0, 7))
def test_any_cut_or_flipped_bit_in_a_kept_index_is_noticed(at, bit):
    flipped = bytearray(KEPT_VERSION_1)
    flipped[at] ^= 1 << bit
    assert read_kept_index(bytes(flipped)) is None
    assert read_kept_index(KEPT_VERSION_1[:at]) is None


@pytest.mark.parametrize(
    ("name", "content", "counts"),
    [
        ("sizes.json", {"d/a.tar": "3", "b.tar": 4}, {"a.tar": 3, "b.tar": 4}),
        ("sizes.json", {"a.tar": -1}, None),
        ("sizes.json", [1, 2], None),
        ("sizes.json", {"small": [64, 64]}, None),
        ("_info.json", {"splits": {"x": {"filenames": ["a"], "shard_lengths": [2]}}}, {"a": 2}),
        ("_info.json", {"splits": {"x": {"filenames": ["a"], "shard_lengths": []}}}, None),
        ("info.json", {"author": "me"}, {}),
    ],
)
def test_count_files(name, content, counts):
    assert read_count_file(name, json.dumps(content).encode()) == counts
    assert read_count_file(name, json.dumps(content).encode("utf-8-sig")) == counts
