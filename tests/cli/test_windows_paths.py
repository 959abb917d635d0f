"""Paths with backslashes, on a stand-in for the few calls by which Windows differs here."""

import glob
import os
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import ours, text_members, write_tar
from tests.writer.folders import members_in
from webdataset_builder import _corpus
from webdataset_builder._files import patterns
from webdataset_builder._storage.access import Access


def spelled(path):
    return str(path).replace("/", "\\")


def like_windows(module, names):
    """These functions take either separator, and answer with backslashes."""

    def answer(value):
        if isinstance(value, str):
            return spelled(value)
        return value if isinstance(value, bool) else [answer(item) for item in value]

    def wrapped(function):
        return lambda *paths, **options: answer(
            function(*(os.fspath(path).replace("\\", "/") for path in paths), **options)
        )

    changed = {name: wrapped(getattr(module, name)) for name in names.split()}
    return SimpleNamespace(**vars(module) | changed)


@pytest.fixture
def folder(tmp_path, monkeypatch, run):
    """Two shards whose indexes and side files pair by name, but not in order."""
    for name, start in ("a", 0), ("a-b", 2):
        write_tar(tmp_path / "shards" / f"{name}.tar", text_members(start + 1, start))
        (tmp_path / "sides").mkdir(exist_ok=True)
        side = {
            "key": [f"{n:06d}" for n in range(start, 2 * start + 1)],
            "of": [name] * (start + 1),
        }
        pq.write_table(pa.table(side), tmp_path / "sides" / f"{name}.parquet")
    run("index", tmp_path / "shards", "-o", tmp_path / "indexes")
    (tmp_path / "indexes" / "0-other.idx").touch()
    windows = like_windows(os, "walk")
    windows.sep = "\\"
    windows.path = like_windows(os.path, "abspath realpath join exists isdir isfile islink")
    for module in patterns, _corpus:
        monkeypatch.setattr(module, "os", windows)
    monkeypatch.setattr(patterns, "glob", like_windows(glob, "glob"))
    return spelled(tmp_path)


@pytest.mark.parametrize("glob", ["", r"\*"])
def test_join_and_index_files(tmp_path, folder, glob):
    given = {"join": rf"{folder}\sides{glob}", "index_files": rf"{folder}\indexes{glob}"}
    rows = ours(f"{tmp_path}/shards/*.tar", streaming=True, **given)
    assert sorted((row["cls"], row["of"]) for row in rows) == [
        (0, "a"),
        *((n, "a-b") for n in (2, 3, 4)),
    ]


@pytest.mark.parametrize("pattern", ["", r"\*.tar", r"\{a,a-b}.tar"])
def test_the_paths_of_ray_and_the_commands(run, tmp_path, folder, pattern):
    pattern = rf"{folder}\shards{pattern}"
    shards = _corpus.open_corpus([pattern], {}, Access()).shards
    assert {shard.url for shard in shards} == {str(p) for p in (tmp_path / "shards").iterdir()}
    assert run("index", pattern).status == 0
    assert (tmp_path / "shards" / "a-b.idx").read_text().startswith("v1.2 3")


def test_loose_files_get_names_with_slashes(run, tmp_path, folder):
    (tmp_path / "loose" / "d").mkdir(parents=True)
    (tmp_path / "loose" / "d" / "a.txt").write_text("a")
    run("convert", rf"{folder}\loose", "-o", tmp_path / "out")
    assert members_in(tmp_path / "out") == [("d/a.txt", b"a")]
