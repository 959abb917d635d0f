import bz2
import gzip
import io
import lzma
import zipfile

import lz4.frame
import numpy as np
import pytest

from webdataset_builder._errors import DamagedShardError, TransferError
from webdataset_builder._storage.compression import STEP, compression_of, decompress, zstd
from webdataset_builder._storage.local import LocalFile
from webdataset_builder._storage.zip import zip_as_tar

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
