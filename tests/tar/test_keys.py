import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from webdataset_builder._tar.keys import split_name, split_names

RULES = ["first_dot", "last_dot", "directory"]


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("d.x/a.seg.PNG", [("d.x/a", "seg.PNG"), ("d.x/a.seg", "PNG"), ("d.x", "a.seg.PNG")]),
        ("./a.jpg", [("./a", "jpg"), ("./a", "jpg"), None]),
        ("__m__/a.jpg", [("__m__/a", "jpg"), ("__m__/a", "jpg"), ("__m__", "a.jpg")]),
        ("d/README", [None, None, ("d", "README")]),
        ("d/._a.jpg", [None] * 3),
        ("d/__a.jpg", [None] * 3),
        ("d.x/", [None] * 3),
    ],
)
def test_the_rules(name, splits):
    assert [split_name(name, rule) for rule in RULES] == splits


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train/images/7.png", ("train/7", "images.png")),
        ("./v1.0/7.json.gz", ("./7", "v1.0.json.gz")),
        ("./7.png", ("./7", "png")),
        ("7.png", ("7", "png")),
        ("images/._7.png", None),
        ("images/README", None),
    ],
)
def test_stem_moves_the_folder_to_the_field(name, split):
    assert split_name(name, "stem") == split


@pytest.mark.parametrize("rule", [*RULES, "stem"])
@given(st.lists(st.text("a._/\n", max_size=8), max_size=12), st.integers(0, 2))
def test_split_names_equals_split_name(rule, names, skipped):
    spelled, key_size, valid = split_names(pa.array(names, pa.large_binary())[skipped:], rule)
    bulk = [
        (name[:size], name[size + 1 :]) if is_valid else None
        for name, size, is_valid in zip(
            spelled.cast(pa.string()).to_pylist(), key_size, valid, strict=True
        )
    ]
    assert bulk == [split_name(name, rule) for name in names[skipped:]]
