"""Which files of a folder are shards, and what `register` leaves as it was."""

import json
import warnings

import datasets
import pytest

import webdataset_builder
from tests.corpora.layouts import LAYOUTS, clap
from tests.servers import serve, serve_hub
from tests.support import image_bytes, keys, ours, text_members, write_tar
from webdataset_builder import SchemaError
from webdataset_builder._corpus import open_corpus
from webdataset_builder._files.patterns import expand
from webdataset_builder._storage.access import Access


def keys_by_split(splits):
    return {name: keys(rows.select_columns("__key__")) for name, rows in splits.items()}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_loads_as_it_is(tmp_path, layout, streaming):
    expected = layout(tmp_path)
    webdataset_builder.register()
    assert keys_by_split(datasets.load_dataset(str(tmp_path), streaming=streaming)) == expected


def test_a_repository_loads_as_its_folder_does(tmp_path):
    expected = clap(tmp_path / "org" / "repo")
    webdataset_builder.register()
    with serve_hub(tmp_path):
        assert keys_by_split(datasets.load_dataset("org/repo", streaming=True)) == expected


def make(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def seen(folder):
    builder = datasets.load_dataset_builder(str(folder))
    return builder.name, builder.config.data_files


@pytest.mark.parametrize(
    "names",
    [
        "audio_0.tar train_manifest.json",
        "train/0.tar test/nshards.txt",
        "0.tgz labels.txt stats.json NOTES.md",
    ],
)
def test_what_describes_shards_makes_no_split_and_gets_no_vote(tmp_path, names):
    make(tmp_path, names)
    webdataset_builder.register()
    assert seen(tmp_path) == ("webdataset", {"train": [str(tmp_path / names.split()[0])]})


@pytest.mark.parametrize(
    "names",
    [
        "images.tar labels.txt",
        "images.tar manifest.json",
        "images_0.tar train.jsonl test.jsonl",
        "train/sizes.json test/sizes.json",
        "notes.txt old.tgz older.tgz",
        "a{1,2}.csv",
    ],
)
def test_other_folders_load_as_before(tmp_path, names):
    make(tmp_path, names)
    before = seen(tmp_path)
    webdataset_builder.register()
    assert seen(tmp_path) == before


def test_one_split_is_chosen_or_all_are_read_with_a_warning(tmp_path):
    clap(tmp_path)
    corpus = open_corpus([str(tmp_path)], {}, Access())
    assert [shard.url for shard in corpus.shards_of("validation")] == [f"{tmp_path}/valid/0.tar"]
    with pytest.raises(ValueError, match=r"'train', 'validation', 'test'.*`split`"):
        corpus.shards_of(None)
    with pytest.raises(ValueError, match="'train', 'validation', 'test'"):
        corpus.shards_of("dev")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a/{0..1}.tar::b/{0..1}.tar", ["a/0.tar", "a/1.tar", "b/0.tar", "b/1.tar"]),
        ("s3://a/0.tar.gz::https://b/0.tgz?x=1", ["s3://a/0.tar.gz", "https://b/0.tgz?x=1"]),
        ("zip://{0,1}.tar::a.zip::b.tar", ["zip://0.tar::a.zip", "zip://1.tar::a.zip", "b.tar"]),
        ("simplecache::s3://a/0.tar", ["simplecache::s3://a/0.tar"]),
        (r"C:\shards\{08..10..2}.tar", [r"C:\shards\08.tar", r"C:\shards\10.tar"]),
        ("http://[::1]/0.tar", ["http://[::1]/0.tar"]),
        ("x.tar.part{az..bb}", ["x.tar.partaz", "x.tar.partba", "x.tar.partbb"]),
    ],
)
def test_lists_and_chains(pattern, expected):
    assert expand(pattern) == expected


@pytest.mark.parametrize(
    "pattern", ["{0..99999999999}", "{a{0..999}{0..999}{a..z},b}", "{0..9}.tar::{1..999999}"]
)
def test_an_absurd_range_is_refused_at_once(pattern):
    with pytest.raises(ValueError, match="the limit is 1,000,000"):
        ours(f"{pattern}.tar")


def test_many_lists_are_added_and_not_multiplied():
    assert len(expand("::".join(["{0..99}.tar"] * 5))) == 500
    assert len(expand("{a{0..999},b{0..999},c{0..999}}.tar")) == 3000


def test_load_dataset_takes_patterns_as_webdataset_writes_them(tmp_path):
    for number, name in enumerate(["a/0", "a/1", "b/0", "{x,y}"]):
        write_tar(tmp_path / f"{name}.tar", text_members(1, number))
    webdataset_builder.register()

    def labels(pattern):
        rows = datasets.load_dataset(str(tmp_path), data_files=pattern, streaming=True)["train"]
        return [row["cls"] for row in rows]

    assert labels("b/0.tar::a/{0..1}.tar") == [2, 0, 1]
    assert labels("{x,y}.tar") == [3]
    with pytest.raises(FileNotFoundError, match=r"a/2\.tar"):
        labels("a/{0..2}.tar")
    with pytest.raises(ValueError, match=r"c/\*\.tar"):
        labels(["b/0.tar", "{a,c}/*.tar"])
    with pytest.raises(ValueError, match=r"shell command.*Write the URL"):
        labels("pipe:cat a/0.tar")


