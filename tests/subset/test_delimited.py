"""CSV as people save it gives the clean table, or a message that names the cause."""

import pytest

from webdataset_builder import ShardError
from webdataset_builder._subset.side_formats import read_delimited

CLEAN = 'key,text,n,x,ok,id\n0001,"a, ""b""\nc",1,0.5,True,007\n2,NA,NA,2,false,12\n'
ROWS = [
    {"key": "0001", "text": 'a, "b"\nc', "n": 1, "x": 0.5, "ok": True, "id": "007"},
    {"key": "2", "text": "NA", "n": None, "x": 2.0, "ok": False, "id": "12"},
]


def read(text):
    data = text if isinstance(text, bytes) else text.encode()
    return read_delimited(data.splitlines(keepends=True), ["key"]).to_pylist()


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"a{separator} ", "a, ")


@pytest.mark.parametrize(
    "text",
    [
        *map(separated, (",", ";", "\t", "|", ", ")),
        "\ufeff" + CLEAN,
        'sep=,\nThe "best captions, ever\n\n' + CLEAN,
        CLEAN.replace("\n2", "\n\n,,,,,\n2") + ",,\n",
        CLEAN.replace("id\n", "id,\r\n").replace("7\n", "7,\r\n"),
    ],
)
def test_the_same_table_however_it_was_saved(text):
    assert repr(read(text)) == repr(ROWS)


def test_an_integer_that_no_number_holds_stays_text():
    assert read(f"key,n\na,1\nb,{10**20 + 1}")[1]["n"] == str(10**20 + 1)


@pytest.mark.parametrize(
    ("separator", "value"), [(";", "0,5"), (";", "1.234"), ("\t", "1.200"), (",", "1 200")]
)
def test_a_number_that_is_ambiguous_stays_text_and_is_named(separator, value):
    with pytest.warns(UserWarning, match=f"'n' is read as text.*'{value}'"):
        rows = read(f"key;n\na;7\nb;{value}".replace(";", separator))
    assert [row["n"] for row in rows] == ["7", value]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("key,t\na,é".encode("cp1252"), "line 2 is not UTF-8"),
        ("KEY,t\na,b", "with the column 'key'.*it begins with 'KEY,t'"),
        ('key,t\na,"b\nc,d\n', "line 2 .* end of data"),
        ('key\tt\na\tb\nc\t"Hi" he said', "line 3 .* expected after"),
        ("key,t\na,b, and more", "line 2 .* 3 cells, and the header has 2"),
        ("key,t,t\na,b,c", "'t' twice"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(text, cause):
    with pytest.raises(ShardError, match=cause):
        read(text)
