"""Runs docs/recipes.md on the look-alikes, each in a folder that bears its name."""

import pytest

from tests.corpora.layouts import LAYOUTS
from tests.package.test_docs import ROOT, blocks

# The number of rows, and something that the recipe promises of the first.
PROMISES = {
    "img2dataset": (5, lambda row: (row["similarity"], row["txt"]) == (0.4, "a cat")),
    "timm": (3, lambda row: (row["image"].size, row["__key__"]) == ((12, 8), "validation0000")),
    "clip_benchmark": (3, lambda row: (row["image"].size, row["label"]) == ((12, 8), 1)),
    "clap": (3, lambda row: (row["captions"], row["__key__"]) == (["rain"], "valid0000")),
    "nemo": (6, lambda row: row["text"] == row["__key__"]),
    "lhotse": (3, lambda row: row["supervisions"] == [{"text": "cut0000"}] and row["flac"]),
    "image_board": (7, lambda row: row["image"].size == (12, 8)),
    "robotics": (2, lambda row: len(row["frames"]) == len(row["actions"]) == 12),
    "cut_archive": (4, lambda row: row["txt"] == "sample 0"),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_recipe_keeps_its_promise(tmp_path, monkeypatch, layout):
    name = layout.__name__
    layout(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    imports, *recipes = blocks(ROOT / "docs" / "recipes.md", "python")
    [recipe] = [block for block in recipes if f'"{name}"' in block]
    exec(imports + recipe, namespace := {})
    rows, (count, holds) = list(namespace["ds"]), PROMISES[name]
    assert (len(recipes), len(rows)) == (len(LAYOUTS), count)
    assert holds(rows[0])
