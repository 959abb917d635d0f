"""The packer, held to `tarfile`."""

import io
import tarfile

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from webdataset_builder._tar.members import Members, padded
from webdataset_builder._tar.packing import end_of_archive, header, headers, pack, packed_sizes

NAMES = st.one_of(
    st.text("ab/. ~", min_size=1, max_size=12).map(str.encode),
    st.integers(98, 102).map(lambda length: b"z" * length),
    st.text(min_size=1, max_size=200).map(str.encode),
    st.binary(min_size=1, max_size=8),
)
DATA = np.random.default_rng(0).integers(256, size=50_000, dtype=np.uint8)


def members_of(entries):
    names, offsets, sizes = zip(*entries, strict=True)
    # A slice, as the members of a shard's later samples are.
    names = pa.array([b"before", *names], pa.large_binary())[1:]
    return Members.of_files(names, np.array(offsets), np.array(sizes))


@given(
    st.lists(
        st.tuples(NAMES, st.integers(0, 9999), st.sampled_from([0, 1, 511, 512, 513, 40_000])),
        min_size=1,
        max_size=8,
    )
)
def test_a_tar_has_the_bytes_that_tarfile_writes(entries):
    expected = io.BytesIO()
    with tarfile.TarFile(fileobj=expected, mode="w", encoding="utf-8") as tar:
        for name, offset, size in entries:
            info = tarfile.TarInfo(name.decode(errors="surrogateescape"))
            info.size = size
            tar.addfile(info, io.BytesIO(DATA[offset : offset + size]))
    members = members_of(entries)
    packed = b"".join(pack(members, DATA))
    assert packed + end_of_archive(len(packed)) == expected.getvalue()
    assert packed_sizes(members).sum() == len(packed)


@given(st.lists(st.tuples(NAMES, st.just(0), st.integers(0, 2**34)), min_size=1, max_size=8))
def test_headers_of_any_size_equal_the_plain_ones(entries):
    entries = [*entries, (b"a", 0, 8**11 - 1), (b"a", 0, 8**11)]
    members = members_of(entries)
    expected = [header(name, size) for name, _, size in entries]
    assert headers(members).to_pylist() == expected
    assert (packed_sizes(members) - padded(members.size)).tolist() == list(map(len, expected))
