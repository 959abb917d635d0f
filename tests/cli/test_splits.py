"""The commands see a folder or a repository as `load_dataset` does."""

import os
import subprocess
import sys

import datasets
import pytest
import yaml

import webdataset_builder
from tests.corpora import layouts
from tests.servers import serve_hub
from tests.support import keys, text_members, write_tar


def loaded(folder):
    webdataset_builder.register()
    splits = datasets.load_dataset(str(folder), streaming=True)
    return {name: keys(rows.select_columns("__key__")) for name, rows in splits.items()}


def pasted(facts):
    namespace = {}
    exec(facts["call"], namespace)
    return keys(namespace["ds"].select_columns("__key__"))


def counts(facts):
    return {name: split["samples"] for name, split in facts["splits"].items()}


def write_card(folder, *configs):
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n")


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_inspect_and_verify_agree_with_the_builder(run, tmp_path, layout):
    expected = layout(tmp_path)
    facts = run("inspect", tmp_path, "--json").json
    assert counts(facts) == {name: len(listed) for name, listed in expected.items()}
    assert (pasted(facts), facts["warnings"]) == (next(iter(expected.values())), [])
    verified = run("verify", tmp_path, "--json")
    assert (verified.status, verified.json["samples"]) == (0, facts["samples"])


def test_inspect_shows_splits_and_examples(run, tmp_path):
    layouts.clap(tmp_path)
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path).out.splitlines()]
    assert [line.split()[0] for line in lines if line.endswith(" 3 samples")] == [
        "train",
        "validation",
        "test",
    ]
    assert "flac train0000.flac, train0001.flac, train0002.flac" in lines
    assert any(line.startswith("json {'text': ['rain']}") for line in lines)


def test_numbered_fields_share_a_line(run, tmp_path):
    layouts.robotics(tmp_path)
    out = run("inspect", tmp_path / "*.tar").out
    assert "frame_*.jpg (12 fields)" in out
    assert "frame_3" not in out
    assert "<shape (12, 7)>, <shape (4, 7)>" in out


@pytest.mark.parametrize(
    ("layout", "to"),
    [
        (layouts.clap, "tar"),
        (layouts.clap, "parquet"),
        (layouts.clip_benchmark, "tar"),
        (layouts.clip_benchmark, "parquet"),
        (layouts.cut_archive, "tar"),
        (layouts.cut_archive, "parquet"),
    ],
)
def test_convert_keeps_splits(run, tmp_path, layout, to):
    expected = layout(tmp_path / "in")
    assert run("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", to).status == 0
    assert loaded(tmp_path / "out") == expected
    name = "{}-000000.tar" if to == "tar" else "data-{}.parquet"
    assert set(map(name.format, expected)) <= set(os.listdir(tmp_path / "out"))


def test_a_card_gives_splits_and_options_to_every_command(run, tmp_path):
    folder = tmp_path / "in"
    for name in "abc":
        write_tar(folder / f"{name}.tar", {f"{name}.1.txt": b"x", f"{name}.2.txt": b"y"})
    files = [{"split": "fit", "path": "a.tar"}, {"split": "held_out", "path": "b.tar"}]
    write_card(
        folder,
        {"config_name": "main", "data_files": files, "key_rule": "last_dot", "default": True},
        {"config_name": "rest", "data_files": "c.tar", "key_rule": "last_dot"},
    )
    verified = run("verify", folder, "--json").json
    assert verified["samples"] == 4
    assert "c.tar" in verified["warnings"][0]
    run("convert", folder, "-o", tmp_path / "out")
    assert loaded(tmp_path / "out") == {"fit": ["a.1", "a.2"], "held_out": ["b.1", "b.2"]}


def test_a_malformed_card_is_passed_over_with_a_warning(run, tmp_path):
    write_tar(tmp_path / "a.tar", text_members(1))
    write_card(tmp_path, 3)
    facts = run("verify", tmp_path, "--json").json
    assert (facts["samples"], len(facts["warnings"])) == (1, 1)


def test_a_split_that_would_not_load_is_not_written(run, tmp_path):
    write_tar(tmp_path / "in" / "a.tar", text_members(1))
    files = [{"split": name, "path": "a.tar"} for name in ("train", "all")]
    write_card(tmp_path / "in", {"config_name": "default", "data_files": files})
    assert run("convert", tmp_path / "in", "-o", tmp_path / "out").status == 2
    assert os.listdir(tmp_path) == ["in"]


def test_the_printed_card_keeps_splits_counts_and_options(run, tmp_path):
    for number, name in enumerate(["train/0", "train/1", "test/0"]):
        write_tar(tmp_path / f"{name}.tar", {f"v1.{number}.txt": b"x"})
    text = run("inspect", tmp_path, "--card", "--key-rule", "last_dot").out
    card = next(yaml.safe_load_all(text))
    assert [split["num_examples"] for split in card["dataset_info"]["splits"]] == [2, 1]
    assert card["configs"][0]["data_files"][0] == {"split": "train", "path": ["train/*.tar"]}
    (tmp_path / "README.md").write_text(text)
    assert loaded(tmp_path) == {"train": ["v1.0", "v1.1"], "test": ["v1.2"]}


def test_shards_that_tables_outvote_keep_their_splits(run, tmp_path):
    for number, split in enumerate(["train", "test"]):
        write_tar(tmp_path / split / "data.tar", text_members(1, number))
        (tmp_path / split / "scores.csv").write_text("a\n1\n")
    facts = run("inspect", tmp_path, "--json").json
    assert (counts(facts), pasted(facts)) == ({"train": 1, "test": 1}, ["000000"])


def test_a_hub_id(run, tmp_path):
    expected = layouts.timm(tmp_path / "org" / "repo")
    with serve_hub(tmp_path) as hub:
        facts = run("inspect", "org/repo", "--json").json
        assert (counts(facts), pasted(facts)) == ({"train": 3, "validation": 3}, expected["train"])
        assert "- pets-train-0000.tar\n" in run("inspect", "org/repo", "--card").out
        assert run("convert", "hf://datasets/org/repo", "-o", tmp_path / "out").status == 0
        assert run("verify", "org/absent").status == 2
        hub.forget()
        assert run("verify", "org/absent.tar").status == 2
        assert hub.requests == []
    assert loaded(tmp_path / "out") == expected


def test_a_cut_archive_gets_one_index_which_is_used(run, tmp_path):
    layouts.cut_archive(tmp_path)
    assert run("index", tmp_path).status == 0
    assert (tmp_path / "data.idx").read_text().startswith("v1.2 4\n")
    stream = webdataset_builder.load(f"{tmp_path}/*", split="train", streaming=True)
    assert stream.info.splits["train"].num_examples == len(list(stream)) == 4


def test_indexing_a_plain_folder_does_not_import_datasets(tmp_path):
    write_tar(tmp_path / "train" / "0.tar", text_members(1))
    script = (
        "import sys; from webdataset_builder._cli.main import main\n"
        "assert main(['index', sys.argv[1]]) == 0 and 'datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
