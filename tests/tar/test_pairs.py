from itertools import count
from pathlib import PurePosixPath, PureWindowsPath

import pytest

from webdataset_builder import SampleError, group_samples


@pytest.mark.parametrize(
    ("path", "options", "sample"),
    [
        ("d.x/a.seg.PNG", {}, {"__key__": "d.x/a", "seg.PNG": 1}),
        ("d.x/a.seg.PNG", {"case_sensitive": False}, {"__key__": "d.x/a", "seg.png": 1}),
        ("d.x/a.seg.PNG", {"key_rule": "last_dot"}, {"__key__": "d.x/a.seg", "PNG": 1}),
        ("d.x/a.seg.PNG", {"key_rule": "directory"}, {"__key__": "d.x", "a.seg.PNG": 1}),
        ("./a.jpg", {}, {"__key__": "./a", "jpg": 1}),
        ("d.x\\a.jpg", {}, {"__key__": "d.x/a", "jpg": 1}),
        (PureWindowsPath("C:/d.x/a.jpg"), {}, {"__key__": "C:/d.x/a", "jpg": 1}),
        (PurePosixPath("/t.tar/a.jpg"), {}, {"__key__": "/t.tar/a", "jpg": 1}),
        (b"caf\xe9.jpg", {}, {"__key__": "caf\\xe9", "jpg": 1}),
    ],
)
def test_a_path_splits_into_key_and_field(path, options, sample):
    assert list(group_samples([(path, 1)], **options)) == [sample]


@pytest.mark.parametrize(
    "other", ["README", "d.x\\README", ".a.jpg", "d/._a.jpg", "__a.jpg", "a.", "a.__key__"]
)
def test_a_file_of_no_sample_is_left_out_and_parts_nothing(other):
    pairs = [("a.jpg", 1), (other, 2), ("a.cls", None)]
    assert list(group_samples(pairs)) == [{"__key__": "a", "jpg": 1, "cls": None}]


def test_grouping_reads_one_pair_ahead():
    numbers = count()
    samples = group_samples((f"{n // 2}.{'ab'[n % 2]}", n) for n in numbers)
    assert next(samples) == {"__key__": "0", "a": 0, "b": 1}
    assert next(numbers) == 3


def test_only_neighbours_are_grouped():
    pairs = [("a.x", 1), ("b.x", 2), ("a.y", 3)]
    assert [sample["__key__"] for sample in group_samples(pairs)] == ["a", "b", "a"]


def test_a_field_twice_is_an_error():
    with pytest.raises(SampleError, match="twice") as raised:
        list(group_samples([("a.jpg", 1), ("a.JPG", 2)], case_sensitive=False))
    assert (raised.value.key, raised.value.member) == ("a", "a.JPG")


def test_options_are_checked_by_the_call():
    with pytest.raises(ValueError, match="key_rule"):
        group_samples([], key_rule="middle")
