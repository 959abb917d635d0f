"""The scanner against `tarfile`, and its bulk parser against its plain one."""

import io
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tar_bytes
from webdataset_builder._errors import ShardError
from webdataset_builder._tar.buffers import Ranges
from webdataset_builder._tar.header import CHKSUM, SIZE, find_members, pax_records, read_member
from webdataset_builder._tar.members import (
    BLOCK,
    DIRECTORY,
    FILE,
    HARD_LINK,
    SPECIAL,
    SYMBOLIC_LINK,
    Members,
)
from webdataset_builder._tar.samples import Naming, group
from webdataset_builder._tar.scanner import Scanner

DIALECTS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
KINDS = {
    tarfile.REGTYPE: FILE,
    tarfile.CONTTYPE: FILE,
    tarfile.DIRTYPE: DIRECTORY,
    tarfile.LNKTYPE: HARD_LINK,
    tarfile.SYMTYPE: SYMBOLIC_LINK,
    tarfile.FIFOTYPE: SPECIAL,
}
INNER_TAR = tar_bytes({"inner.txt": b"x", "n" * 120: b""})

names = st.builds(
    lambda letters, length: (letters * 200)[:length] + "x",
    st.text("ab./ =\né猫\udce9", min_size=1, max_size=30),
    st.sampled_from([1, 5, 20, 80, 98, 99, 100, 180, 990]),
)
payloads = st.sampled_from([b"", b"x", bytes(BLOCK), bytes(1025), INNER_TAR, INNER_TAR[:1536]])
records = st.dictionaries(st.sampled_from(["comment", "atime", "uname", "path2"]), st.just("1"))
types = st.sampled_from([tarfile.REGTYPE] * 6 + list(KINDS))
entries = st.tuples(names, types, payloads, st.sampled_from([0, 0.5]), records)


@st.composite
def archives(draw):
    out = io.BytesIO()
    dialect = draw(st.sampled_from(list(DIALECTS.values())))
    with tarfile.open(fileobj=out, mode="w", format=dialect, pax_headers=draw(records)) as tar:
        for name, type, payload, mtime, pax_headers in draw(st.lists(entries, max_size=25)):
            info = tarfile.TarInfo(name)
            info.type, info.mtime, info.pax_headers = type, mtime, pax_headers
            info.size = len(payload) * info.isreg()
            info.linkname = name[::-1] * (info.islnk() or info.issym())
            try:
                tar.addfile(info, io.BytesIO(payload))
            except ValueError:
                assert dialect == tarfile.USTAR_FORMAT  # The name is too long for it.
    return out.getvalue()


def scanned(data, widths=(1 << 30,)):
    scanner, found, data = Scanner(), [], np.frombuffer(data, np.uint8)
    while True:
        stop = scanner.position + max(widths[len(found) % len(widths)], scanner.needed)
        found.append(scanner.feed(data[scanner.position : stop]))
        if scanner.damage or stop >= len(data):
            scanner.finish(len(data), data[scanner.position :])
            return Members.join(found), scanner.damage


def listed(members):
    """Folders aside: a global PAX header counts as one."""
    columns = members.start, members.offset, members.size, members.kind
    return [
        (name, offset, size, kind, members.links.get(start, b""))
        for name, start, offset, size, kind in zip(members.names.to_pylist(), *columns, strict=True)
        if kind != DIRECTORY
    ]


def listed_by_tarfile(data):
    def raw(name):
        return name.encode(errors="surrogateescape")

    if not data.strip(b"\0") or (len(data.rstrip(b"\0")) <= 2 * BLOCK and data[156:157] == b"g"):
        return []  # `tarfile` cannot read an archive of a global header alone.
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return [
            (raw(m.name), m.offset_data, m.size, KINDS[m.type], raw(m.linkname))
            for m in tar
            if not m.isdir()
        ]


@settings(max_examples=80)
@given(archives(), st.lists(st.integers(1, 40_000), min_size=1, max_size=4))
def test_what_tarfile_writes_reads_back_whole_and_in_any_chunking(data, widths):
    expected = listed_by_tarfile(data)
    for chunking in ([len(data)], widths, [1]):
        members, damage = scanned(data, chunking)
        assert (listed(members), damage) == (expected, None)


