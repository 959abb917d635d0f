import bz2
import gzip
import io
import lzma
import zipfile
import zlib

import lz4.frame
import numpy as np
import pytest

from webdataset_builder._errors import DamagedShardError, TransferError
from webdataset_builder._storage.compression import STEP, compression_of, decompress, zstd
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._storage.tar_stream import zip_as_tar

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstd.compress,
    "lz4": lz4.frame.compress,
}


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@pytest.mark.parametrize(("name", "compress"), COMPRESSORS.items(), ids=COMPRESSORS)
def test_joined_streams_in_any_chunking_and_in_bounded_steps(name, compress):
    contents = [
        np.random.default_rng(0).bytes(300),
        b"",
        b"x" * (2 * STEP),
        b"y" * (STEP + 1),
        b"z",
    ]
    data = b"".join(map(compress, contents)) + bytes(20)
    assert compression_of(data) == name
    for size in (1, 7, 64, 1000, len(data)):
        pieces = list(decompress(in_pieces(data, size), name))
        assert b"".join(pieces) == b"".join(contents)
        assert max(map(len, pieces)) <= STEP


@pytest.mark.parametrize(("name", "compress"), COMPRESSORS.items(), ids=COMPRESSORS)
def test_any_cut_is_noticed(name, compress):
    data = compress(b"some text " * 50)
    for size in range(1, len(data)):
        with pytest.raises(DamagedShardError, match=name):
            list(decompress([data[:size]], name))


def test_a_failure_to_read_a_zip_is_not_damage(tmp_path):
    class Unreachable(LocalFile):
        def read(self, start, stop):
            raise TransferError("the host is gone")

    out = io.BytesIO()
    zipfile.ZipFile(out, "w").close()
    (tmp_path / "a.zip").write_bytes(out.getvalue())
    with pytest.raises(TransferError):
        list(zip_as_tar(Unreachable(str(tmp_path / "a.zip")), str))


def gzip_member(content, flags, comment=b"a comment"):
    header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6)
    for flag, field in (4, b"\6\0AB\2\0\0\0"), (8, b"name.tar\0"), (16, comment + b"\0"):
        header += field if flags & flag else b""
    if flags & 2:
        header += zlib.crc32(header).to_bytes(4, "little")[:2]
    return header + gzip.compress(content)[10:]


@pytest.mark.parametrize("flags", range(0, 32, 2))
def test_every_kind_of_gzip_header_however_reads_are_cut(flags):
    data = gzip_member(b"first", flags) + gzip_member(b"second", flags)
    assert gzip.decompress(data) == b"firstsecond"
    cuts = [[data[:at], data[at:]] for at in range(len(data))]
    for pieces in *cuts, *(in_pieces(data, size) for size in range(1, 20)):
        assert b"".join(decompress(pieces, "gzip")) == b"firstsecond"


def test_a_gzip_header_is_checked_and_bounded():
    flipped = gzip_member(b"text", 18).replace(b"comment", b"Comment")
    for data in flipped, gzip_member(b"text", 16, b"x" * 3 * STEP):
        with pytest.raises(DamagedShardError, match="corrupt"):
            list(decompress(in_pieces(data, STEP), "gzip"))


@pytest.mark.parametrize(("name", "compress"), COMPRESSORS.items(), ids=COMPRESSORS)
def test_line_ends_around_streams_are_passed_over_but_not_other_bytes(name, compress):
    data = compress(b"one") + b"\n" + compress(b"two") + b"\r\n"
    for size in 1, len(data):
        assert b"".join(decompress(in_pieces(data, size), name)) == b"onetwo"
    with pytest.raises(DamagedShardError):
        list(decompress([data + b"something else"], name))


def test_zstd_with_the_longest_window():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = compressor.compress(b"text") + compressor.flush()
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(data)
    assert b"".join(decompress([data], "zstd")) == b"text"
