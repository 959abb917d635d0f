"""What is asked of each parser that we wrote, and the sound inputs that fuzzing starts from.

A parser may refuse its input, with its own kind of error. Any other exception is a finding, and so
is a difference between a fast path and the plain one, or between our reader and NumPy's.
"""

import io
import json
import struct
import tarfile
import zipfile
import zlib
from contextlib import suppress

import cbor2
import numpy as np
import soundfile

from webdataset_builder import WebDatasetError
from webdataset_builder._columns.arrays import (
    MOST_GROWTH,
    SMALL_VALUE,
    read_npy,
    read_tenbin,
    weight,
)
from webdataset_builder._columns.codecs import Codecs
from webdataset_builder._errors import ShardError
from webdataset_builder._hf.chain.states import Beginning
from webdataset_builder._index.sidecars import read_count_file
from webdataset_builder._media.audio import for_ffmpeg, read_sound
from webdataset_builder._storage.source import PlainSource, Stat
from webdataset_builder._subset.side_formats import read_side
from webdataset_builder._tar.buffers import Ranges
from webdataset_builder._tar.header import CHKSUM, MAGIC, find_members, pax_records, read_member
from webdataset_builder._tar.index_formats import read_dali_index, read_kept_index, write_kept_index
from webdataset_builder._tar.members import BLOCK, resolve_links
from webdataset_builder._tar.samples import Naming, group, regroup
from webdataset_builder._tar.scanner import Scanner

INDEX = b"v1.2 2\njpg 512 3 a.jpg cls 1536 1 a.cls\njpg 2560 600 d/b.jpg\n"
SAVED = Beginning(2, '{"tables": {"checkpoint": {"rows": 7, "positions": [{"span": 1}]}}}')
KEPT_INDEX = write_kept_index(read_dali_index(INDEX))


def fuzz_tar(data):
    data = with_checksums_repaired(data)
    if len(data) >= BLOCK:
        compare_bulk_with_plain(data)
    window, scanner = np.frombuffer(data, np.uint8), Scanner()
    members = scanner.feed(window)
    scanner.finish(len(data), window[scanner.position :])
    assert scanner.damage or (members.end <= len(data)).all()
    regroup(group(resolve_links(members, len(data)), Naming(case_sensitive=False))[0])


def fuzz_pax(data):
    with suppress(ShardError):
        pax_records(data, 0)
    extended = tarfile.TarInfo("pax")
    extended.type, extended.size = tarfile.XHDTYPE, len(data)
    padding = bytes(-len(data) % BLOCK)
    compare_bulk_with_plain(extended.tobuf() + data + padding + tarfile.TarInfo("a.txt").tobuf())


def fuzz_tenbin(data):
    with suppress(ValueError):
        assert sum(array.nbytes for array in read_tenbin(memoryview(data))) <= len(data)


def fuzz_npy(data):
    try:
        ours = read_npy(memoryview(data))
    except ValueError:
        return
    try:
        theirs = np.load(io.BytesIO(data))
    except Exception:  # NumPy is stricter about the header's layout.
        return
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert ours.dtype.names or ours.tobytes() == theirs.tobytes()


def fuzz_index(data):
    assert (read_kept_index(data) is not None) == (data == KEPT_INDEX)
    for name in ("sizes.json", "_info.json"):
        assert min((read_count_file(name, data) or {}).values(), default=0) >= 0
    with suppress(ShardError):
        members = read_dali_index(data).members
        assert (members.end >= members.offset).all() and (members.offset >= BLOCK).all()
        assert (
            read_kept_index(write_kept_index(read_dali_index(data))).members.names == members.names
        )
        regroup(group(members, Naming())[0])


def fuzz_containers(data):
    """Libraries parse these, and the reader reports whatever they raise. We bound the value."""
    data = with_zip_repaired(data)
    for suffix in ("pth", "npz", "cbor"):
        try:
            value = Codecs().of(suffix).decode(memoryview(data))
        except Exception as error:
            assert not isinstance(error, MemoryError)
        else:
            assert weight(value) <= 2 * max(SMALL_VALUE, MOST_GROWTH * len(data))


def fuzz_sound(data):
    with suppress(ValueError):
        assert len(for_ffmpeg(data)) <= len(data)
    with suppress(ValueError):
        samples, rate = read_sound(data)
        assert (samples.ndim, samples.dtype) == (2, np.float32) and rate > 0


def fuzz_side(data):
    with suppress(WebDatasetError):
        side = read_side(InMemory(data), None, None, read_tar=None)
        rows = np.arange(len(side.table))
        assert all(len(side.column(name, rows)[0]) == len(rows) for name in side.names)
        assert len(side.lookup.strings) == len(rows)


def fuzz_state(data):
    """Only the very text that was saved gets past the check, to the code that reads it."""
    with suppress(ValueError):
        state = SAVED.as_state() | {"examples_iterable": data.decode("latin-1")}
        assert Beginning.of_state(state) == SAVED