@settings(max_examples=60)
@given(archives(), st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), max_size=4))
def test_the_bulk_parser_equals_the_plain_one(data, changes):
    data = bytearray(data)
    for at, byte in changes:
        data[at] = byte
    found = find_members(np.frombuffer(data, np.uint8), Ranges(*np.array([[0], [len(data)]])))
    for row, start in enumerate(found.start.tolist()):
        bulk = found.names[row].as_py(), start, found.offset[row], found.size[row], found.kind[row]
        assert read_member(memoryview(data)[start:], start) == (*bulk, b"")


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_usual_members_need_no_plain_parser(dialect, monkeypatch):
    monkeypatch.delattr("webdataset_builder._tar.scanner.read_member")
    names = [f"{folder}{n}.txt" for n in range(20) for folder in ("", "é/", "d" * 120 + "/")]
    members, _ = scanned(tar_bytes([(name, b"x") for name in names], dialect))
    assert [members.name(row) for row in range(len(members))] == names


def rewritten(header, field, value, signed=False):
    header = bytearray(header)
    header[field], header[CHKSUM] = value, b" " * 8
    header[CHKSUM] = b"%06o\0 " % np.frombuffer(header, "i1" if signed else "u1").sum()
    return bytes(header)


@pytest.mark.parametrize(
    ("field", "value", "signed"),
    [
        (SIZE, b"\x80" + (9).to_bytes(11), False),
        (SIZE, b"         11 ", False),
        (SIZE, b"000000000011", False),
        (SIZE, b"11".ljust(12, b"\0"), False),
        (slice(257, 265), bytes(8), False),
        (slice(265, 267), b"\xe9\xe9", True),
    ],
    ids=["base-256", "spaces", "no terminator", "short", "pre-POSIX", "signed checksum"],
)
def test_headers_of_other_writers(field, value, signed):
    member = tar_bytes({"a.txt": b"nine byte"}, tarfile.USTAR_FORMAT)[: 2 * BLOCK]
    data = (rewritten(member[:BLOCK], field, value, signed) + member[BLOCK:]) * 30 + bytes(1024)
    members, damage = scanned(data)
    assert (members.size.tolist(), damage) == ([9] * 30, None)


def test_a_pax_size_overrides_the_header():
    info = tarfile.TarInfo("a.bin")
    info.size = 9 << 30
    assert read_member(memoryview(info.tobuf()), 0).size == 9 << 30


@pytest.mark.parametrize(
    "data", [b"x", b"0 a=\n", b"5 a=\n7", b"99 a=b\n", b"6 a=bc", b"6 abc\n", b"3 abc=d\n"]
)
def test_malformed_pax_records(data):
    with pytest.raises(ShardError, match="PAX"):
        pax_records(data, 0)


def whole_samples(data):
    """The samples that a reader keeps, and the damage."""
    members, damage = scanned(data)
    samples, _ = group(members, Naming())
    return listed((samples[:-1] if damage and len(samples) else samples).members), damage


@pytest.fixture(params=DIALECTS.values(), ids=DIALECTS)
def shard(request):
    sizes = {"a": 0, "b": 700}
    members = [(f"{n}.{field}", b"x" * size) for n in range(14) for field, size in sizes.items()]
    data = tar_bytes(members, request.param)
    return data, listed_by_tarfile(data)


def test_any_cut_gives_an_error_or_the_right_rows(shard):
    data, expected = shard
    for size in [*range(0, len(data), BLOCK), *range(1, len(data), 397)]:
        kept, damage = whole_samples(data[:size])
        assert kept == (expected[: len(kept) // 2 * 2] if damage else expected)
        assert len(kept) >= sum(offset <= size for _, offset, *_ in expected) - 2


def test_any_flipped_header_bit_gives_an_error_or_the_right_rows(shard):
    data, expected = shard
    random = np.random.default_rng(0)
    # Every bit of the checksum, which does not cover itself, and a sample of the others.
    bits = [*range(8 * CHKSUM.start, 8 * CHKSUM.stop), *random.integers(8 * BLOCK, size=150)]
    for bit in bits:
        flipped = bytearray(data)
        blocks_back = random.choice([1, 3]) if b"PaxHeader" in data else 1
        header = expected[random.integers(len(expected))][1] - blocks_back * BLOCK
        flipped[header + bit // 8] ^= 1 << bit % 8
        kept, damage = whole_samples(flipped)
        assert kept == (expected[: len(kept) // 2 * 2] if damage else expected)