def test_what_is_no_shard_is_called_what_it_is(tmp_path):
    make(tmp_path, "a.parquet a.wav")
    with pytest.raises(FileNotFoundError, match="is not a shard"):
        ours(str(tmp_path / "a.wav"))
    with pytest.raises(FileNotFoundError, match="is a Parquet file"):
        ours(str(tmp_path / "a.parquet"))
    with pytest.raises(FileNotFoundError, match="holds no tar shards"):
        ours(tmp_path)


def test_load_takes_a_folder_with_its_splits(tmp_path, streaming):
    folder = tmp_path / "org" / "repo"
    for split in ("train", "test"):
        write_tar(folder / split / "0.tar", {f"{split}.txt": b""})
    expected = {"train": ["train"], "test": ["test"]}
    assert keys_by_split(webdataset_builder.load(folder, streaming=streaming)) == expected
    with serve_hub(tmp_path):
        remote = webdataset_builder.load("hf://datasets/org/repo/", streaming=streaming)
        assert keys_by_split(remote) == expected


@pytest.mark.parametrize("beside", [[], ["*.tar"]])
def test_a_pattern_that_matches_nothing_is_shown(tmp_path, beside):
    write_tar(tmp_path / "0.tar", text_members(1))
    patterns = [f"{tmp_path}/{name}" for name in [*beside, "no*"]]
    with pytest.raises(FileNotFoundError, match=r"no\*'. Check the pattern"):
        ours(patterns)
    webdataset_builder.register()
    with pytest.raises(FileNotFoundError, match=r"no\*'. Check the pattern"):
        datasets.load_dataset("webdataset", data_files=patterns)


def warnings_for(tmp_path, names, **options):
    shard = write_tar(tmp_path / "a.tar", dict.fromkeys(names, b"1"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours(shard, streaming=True, **options)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def names(keys, fields):
    return [f"{key}.{field}" for key in keys.split() for field in fields.split()]


@pytest.mark.parametrize(
    "members",
    [
        names("2301.00001 2301.00002 2301.00003", "pdf json"),
        names("2301.00001 2301.00002 2302.00001 2302.00002", "pdf"),
        names("a_sp0.9 a_sp1.0 a_sp1.1 b_sp0.9 b_sp1.0 b_sp1.1", "wav txt"),
        names("a a_sp0.9 a_sp1.1 b b_sp0.9 b_sp1.1", "wav"),
        names("J.Smith A.Jones B.Meyer", "jpg txt"),
    ],
)
def test_keys_with_dots_get_a_warning(tmp_path, members):
    [message] = warnings_for(tmp_path, members)
    assert "key_rule='last_dot'" in message


@pytest.mark.parametrize(
    "members",
    [
        names("a", "left.jpg right.jpg"),
        names("a b c", "0.jpg 1.jpg 2.jpg"),
        names("a", "0.jpg 1.jpg json"),
        names("a", "frame_0.jpg frame_1.jpg frame_2.jpg"),
        names("a b", "jpg seg.png json.gz"),
        ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg", "dog/x.zip"],
        ["d/1.jpg", "d/2.jpg", "d/x.zip"],
    ],
)
def test_fields_with_dots_and_strays_get_none(tmp_path, members):
    assert warnings_for(tmp_path, members, decoders={"gz": "bytes"}) == []


def test_only_a_rule_that_pairs_the_members_is_named(tmp_path):
    with pytest.raises(SchemaError, match="key_rule='first_dot'"):
        warnings_for(tmp_path, names("a b", "image.jpg caption.txt"), key_rule="last_dot")


def test_a_column_that_no_field_feeds_lists_the_fields(tmp_path, streaming):
    shard = write_tar(tmp_path / "a.tar", {"a.image.jpg": image_bytes(), "a.txt": b""})
    with pytest.warns(UserWarning, match=r"\['jpg'\]. The fields are \['image.jpg', 'txt'\]"):
        ours(shard, columns=["jpg"], streaming=streaming)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sizes.json", '{"0.tar": 2'),
        ("sizes.json", ""),
        ("_info.json", json.dumps({"splits": {"x": {"shard_lengths": [2]}}})),
        ("__len__", "two"),
    ],
)
def test_a_malformed_count_file_is_named(tmp_path, name, content):
    shard = write_tar(tmp_path / "0.tar", text_members(2))
    (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=f"{name}.*malformed"):
        assert len(list(ours(shard, streaming=True))) == 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_web_page_is_not_a_malformed_count_file(tmp_path):
    write_tar(tmp_path / "0.tar", text_members(2))
    (tmp_path / "sizes.json").write_text("<!doctype html>")
    with serve(tmp_path) as server:
        assert len(list(ours(server.url("0.tar"), streaming=True))) == 2
