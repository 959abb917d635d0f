"""Each option or command that a message names is followed, on the input that caused it."""

import ast
import gzip
import re
import shlex
import tarfile
import warnings
from pathlib import Path

import datasets
import pytest

from tests.corpora.layouts import JPEG, cut
from tests.support import ours, tar_bytes, text_members, write_tar
from webdataset_builder import WebDatasetError

OPTION = r"\b([a-z_]+)=('\w+'|False|\{[^}]*\})"
COMMAND = r"`webdataset-builder ([^`]+)`"
FLAG = r"(?<!convert )(--[a-z-]+ [\w=]+)"

TEXT = tar_bytes(text_members(3), tarfile.USTAR_FORMAT)
UNCLOSED, CUT = TEXT[: 9 * 1024], TEXT[:8000]
UNSORTED = gzip.compress(tar_bytes(sorted(text_members(3), key=lambda member: member[0][-3:])))
FOLDERS = tar_bytes({f"{key}/{name}": b"1" for key in "ab" for name in ("a.cls", "b.txt")})
DOTTED = tar_bytes({f"2301.0000{n}.{field}": b"1" for n in range(3) for field in ("cls", "txt")})
PARALLEL = tar_bytes({f"{f}/{n}.{f}": b"1" for f in ("cls", "txt") for n in range(3)})
MANY_FIELDS = tar_bytes({f"a.frame_{n}.jpg": JPEG for n in range(4100)}, tarfile.USTAR_FORMAT)
BAD_JSON = tar_bytes({"a.json": b"1", "b.json": b"{"})
BAD_GZIP = tar_bytes({"a.txt.gz": gzip.compress(b"x"), "b.txt.gz": b"\x1f\x8b!"})
BAD_IMAGE = tar_bytes({"a.jpg": JPEG, "b.jpg": JPEG[:20]})
LATE_TYPE = tar_bytes({"a.cls": b"1", "b.cls": b"word"})
LATE_FIELD = tar_bytes({"a.cls": b"1", "b.cls": b"2", "b.txt": b""})
TWICE = tar_bytes([("a.txt", b""), ("b.txt", b""), ("b.txt", b"")])
SKIP, BYTES = "on_error='skip'", "decoders={%r: 'bytes'}"
GATHER = "columns={'frames': 'frame_*.jpg'}"

# A shard, the options that it fails under, and the rows that each named remedy must give.
LOADS = {
    "cut": (CUT, {}, {SKIP: 2}),
    "unclosed": (UNCLOSED, {}, {SKIP: 2, "convert --unclosed": 3}),
    "unsorted": (UNSORTED, {}, {"convert": 3}),
    "folders": (FOLDERS, {}, {"key_rule='directory'": 2}),
    "parallel folders": (PARALLEL, {}, {"key_rule='stem'": 3}),
    "dotted keys": (DOTTED, {}, {"key_rule='last_dot'": 3}),
    "many fields": (MANY_FIELDS, {}, {"key_rule='last_dot'": 4100, GATHER: 1}),
    "bad json": (BAD_JSON, {}, {BYTES % "json": 2, SKIP: 1}),
    "bad gzip": (BAD_GZIP, {}, {BYTES % "gz": 2, SKIP: 1}),
    "bad image": (BAD_IMAGE, {}, {BYTES % "jpg": 2, SKIP: 1, "verify --decode": None}),
    "no tensor": (tar_bytes({"a.pt": b"ol\xc3\xa1"}), {}, {BYTES % "pt": 1}),
    "late type": (LATE_TYPE, {"infer_samples": 1}, {"infer_samples='all'": 2, SKIP: 1}),
    "late field": (
        LATE_FIELD,
        {"infer_samples": 1, "on_unknown_field": "warn"},
        {"infer_samples='all'": 2},
    ),
    "missing": (LATE_FIELD, {"missing": "raise"}, {"missing='null'": 2, "missing='skip'": 1}),
    "twice": (TWICE, {}, {SKIP: 1}),
    "large": (
        tar_bytes({"a.jpg": JPEG}),
        {"max_member_size": 9},
        {"media='reference'": 1, SKIP: 0},
    ),
    "compressed": (gzip.compress(TEXT), {"media": "reference"}, {"convert": 3, "media='embed'": 3}),
}


