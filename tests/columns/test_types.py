"""The widening rule."""

import json
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.columns.values import comparable, json_values
from tests.support import ours, write_tar
from webdataset_builder._columns.types import JSON, accepts, has_drifted, join, type_of


@settings(max_examples=200)
@given(json_values, json_values, json_values)
def test_types_form_a_lattice(first, second, third):
    a, b, c = (type_of([value]) for value in (first, second, third))
    joined = join(join(a, b), c)
    assert joined == join(a, join(c, b)) == type_of([first, second, third])
    assert all(accepts(joined, type_) for type_ in (a, b, c))
    assert has_drifted({"x": a}, {"x": joined}) >= has_drifted({"x": a}, {"x": join(a, b)})


def test_objects_with_too_many_keys_in_all_stay_json():
    def grid(rows):
        return {f"row {row}": {f"column {n}": n for n in range(64)} for row in rows}

    assert isinstance(type_of([grid(range(64))]), dict)
    assert type_of([grid(range(65))]) == JSON
    assert join(type_of([grid(range(64))]), type_of([grid([64])])) == JSON


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else 1


@settings(max_examples=30)
@given(st.lists(json_values, min_size=1, max_size=4))
@example([nested(200, lambda value: [value])])
@example([nested(200, lambda value: {"a": value})])
@example([nested(30, lambda value: [value]), nested(29, lambda value: [value])])
@example([[[{"a": None}], [{"a": 1}, {"a": "x"}]]])
@example([{}, {"a": {}}, {"a": {}, "b": [{}, None]}])
def test_any_json_values_survive(values):
    members = [(f"{n}.json", json.dumps(value).encode()) for n, value in enumerate(values)]
    with tempfile.TemporaryDirectory() as folder:
        url = write_tar(Path(folder, "a.tar"), members)
        cached, stream = ours(url, infer_samples=1), ours(url, streaming=True)
        for found in ([r["json"] for r in cached], cached[:]["json"], [r["json"] for r in stream]):
            assert comparable(found) == comparable(values)
