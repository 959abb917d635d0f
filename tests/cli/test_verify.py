import gzip
import tarfile

import pytest

from tests.servers import serve
from tests.support import image_bytes, sound_bytes, tar_bytes, text_members, write_tar


def places(result):
    return [(p["shard"].rpartition("/")[2], p["key"], p["member"]) for p in result.json["problems"]]


def test_drift_is_no_problem(run, tmp_path):
    members = [*text_members(200), ("z.cls", b"word"), ("z.json", b'{"half": "x", "new": 1}')]
    result = run("verify", write_tar(tmp_path / "a.tar", members))
    assert (result.status, result.out) == (0, "1 shard, 201 samples, 0 problems\n")


def test_every_problem_is_listed_with_its_place(run, tmp_path):
    link = tarfile.TarInfo("c.png")
    link.type, link.linkname = tarfile.SYMTYPE, "../elsewhere"
    members = [("a.json", b"{"), ("b.txt", b"\xff"), link, ("d.cls", b"1"), ("d.cls", b"2")]
    write_tar(tmp_path / "0.tar", members)
    (tmp_path / "1.tar").write_text("<!DOCTYPE html>")
    (tmp_path / "2.tar").write_bytes(gzip.compress(tar_bytes(text_members(3)))[:-4])
    write_tar(tmp_path / "3.tar", text_members(3))
    result = run("verify", tmp_path, "--json")
    assert result.status == 1
    assert places(result) == [
        ("0.tar", "a", "a.json"),
        ("0.tar", "b", "b.txt"),
        ("0.tar", "c", "c.png"),
        ("0.tar", "d", "d.cls"),
        ("1.tar", None, None),
        ("2.tar", None, None),
    ]
    with tarfile.open(tmp_path / "0.tar") as tar:
        offsets = [tar.getmember(name).offset_data for name in ("a.json", "b.txt")]
    assert [problem["offset"] for problem in result.json["problems"][:2]] == offsets


@pytest.mark.parametrize(("suffix", "good"), [("png", image_bytes()), ("flac", sound_bytes())])
def test_media_are_decoded_on_request(run, tmp_path, suffix, good):
    shard = write_tar(tmp_path / "a.tar", {f"a.{suffix}": good, f"b.{suffix}": good[:30]})
    assert run("verify", shard).status == 0
    assert places(run("verify", shard, "--decode", "--json")) == [("a.tar", "b", f"b.{suffix}")]


def test_sidecars_are_held_to_their_shards(run, tmp_path):
    run("index", write_tar(tmp_path / "0.tar", text_members(3)))
    write_tar(tmp_path / "0.tar", text_members(4))
    write_tar(tmp_path / "1.tar", text_members(4))
    (tmp_path / "sizes.json").write_text('{"1.tar": 5}')
    stale, miscounted = run("verify", tmp_path, "--json").json["problems"]
    assert "stale" in stale["cause"]
    assert "fewer samples" in miscounted["cause"]


def test_a_missing_remote_shard_does_not_stop_the_others(run, tmp_path):
    write_tar(tmp_path / "1.tar", text_members(3))
    with serve(tmp_path) as server:
        result = run("verify", server.url("{0,1}.tar"), "--json")
    assert (result.status, result.json["samples"]) == (1, 3)
    assert places(result) == [("0.tar", None, None)]


@pytest.mark.parametrize("name", ["sizes.json", "__len__"])
def test_a_malformed_count_file_is_a_problem(run, tmp_path, name):
    write_tar(tmp_path / "0.tar", text_members(1))
    (tmp_path / name).write_text("{")
    result = run("verify", tmp_path, "--json")
    assert (result.status, places(result)) == (1, [(name, None, None)])
