"""A function in `decoders` is known by what it does, and not by its name."""

import importlib
import sys

import pytest

from tests.support import ours, write_tar

MODULE = """
import functools, threading
import helpers
lock, SCALE = threading.Lock(), 1

def plain(data):
    with lock:
        return helpers.parse(data) * SCALE + 0

class Reader:
    def __call__(self, data):
        return plain(data)

instance, bound, partial = Reader(), Reader().__call__, functools.partial(plain)
cached = functools.lru_cache(plain)
"""
HELPERS = "def parse(data):\n    return int(data)\n"
EDITS = {
    "nothing": ("", ""),
    "body": ("+ 0", "+ 100"),
    "constant": ("Lock(), 1", "Lock(), 20"),
    "helper": ("int(data)", "-int(data)"),
}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def anew(old="", new=""):
        for name, text in {"helpers": HELPERS, "decoding": MODULE}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        return importlib.import_module("decoding")

    yield anew
    del sys.modules["helpers"], sys.modules["decoding"]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["plain", "instance", "bound", "partial", "cached"])
def test_a_cache_is_made_anew_only_after_an_edit(tmp_path, imported, name, edit):
    shard = write_tar(tmp_path / "a.tar", {"a.n": b"7"})
    before = ours(shard, decoders={"n": getattr(imported(), name)})
    function = getattr(imported(*EDITS[edit]), name)
    after = ours(shard, decoders={"n": function})
    assert (before[0]["n"], after[0]["n"]) == (7, function(b"7"))
    assert (before.cache_files == after.cache_files) == (edit == "nothing")


def test_a_filter_on_a_side_tar_is_judged_anew(tmp_path, imported):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.txt": b"" for n in range(6)})
    side = write_tar(tmp_path / "side" / "a.tar", {f"{n}.n": b"%d" % n for n in range(6)})
    options = {"streaming": True, "join": side, "filters": [("n", ">", 3)], "shuffle": 4}
    assert len(ours(shard, decoders={"n": imported().plain}, **options)) == 2
    assert len(ours(shard, decoders={"n": imported(*EDITS["body"]).plain}, **options)) == 6
