"""Run by test_ray.py, in a network namespace."""

import os
import socket
from pathlib import Path

import pyarrow as pa
import pytest
import ray

from tests.corpora.layouts import cut_archive
from tests.package.test_docs import ROOT, blocks, scratch  # noqa: F401
from tests.servers import serve
from tests.support import image_bytes, ours, tar_bytes, text_members, write_tar
from webdataset_builder import SchemaError, ShardError
from webdataset_builder.ray import read_webdataset


@pytest.fixture(scope="module", autouse=True)
def cluster():
    routed = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routed, f"Ray may start only where there is no network: {socket.if_nameindex()}"
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield
    ray.shutdown()


def table_of(dataset):
    tables = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
    assert len({table.schema.remove_metadata() for table in tables}) == 1
    table = pa.concat_tables(tables)
    return table.sort_by("__key__") if "__key__" in table.column_names else table


def test_blocks_have_one_schema_and_the_builders_values(tmp_path):
    first = {"a.json": b'{"x": 1, "y": null}', "a.png": image_bytes()}
    write_tar(tmp_path / "0.tar", first)
    write_tar(tmp_path / "1.tar", {"b.json": b'{"x": 1.75, "y": null}', "b.txt": b"late"})
    pattern = f"{tmp_path}/{{0..1}}.tar"
    table = table_of(read_webdataset(pattern, override_num_blocks=2))
    assert table.to_pylist() == ours(pattern).with_format("arrow")[:].to_pylist()
    assert table["png"][0].as_py() == {"bytes": image_bytes(), "path": "a.png"}


def test_a_late_field_stops_the_read(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.cls": b"1", "b.cls": b"2", "b.txt": b"late"})
    with pytest.raises(Exception, match=r"'txt'.*infer_samples='all'"):
        table_of(read_webdataset(shard, infer_samples=1))


def test_a_large_shard_is_split_into_even_tasks(tmp_path):
    shard = write_tar(tmp_path / "0.tar", text_members(1200))
    dataset = read_webdataset(shard, override_num_blocks=4)
    source = dataset._logical_plan.dag.datasource
    sizes = [sum(map(len, task())) for task in source.get_read_tasks(4)]
    assert len(sizes) == 4
    assert max(sizes) - min(sizes) <= 2
    assert table_of(dataset)["cls"].to_pylist() == list(range(1200))


def test_columns_that_are_not_selected_are_not_decoded(tmp_path):
    members = [*text_members(20), ("000020.cls", b"20"), ("000020.json", b"{broken")]
    dataset = read_webdataset(write_tar(tmp_path / "0.tar", members))
    assert sorted(table_of(dataset.select_columns(["cls"]))["cls"].to_pylist()) == list(range(21))


def test_filters_and_joins_hold_in_tasks_and_under_a_projection(tmp_path):
    shard = write_tar(tmp_path / "0.tar", text_members(40))
    side = pa.table({"key": [f"{n:06d}" for n in range(40)], "twice": range(0, 80, 2)})
    options = {"join": side, "columns": {"half": "json.half", "text": "txt"}}
    filters = [("half", ">", 10), ("twice", "<", 50)]
    dataset = read_webdataset(shard, filters=filters, override_num_blocks=2, **options)
    assert table_of(dataset)["half"].to_pylist() == [10.5, 11, 11.5, 12]
    assert sorted(table_of(dataset.select_columns(["twice"]))["twice"].to_pylist())[0] == 42


def test_errors_and_options_are_ours(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes(text_members(10))[:20_000])
    with serve(tmp_path) as server:
        with pytest.raises(ShardError, match=r"0\.tar.*on_error='skip'"):
            read_webdataset(server.url("0.tar")).take_all()
        kept = read_webdataset(server.url("0.tar"), on_error="skip", columns={"label": "cls"})
        assert table_of(kept)["label"].to_pylist() == [0, 1, 2]
    with pytest.raises(SchemaError, match="key_rule"):
        read_webdataset(write_tar(tmp_path / "1.tar", {"s/a.txt": b"a", "s/b.json": b"1"}))
    with pytest.raises(ValueError, match="random_shuffle"):
        read_webdataset(tmp_path / "0.tar", shuffle=10)


def test_tasks_share_the_shard_cache(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", text_members(50, 50 * number))
    with serve(tmp_path) as server:
        dataset = read_webdataset(server.url("{0..1}.tar"), shard_cache=tmp_path / "kept")
        assert table_of(dataset)["cls"].to_pylist() == list(range(100))
        assert server.bytes_sent == sum(path.stat().st_size for path in tmp_path.glob("*.tar"))


def test_a_folder_has_splits_and_cut_archives(tmp_path):
    write_tar(tmp_path / "train" / "0.tar", text_members(2, 10))
    cut_archive(tmp_path / "test")
    assert table_of(read_webdataset(tmp_path, split="test"))["cls"].to_pylist() == [0, 1, 2, 3]


def test_a_task_that_dies_midway_is_retried(tmp_path):
    shard, died = write_tar(tmp_path / "0.tar", text_members(300)), tmp_path / "died"

    def dies_once(data):
        if data == b"sample 250" and not died.exists():
            died.touch()
            os._exit(1)
        return data.decode()

    dataset = read_webdataset(shard, decoders={"txt": dies_once}, infer_samples=5)
    assert table_of(dataset)["txt"].to_pylist() == [f"sample {number}" for number in range(300)]
    assert died.exists()


def test_the_manuals_example_runs(scratch):  # noqa: F811
    namespace = {}
    for block in blocks(ROOT / "docs" / "ray.md", "python"):
        exec(block, namespace)
    assert namespace["ds"].count() == 64
