"""`reads.c` finds what the plain parser finds or stops, and touches no memory but its targets."""

import random
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings

from tests.support import tar_bytes
from tests.tar.test_scanner import DIALECTS, archives, rewritten
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._tar.header import read_member
from webdataset_builder._tar.members import BLOCK

reads = pytest.importorskip("webdataset_builder._storage.reads", exc_type=ImportError)

NAMES = [f"{folder}{n}.txt" for n in range(4) for folder in ("", "é/", "d" * 120 + "/")]


def walked(folder, data):
    """The names that one call finds, each checked against the plain parser."""
    (folder / "a.tar").write_bytes(data)
    found, position = LocalFile(str(folder / "a.tar")).walk(0), 0
    for row, name in enumerate(found.names.to_pylist()):
        member = name, position, found.offset[row], found.size[row], found.kind[row], b""
        assert read_member(memoryview(data)[position:], position) == member
        assert found.start[row] == position
        position = int(found.end[row])
    return [name.decode(errors="replace") for name in found.names.to_pylist()]


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@pytest.mark.parametrize("size", [0, 700, 7000, 200_000])
def test_usual_members_are_all_found(tmp_path, dialect, size):
    assert walked(tmp_path, tar_bytes([(name, bytes(size)) for name in NAMES], dialect)) == NAMES


@settings(max_examples=60)
@given(archives())
def test_any_archive_is_walked_as_the_plain_parser_would(tmp_path_factory, data):
    walked(tmp_path_factory.mktemp("walk"), data)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_mutated_headers_are_read_alike_or_end_the_walk(tmp_path, dialect):
    rng, whole = random.Random(0), tar_bytes([(name, b"x") for name in NAMES[:3]], dialect)
    headers = [at for at in range(0, len(whole), BLOCK) if whole[at + 257 : at + 262] == b"ustar"]
    counts = set()
    for _ in range(1500):
        data, start = bytearray(whole), rng.choice(headers)
        value = rng.choice([b"\0", b" ", b"=", b"\n", b"x", b"L", b"5", b"7", b"9", b"\x80"])
        at = rng.choice([rng.randrange(124, 157), rng.randrange(BLOCK), BLOCK + rng.randrange(160)])
        if at < BLOCK:
            header = data[start : start + BLOCK]
            data[start : start + BLOCK] = rewritten(header, slice(at, at + 1), value)
        else:
            data[start + at] = value[0]
        counts.add(len(walked(tmp_path, data[: rng.choice([None, None, rng.randrange(9000)])])))
    assert counts == {0, 1, 2, 3}


@pytest.mark.parametrize("record", ["size", "GNU.sparse.name"])
def test_a_record_about_the_data_ends_the_walk(tmp_path, record):
    info = tarfile.TarInfo("b.txt")
    info.pax_headers = {record: "0"}
    data = tar_bytes({"a.txt": b""}, tarfile.USTAR_FORMAT)[:BLOCK] + info.tobuf() + bytes(1024)
    assert walked(tmp_path, data) == ["a.txt"]


def test_full_targets_end_the_walk_and_ranges_outside_are_refused(tmp_path):
    (tmp_path / "a.tar").write_bytes(data := tar_bytes([(name, b"x") for name in NAMES]))
    with (tmp_path / "a.tar").open("rb") as file:
        for rows, room, count in (2, 999, 2), (9, 12, 1), (9, 0, 0), (0, 999, 0):
            targets = np.empty((rows, 5), np.int64), np.empty(room, np.uint8)
            assert reads.walk(file.fileno(), 0, *targets) == count
        target = np.empty(8, np.uint8)
        assert reads.gather(file.fileno(), np.array([[0, 3, 5], [9, 5, 0]]), target)
        assert target.tobytes() == data[9:14] + data[:3]
        for wrong in [0, 9, 0], [0, 4, 5], [0, 1, -1], [0, -1, 0], [-1, 1, 0], [len(data), 1, 0]:
            assert not reads.gather(file.fileno(), np.array([wrong]), target)
