import gzip
import json

import datasets
import numpy as np
import PIL.Image
import pytest

import webdataset_builder
from tests.servers import serve
from tests.support import image_bytes, npy_bytes, ours, tar_bytes, text_members, write_tar
from webdataset_builder._cli import census
from webdataset_builder._media import jpeg


def test_counts_types_presence_and_sizes(run, tmp_path):
    write_tar(tmp_path / "0.tar", {"a.cls": b"1", "a.txt": b"four", "b.cls": b"2"})
    (tmp_path / "1.tgz").write_bytes(gzip.compress(tar_bytes({"c.cls": b"3", "d.cls": b"4"})))
    facts = run("inspect", tmp_path, "--json").json
    assert (facts["shards"], facts["samples"], facts["is_estimate"]) == (2, 4, False)
    assert facts["fields"]["txt"] == {"type": "string", "presence": 0.25, "mean_size": 4}
    assert "txt    25.0%    4 B        string" in run("inspect", tmp_path).out


@pytest.mark.parametrize(("kernel", "words"), [(object(), "in use"), (None, "none")])
def test_it_tells_whether_the_jpeg_kernel_is_in_use(run, tmp_path, monkeypatch, kernel, words):
    monkeypatch.setattr(jpeg, "kernel", kernel)
    write_tar(tmp_path / "0.tar", {"a.jpg": image_bytes(format="JPEG")})
    assert f"JPEG kernel: {words}" in run("inspect", tmp_path).out
    assert run("inspect", tmp_path, "--json").json["jpeg_kernel"] is bool(kernel)


@pytest.mark.parametrize("pattern", ["", "*.tar", "{0..1}.tar"])
def test_the_call_can_be_pasted(run, tmp_path, pattern):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", {f"v1.{number}.cap": b"word"})
    (tmp_path / "notes.py").write_text("")
    options = "--key-rule", "last_dot", "--decoder", "cap=txt"
    namespace = {}
    exec(run("inspect", tmp_path / pattern, *options, "--json").json["call"], namespace)
    assert [(r["__key__"], r["cap"]) for r in namespace["ds"]] == [
        ("v1.0", "word"),
        ("v1.1", "word"),
    ]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_remote_shards_are_estimated_from_the_first_bytes(run, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(census, "HEAD", 100_000)
    rng = np.random.default_rng(0)
    for shard in range(3):
        members = {f"{shard}{n:03d}.bin": rng.bytes(2000) for n in range(200)}
        (tmp_path / f"{shard}.tar").write_bytes(pack(tar_bytes(members)))
    with serve(tmp_path) as server:
        facts = run("inspect", server.url("{0..2}.tar"), "--json").json
        assert "an estimate" in run("inspect", server.url("0.tar")).out
    assert facts["is_estimate"]
    assert facts["samples"] == pytest.approx(600, rel=0.1)


@pytest.mark.parametrize("sidecar", ["index", "count file"])
def test_remote_shards_with_sidecars_are_counted_exactly(run, tmp_path, sidecar):
    shards = [write_tar(tmp_path / f"{count}.tar", text_members(count)) for count in (3, 4)]
    if sidecar == "index":
        run("index", *shards)
    else:
        (tmp_path / "sizes.json").write_text(json.dumps({"3.tar": 3, "4.tar": 4}))
    with serve(tmp_path) as server:
        facts = run("inspect", server.url("{3,4}.tar"), "--json").json
    assert (facts["samples"], facts["is_estimate"]) == (7, False)
    assert facts["fields"]["cls"]["presence"] == 1


def test_a_card_spares_a_stream_the_guess(run, tmp_path):
    late = {
        "z.cls": b"word",
        "z.json": b'{"half": 1, "tags": [7], "new": null}',
        "z.npy": npy_bytes(np.ones((2, 2), np.float16)),
        "z.png": image_bytes(),
    }
    shard = write_tar(tmp_path / "train.tar", [*text_members(20), *late.items()])
    (tmp_path / "README.md").write_text(run("inspect", shard, "--card").out)
    webdataset_builder.register()
    stream = datasets.load_dataset(str(tmp_path), split="train", streaming=True, infer_samples=5)
    assert stream.features == ours(shard).features
    *_, last = stream
    assert (last["cls"], last["json"]["tags"], last["npy"].dtype) == ("word", [7], np.float16)


def test_the_preview_shows_images_with_captions(run, tmp_path):
    red = PIL.Image.new("RGB", (9, 9), "red")
    red.save(tmp_path / "red.png")
    members = {"a.png": (tmp_path / "red.png").read_bytes(), "a.txt": b"words", "b.png": b"corrupt"}
    assert (
        run(
            "inspect", write_tar(tmp_path / "a.tar", members), "--preview", tmp_path / "s.png"
        ).status
        == 0
    )
    sheet = np.asarray(PIL.Image.open(tmp_path / "s.png"))
    assert sheet.shape[1] == 2 * 210 + 10
    assert sheet[100, 100].tolist() == [255, 0, 0]
    assert sheet[230:245, :210].min() < 100
    assert sheet[230:245, 220:].min() == 255


def test_damage_is_listed(run, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(text_members(10))[:20_000])
    result = run("inspect", tmp_path / "a.tar")
    assert result.status == 1
    assert "offset 20000: the shard is cut inside a member" in result.out
