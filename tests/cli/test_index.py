import gzip
import os
import tarfile

from tests.servers import serve
from tests.support import ours, tar_bytes, text_members, write_tar


def test_an_index_is_written_beside_each_shard(run, tmp_path):
    shard = write_tar(tmp_path / "x.tar", {"a.jpg": b"abc", "a.cls": b"1"}, tarfile.USTAR_FORMAT)
    assert run("index", shard).status == 0
    assert (tmp_path / "x.idx").read_text() == "v1.2 1\njpg 512 3 a.jpg cls 1536 1 a.cls\n"
    assert ours(shard, streaming=True).info.splits["train"].num_examples == 1


def test_remote_shards_are_indexed_into_a_folder(run, tmp_path):
    run("index", write_tar(tmp_path / "x.tar", text_members(5)))
    with serve(tmp_path) as server:
        result = run("index", server.url("x.tar"), "--output", tmp_path / "new", "--json")
    assert result.json["indexes"][0]["samples"] == 5
    assert (tmp_path / "new" / "x.idx").read_bytes() == (tmp_path / "x.idx").read_bytes()


def test_shards_that_cannot_be_indexed_get_none(run, tmp_path):
    whole = tar_bytes(text_members(5))
    (tmp_path / "cut.tar").write_bytes(whole[:9000])
    (tmp_path / "packed.tar").write_bytes(gzip.compress(whole))
    write_tar(tmp_path / "spaces.tar", {"a b.txt": b""})
    (tmp_path / "whole.tar").write_bytes(whole)
    result = run("index", tmp_path, "--json")
    assert (result.status, len(result.json["problems"])) == (1, 3)
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".tar")] == ["whole.idx"]


def test_two_shards_never_share_an_index(run, tmp_path):
    shards = [write_tar(tmp_path / folder / "x.tar", text_members(1)) for folder in "ab"]
    assert run("index", *shards, "--output", tmp_path / "new").status == 2
    assert not (tmp_path / "new").exists()
