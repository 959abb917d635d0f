"""The main job after a plain install. `.ci/installs` runs this in clean environments."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np

import webdataset_builder
from tests.servers import serve
from tests.support import image_bytes, sound_bytes, write_tar


def write_shard(folder):
    members = {"a.flac": sound_bytes(), "a.json": b'{"x": 0.1}', "a.png": image_bytes()}
    return write_tar(folder / "shard.tar", members)


def test_the_environment_is_clean():
    assert Path(webdataset_builder.__file__).is_relative_to(sys.prefix)
    assert Path(webdataset_builder.__file__).with_name("py.typed").exists()
    assert not any(map(importlib.util.find_spec, ["torch", "torchcodec", "jax", "ray"]))


def test_the_c_modules_are_built_and_need_no_jpeg_library_of_the_system():
    from webdataset_builder._media import kernel

    assert importlib.util.find_spec("webdataset_builder._storage.reads")
    assert "jpeg" not in subprocess.check_output(["ldd", kernel.__file__], text=True)
    exported = subprocess.check_output(["nm", "-D", "--defined-only", kernel.__file__], text=True)
    assert exported.split()[2::3] == ["PyInit_kernel"]


def test_images_and_audio_load_over_http(tmp_path, streaming):
    write_shard(tmp_path)
    webdataset_builder.register()
    with serve(tmp_path) as server:
        dataset = datasets.load_dataset(
            "webdataset", data_files=server.url("shard.tar"), split="train", streaming=streaming
        )
        [row] = dataset.cast_column("flac", webdataset_builder.Audio(sampling_rate=8000))
    assert (row["png"].size, row["json"]) == ((12, 8), {"x": 0.1})
    assert (row["flac"]["sampling_rate"], row["flac"]["array"].shape) == (8000, (800,))
    assert row["flac"]["array"].dtype == np.float32


def test_references_open_through_the_entry_point(tmp_path):
    dataset = webdataset_builder.load(write_shard(tmp_path), split="train", media="reference")
    path = dataset.with_format("arrow")[0]["png"][0]["path"].as_py()
    program = "import fsspec, sys; sys.stdout.buffer.write(fsspec.open(sys.argv[1]).open().read())"
    assert subprocess.check_output([sys.executable, "-c", program, path]) == image_bytes()


def test_the_command_runs(tmp_path):
    command = [Path(sys.executable).with_name("webdataset-builder"), "verify", "--decode"]
    printed = subprocess.check_output([*command, write_shard(tmp_path)], text=True)
    assert printed == "1 shard, 1 sample, 0 problems\n"