class InMemory(PlainSource):
    url, seeks_freely, seek_cost = "side", True, 0

    def __init__(self, data):
        self._data = np.frombuffer(data, np.uint8)

    def stat(self):
        return Stat(len(self._data), None)

    def read(self, start, stop):
        return self._data[start:stop]


def compare_bulk_with_plain(data):
    found = find_members(np.frombuffer(data, np.uint8), Ranges(*np.array([[0], [len(data)]])))
    for row, start in enumerate(found.start.tolist()):
        bulk = found.names[row].as_py(), start, found.offset[row], found.size[row], found.kind[row]
        assert read_member(memoryview(data)[start:], start) == (*bulk, b"")


def with_checksums_repaired(data):
    """Otherwise nearly every mutation would stop at the checksum."""
    data = bytearray(data)
    for start in range(0, len(data) - BLOCK + 1, BLOCK):
        header = memoryview(data)[start : start + BLOCK]
        if header[MAGIC.start] and header[CHKSUM.stop - 1] == ord(" "):
            header[CHKSUM] = b" " * 8
            header[CHKSUM] = b"%06o\0 " % sum(header)
    return bytes(data)


def with_zip_repaired(data):
    """Likewise for the entries of a zip that stores them as they are."""
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            lengths = struct.unpack_from("<2H", data, entry.header_offset + 26)
            content = data[entry.header_offset + 30 + sum(lengths) :][: entry.compress_size]
            if entry.CRC:
                data = data.replace(
                    *(struct.pack("<I", n) for n in (entry.CRC, zlib.crc32(content)))
                )
    return data


def tar_seeds():
    for dialect in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for name in ("a.txt", "folder/" * 16 + "é.txt"):
            file, link = tarfile.TarInfo(name), tarfile.TarInfo("b.txt")
            file.size, file.mtime = 5, 0.5
            link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
            payload = b"hello".ljust(BLOCK, b"\0")
            yield file.tobuf(dialect) + payload + link.tobuf(dialect) + bytes(2 * BLOCK)


def pax_seeds():
    yield b"22 mtime=1700000000.5\n14 path=a.txt\n12 uid=1000\n"
    yield b"110 path=" + b"x" * 100 + b"\n10 size=0\n21 GNU.sparse.name=b\n"


def tenbin_seeds():
    for shape in ((), (3,), (2, 0), (2, 3)):
        header = struct.pack(f"<8s8sq{len(shape)}q", b"f4", b"", len(shape), *shape)
        yield b"".join(
            b"~TenBin~" + struct.pack("<q", len(chunk)) + chunk + bytes(-len(chunk) % 64)
            for chunk in (header, np.ones(shape, "<f4").tobytes())
        )


def npy_seeds():
    for dtype in ("<f2", ">i8", "?", "<U2", "<M8[s]", "i1,f4"):
        for shape in ((), (0, 2), (2, 3)):
            file = io.BytesIO()
            np.save(file, np.ones(shape, dtype, order="F"))
            yield file.getvalue()


def index_seeds():
    yield from (
        INDEX,
        b"v1.1 1\r\njpg 512 3 cls 1536 1\r\n",
        KEPT_INDEX,
        b"\xff" * 8,
        b'{"a.tar": 3}',
    )
    yield b'{"splits": {"train": {"filenames": ["a.tar"], "shard_lengths": [3]}}}'


def container_seeds():
    import torch

    shared = [torch.ones(2, 3), torch.ones(1).expand(9)]
    for is_zip in (True, False):
        torch.save(
            {"a": [shared, shared]}, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip
        )
        yield file.getvalue()
    np.savez(file := io.BytesIO(), a=np.ones((2, 3), "u1"), b=np.ones((9, 0)))
    yield file.getvalue()
    yield cbor2.dumps({"a": ["text", "text", 0.5, b"\xd8\x1d"]}, string_referencing=True)


def sound_seeds():
    for format in ("WAV", "RF64", "W64", "AIFF", "CAF", "AU", "FLAC", "MP3", "OGG"):
        soundfile.write(file := io.BytesIO(), np.sin(np.arange(60)) / 2, 8000, format=format)
        yield file.getvalue()


def side_seeds():
    rows = [{"key": "a", "n": 1, "o": {"l": [0.5]}}, {"key": "é", "n": None, "o": {"l": []}}]
    yield json.dumps(rows, indent=1).encode()
    yield "\n".join(map(json.dumps, rows)).encode()
    yield b'A title\r\nkey;n;text\r\n01;1.5;"a;""b"""\r\n02;NA;\r\n'


TARGETS = {
    "tar": (fuzz_tar, tar_seeds),
    "pax": (fuzz_pax, pax_seeds),
    "tenbin": (fuzz_tenbin, tenbin_seeds),
    "npy": (fuzz_npy, npy_seeds),
    "index": (fuzz_index, index_seeds),
    "containers": (fuzz_containers, container_seeds),
    "sound": (fuzz_sound, sound_seeds),
    "side": (fuzz_side, side_seeds),
    "state": (fuzz_state, lambda: [SAVED.as_state()["examples_iterable"].encode()]),
}
