"""Each fast path gives what the plain one gives, or declines."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.columns.values import json_values
from tests.support import npy_bytes
from webdataset_builder._columns.chunk import HEAD
from webdataset_builder._columns.codecs import _known_codecs
from webdataset_builder._columns.encode import encode
from webdataset_builder._columns.types import (
    BOOL,
    FLOAT,
    INT,
    JSON,
    LONG,
    NULL,
    STRING,
    join,
    type_of,
)

CODECS = _known_codecs(1 << 20)


def takes_fast_path(suffix, members, type_):
    codec = CODECS[suffix]
    column = pa.array(members, pa.large_binary())
    if codec.decode_split:
        heads = pa.array([member[:HEAD] for member in members], pa.large_binary())
        bodies = pa.array([member[HEAD:] for member in members], pa.large_binary())
        fast = codec.decode_split(heads, bodies, type_)
    else:
        fast = codec.decode_column(column, type_)
    if fast is not None:
        values = [codec.decode(memoryview(member)) for member in members]
        assert join(type_, type_of(values)) == type_
        fast.validate(full=True)
        plain = encode(values, type_)
        assert (fast.type, fast.to_pylist()) == (plain.type, plain.to_pylist())
    return fast is not None


def members_of(*pieces):
    member = st.lists(st.sampled_from(pieces), max_size=4).map(b"".join)
    return st.lists(member, min_size=1, max_size=3)


@given(members_of(b"a", b"\r\n", b"\0", b"\xc3", b"\xa9", b"\xef\xbb\xbf", b"\xed\xa0\x80"))
def test_text(members):
    is_ascii = all(member.isascii() for member in members)
    assert takes_fast_path("txt", members, STRING) or not is_ascii


@settings(max_examples=200)
@given(
    members_of(b"0", b"7", b"9007199254740993", b"-", b"+", b" ", b"\n", b"x", "٣".encode()),
    st.sampled_from([INT, LONG]),
)
def test_labels(members, type_):
    is_plain = all(member.isdigit() and len(member) < 9 for member in members)
    assert takes_fast_path("cls", members, type_) or not is_plain


def test_json():
    taken = []

    @settings(max_examples=100)
    @given(st.lists(json_values, min_size=1, max_size=3), st.sampled_from([None, 1]), st.booleans())
    def compare(values, indent, sees_all):
        objects = [{"a": value} for value in values]
        members = [json.dumps(item, indent=indent).encode() for item in objects]
        taken.append(
            takes_fast_path("json", members, type_of(objects if sees_all else objects[:1]))
        )

    compare()
    # A path that always declined would never be compared.
    assert len(taken) / 10 < sum(taken) < len(taken), sum(taken)


ODD_VALUES = """1 -0 -0.0 1.0 1e2 1E400 1e-400 01 +1 1. .5 0x1 9007199254740993 9223372036854775808
    0.1234567890123456789 NaN -NaN Inf Infinity true null "1" "true" "2020-01-01" "\\ud83d"
    "\\ude00"
    "\\ud83d\\ude00" "\\u0000" "\t" "\\x" [] [null] [null,1] [[]] [[null],null] [1,] {} {"b":1}
    {"b":null} {"c":1} [{}] [null,{"b":null}] 1,"a":2 null,"a":2 1,"a":null 1}{"a":2 1}\0{ 1}null{
    1}, 1/**/"""


@pytest.mark.parametrize("leaf", [NULL, JSON, BOOL, INT, LONG, FLOAT, STRING], ids=lambda t: t.name)
def test_json_that_parsers_disagree_on(leaf):
    for type_ in (leaf, [leaf], [[NULL if leaf == JSON else leaf]], {"b": leaf}, [{"b": leaf}]):
        assert takes_fast_path("json", [b"{}"], {"a": type_})
        for value in filter(None, ODD_VALUES.replace("\n", " ").split(" ")):
            takes_fast_path("json", [b"{}", b'{"a":%s}' % value.encode()], {"a": type_})


@pytest.mark.parametrize(
    "members", [[b'{"a":[{}', b"{}]}{}"], [b'{"a":[]}{}', b""], [b'{"s":"}', b'{"}{}']]
)
def test_json_never_spans_members(members):
    assert not takes_fast_path("json", members, {"a": [{"b": INT}], "s": STRING})


def test_usual_json_takes_the_fast_path():
    value = {"id": 1, "score": 0.1, "tags": ["é"], "exif": None, "boxes": [{"xy": [0.5, 1]}]}
    members = [json.dumps(value, indent=indent).encode() + b"\r\n" for indent in (None, 2)]
    assert takes_fast_path("json", members, type_of([value]))


LAYOUTS = st.tuples(
    st.sampled_from(["<f4", ">f4", "<i4", "<f2", "?", "u1", "<i8", "<M8[s]"]),
    st.sampled_from([(), (6,), (2, 3), (3, 2), (0, 2), (1, 2, 3)]),
    st.sampled_from("CCF"),
)


@given(LAYOUTS, st.none() | LAYOUTS, st.sampled_from([b"", b"", b"\0"]))
def test_npy(layout, other, extra):
    def member(number, dtype, shape, order):
        numbers = (number + np.arange(np.prod(shape, dtype=int))).reshape(shape)
        return npy_bytes(np.array(numbers.astype(dtype), order=order))

    members = [member(0, *layout), member(1, *layout), member(2, *other or layout) + extra]
    type_ = type_of([CODECS["npy"].decode(memoryview(members[0]))])
    is_ordinary = layout[::2] == ("<f4", "C") and 0 not in layout[1] and not (other or extra)
    assert takes_fast_path("npy", members, type_) or not is_ordinary
