"""What an epoch may cost in memory and in bytes read."""

import gzip
import random
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from tests.order.shards import numbers, stream, write_indexes, write_shards
from tests.servers import serve
from tests.support import tar_bytes, write_tar
from webdataset_builder import SampleError
from webdataset_builder._progress import progress
from webdataset_builder._storage.local import LocalFile

MB = 1 << 20


def most_held(dataset):
    """The rows, and the most memory that Arrow and Python held at any of them."""
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() + tracemalloc.get_traced_memory()[0] for _ in dataset]
    finally:
        tracemalloc.stop()
    return len(held), max(held) - before


@pytest.mark.parametrize("kind", ["mapped", "read", "inflated"])
def test_large_members_take_at_most_two_windows(tmp_path, use_sizes, kind):
    use_sizes(part=MB, smallest_part=MB // 4, largest_part=2 * MB, step=2 * MB)
    field, data = "bin", bytes(2 * MB)
    if kind == "inflated":
        field, data = "bin.gz", gzip.compress(data)
    members = [(f"{n}.{field}", data) for n in range(4)]
    paths = [write_tar(tmp_path / f"{n}.tar", members) for n in range(8)]
    rows, held = most_held(stream(paths, shuffle=8, mmap=kind != "read"))
    assert rows == 32
    assert held < 2.25 * 16 * MB


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("options", "workers"), [({"shuffle": 20}, 0), ({"shuffle": 20}, 3), ({"world_size": 2}, 3)]
)
def test_compressed_shards_are_fetched_about_twice(tmp_path, options, workers):
    def incompressible(members):
        return [(n + ".bin", random.randbytes(5000)) if "txt" in n else (n, d) for n, d in members]

    paths = write_shards(tmp_path, [160, 160], "gzip", edit=incompressible)
    plain = write_shards(tmp_path / "plain", [160, 160])
    size = sum(Path(path).stat().st_size for path in paths)
    with serve(tmp_path) as server:
        dataset = stream(server.url("{000..001}.tar"), infer_samples=1, **options)
        server.forget()
        # Workers that are ahead wait in the loader's queue, and so still offer their copies.
        found = numbers(DataLoader(dataset, None, num_workers=workers))
        assert server.bytes_sent < 1.6 * size  # The scan for the counts was the other time.
    assert found == numbers(DataLoader(stream(plain, **options), None, num_workers=workers))


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": 10}], ids=["plain", "shuffled"])
def test_a_shard_that_is_not_mapped_is_read_about_once(tmp_path, monkeypatch, is_indexed, options):
    members = {}
    for n in range(200):
        members |= {f"{n}.cls": b"%d" % n, f"{n}.bin": bytes(50_000)}
    path = write_tar(tmp_path / "a.tar", members)
    if is_indexed:
        write_indexes([path])
    sizes, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *a: sizes.append(len(got := read(*a))) or got)
    assert len(numbers(stream(path, mmap=False, **options))) == 200
    assert sum(sizes) < 1.2 * Path(path).stat().st_size


def test_a_sample_that_inflates_too_far_is_refused_in_little_memory(tmp_path, use_sizes):
    use_sizes(largest_part=MB)
    bomb = gzip.compress(bytes(8 * MB - 1))
    members = [*((f"a.{n}.gz", bomb) for n in range(40)), ("b.0.gz", bomb)]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    tracemalloc.start()
    with pytest.raises(SampleError, match=rf"a\.tar.*a\.0\.gz.*together.*{32 * MB}.*columns"):
        next(iter(stream(str(tmp_path / "a.tar"), max_member_size=8 * MB)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 * MB
    for options, rows in ({"on_error": "skip"}, 1), ({"columns": ["0.gz", "1.gz"]}, 2):
        assert len(list(stream(str(tmp_path / "a.tar"), max_member_size=8 * MB, **options))) == rows


def test_no_bar_is_written_to_a_log(capsys, monkeypatch):
    monkeypatch.setattr("datasets.are_progress_bars_disabled", lambda: False)
    assert list(progress(range(3), 3, "Indexing")) == [0, 1, 2]
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert list(progress(range(3), 3, "Indexing")) == [0, 1, 2]
    assert "Indexing" in capsys.readouterr().err