def count_rows(files, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return len(list(ours(files, streaming=True, **options)))


def remedies_for(files, options):
    with pytest.raises((WebDatasetError, UserWarning)) as caught:
        count_rows(files, options)
    message = str(caught.value)
    text = getattr(caught.value, "remedy", message)
    return [match[0] for match in re.finditer(OPTION, text)] + re.findall(COMMAND, text)


def as_option(remedy):
    name, _, value = remedy.partition("=")
    return {name: ast.literal_eval(value)}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", LOADS)
def test_the_remedies_of_a_load(run, case):
    data, options, expected = LOADS[case]
    Path("a.tar").write_bytes(data)
    assert sorted(remedies_for("a.tar", options)) == sorted(expected)
    for remedy, count in expected.items():
        if remedy.startswith("verify"):
            assert "b.jpg" in run(*remedy.split(), "a.tar").out
        elif remedy.startswith("convert"):
            assert run(*remedy.split(), "a.tar", "-o", "out").status == 0
            assert count_rows("out/*.tar", options) == count
        else:
            assert count_rows("a.tar", options | as_option(remedy)) == count


def test_the_remedies_for_a_stale_index(run):
    run("index", write_tar(Path("a.tar"), text_members(2)))
    write_tar(Path("a.tar"), text_members(3, 10))
    options = {"index_files": "a.idx"}  # One that is only found would give way to a scan.
    option, command = remedies_for("a.tar", options)
    assert count_rows("a.tar", as_option(option)) == 3
    assert run(command, "a.tar").status == 0
    assert count_rows("a.tar", options) == 3


@pytest.mark.parametrize(
    ("command", "data", "flags"),
    [
        ("verify", BAD_JSON, ["--decoder json=bytes"]),
        ("verify", FOLDERS, ["--key-rule directory"]),
        ("verify", DOTTED, ["--key-rule last_dot"]),
        ("verify --missing raise", LATE_FIELD, ["--missing null", "--missing skip"]),
        ("verify --decode", BAD_IMAGE, ["--decoder jpg=bytes"]),
        ("inspect", FOLDERS, ["--key-rule directory"]),
        ("inspect", DOTTED, ["--key-rule last_dot"]),
        ("convert -o out", BAD_JSON, ["--decoder json=bytes", "--on-error skip"]),
        ("convert -o out", CUT, ["--on-error skip"]),
        ("convert -o out", FOLDERS, ["--key-rule directory"]),
        ("convert -o out", PARALLEL, ["--key-rule stem"]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_the_flags_that_a_command_names(run, command, data, flags):
    Path("a.tar").write_bytes(data)
    first = run(*command.split(), "a.tar")
    assert re.findall(FLAG, first.out + first.err) == [*flags]
    for number, flag in enumerate(flags):
        again = run(*command.replace("out", f"out{number}").split(), "a.tar", *flag.split())
        assert (again.status, again.err) == (0, "")


@pytest.mark.parametrize(("data", "count"), [(gzip.compress(TEXT), 3), (CUT, 2)], ids=["gz", "cut"])
def test_the_command_that_index_names(run, data, count):
    Path("a.tar").write_bytes(data)
    [command] = re.findall(COMMAND, run("index", "a.tar").out)
    assert run(*command.split(), "a.tar", "-o", "out").status == 0
    assert Path("out/train-000000.idx").read_text().startswith(f"v1.2 {count}\n")


@pytest.mark.parametrize("given", ["loose", "tables", "tables/a.parquet"])
def test_the_command_for_what_is_no_shard(run, given):
    Path("loose").mkdir()
    Path("loose/a.jpg").write_bytes(JPEG)
    datasets.Dataset.from_dict({"n": [1]}).to_parquet("tables/a.parquet")
    refused = run("inspect", given)
    [command] = re.findall(COMMAND, refused.err)
    assert refused.status == 2
    assert run(*shlex.split(re.sub("FILE|FOLDER", given, command))).status == 0
    assert run("verify", "OUT", "--json").json["samples"] == 1


def test_a_remedy_in_json_names_flags_too(run):
    Path("a.tar").write_bytes(BAD_JSON)
    [problem] = run("verify", "a.tar", "--json").json["problems"]
    [flag] = re.findall(FLAG, problem["remedy"])
    assert run("verify", "a.tar", *flag.split()).status == 0


def test_the_config_that_a_card_leaves_open(run):
    for name in "ab":
        write_tar(Path(f"data/{name}/0.tar"), text_members(1))
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in "ab"]
    Path("data/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    first = run("verify", "data", "--json")
    [pattern] = re.findall(r"such as '(.*)'", first.err)
    again = run("verify", pattern.replace("folder", "data/a"), "--json")
    assert (first.json["samples"], again.json["samples"]) == (2, 1)


def test_the_part_that_a_cut_archive_lacks(run):
    first, *_ = cut(Path("a.tar.part"), TEXT, 6000, ["aa", "ab", "ac", "ad"])
    [name] = re.findall(r"from '(.*)' on", run("verify", first).out)
    assert run("verify", first, name, "--json").json["samples"] == 3
