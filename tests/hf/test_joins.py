"""Our datasets joined with each other, and with those of other builders."""

import datasets
import pytest
from datasets import Features, Value, concatenate_datasets, interleave_datasets

from tests.hf.compare import assert_same
from tests.support import image_bytes, keys, ours, write_tar
from webdataset_builder import SampleError

each_join = pytest.mark.parametrize("join", [concatenate_datasets, interleave_datasets])


def shard(folder, name, fields, count=4, **replaced):
    content = {"cls": b"1", "txt": b"text", "png": image_bytes(), **replaced}
    members = [(f"{name}{n}.{field}", content[field]) for n in range(count) for field in fields]
    return write_tar(folder / f"{name}.tar", members)


@each_join
@pytest.mark.parametrize("fields", [["png", "cls"], ["txt"]], ids=["reordered", "other"])
def test_steps_after_a_join_of_other_fields(tmp_path, streaming, join, fields):
    first = ours(shard(tmp_path, "a", ["cls", "png"]), streaming=streaming)
    second = ours(shard(tmp_path, "b", fields), streaming=streaming)
    joined = join([first, second])
    rows = {row["__key__"]: row for row in joined}
    assert len(rows) >= 7 and all(row.keys() == joined.features.keys() for row in rows.values())
    assert keys(joined.skip(1)) == list(rows)[1:]
    for later in (joined.shuffle(seed=0), join([joined, joined])):
        found = list(later)
        assert set(keys(found)) == set(rows)
        assert_same(found, [rows[key] for key in keys(found)])


@pytest.mark.parametrize("count", [2, 7])
def test_the_shorter_side_is_padded(tmp_path, count):
    first = ours(shard(tmp_path, "a", ["cls", "png"]), streaming=True)
    second = datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset()
    rows = list(concatenate_datasets([first, second], axis=1))
    length = max(4, count)
    assert [row["n"] for row in rows] == [*range(count), *[None] * (length - count)]
    assert [row["png"] is None for row in rows] == [n >= 4 for n in range(length)]


def test_a_filter_may_empty_a_table_between_casts(tmp_path, streaming):
    shards = [shard(tmp_path, "a", ["cls"]), shard(tmp_path, "b", ["cls"], cls=b"2")]
    dataset = ours(shards, streaming=streaming).cast_column("cls", Value("float32"))
    dataset = dataset.filter(lambda cls: cls == 2, input_columns="cls")
    assert [row["cls"] for row in dataset.cast_column("cls", Value("int8"))] == [2] * 4


FEATURES = Features(png=datasets.Image(), meta=datasets.Json())


def other(kind, png):
    rows = [{"png": png, "meta": '{"k": [1, "x"]}'}] * 4
    if kind == "generator":
        return datasets.IterableDataset.from_generator(lambda: iter(rows), FEATURES)
    return datasets.Dataset.from_list(rows, FEATURES).to_iterable_dataset()


@each_join
@pytest.mark.parametrize("side", [1, -1], ids=["skipping first", "skipping last"])
@pytest.mark.parametrize("strict", ["ours", "tables", "generator"])
def test_each_row_follows_the_policy_of_its_source(tmp_path, join, side, strict):
    def joined(png):
        skipping = ours(shard(tmp_path, "a", ["png"], png=b"junk"), streaming=True, on_error="skip")
        beside = ours(shard(tmp_path, "b", ["png"], png=png), streaming=True)
        beside = beside if strict == "ours" else other(strict, {"bytes": png, "path": None})
        return join([skipping, beside][::side]).rename_column("png", "image").shuffle(seed=0)

    sizes = [row["image"].size for row in joined(image_bytes(size=(3, 2)))]
    assert set(sizes) == {(3, 2)} and len(sizes) >= 3
    with pytest.raises(SampleError):
        list(joined(b"junk"))


@each_join
def test_a_cached_column_cannot_have_two_policies(tmp_path, join):
    skipping = ours(shard(tmp_path, "a", ["png"], png=b"junk"), on_error="skip")
    with pytest.raises(ValueError, match="same on_error"):
        join([skipping, ours(shard(tmp_path, "b", ["png"]))])
    foreign = datasets.Dataset.from_list(
        skipping.cast_column("png", datasets.Image(decode=False)).to_list()
    )
    assert join([skipping, foreign.cast(skipping.features)])["png"][:] == [None] * 8


@each_join
@pytest.mark.parametrize("kind", ["tables", "generator"])
def test_another_datasets_json_is_parsed_beside_a_stream_without_tables(tmp_path, join, kind):
    stream = ours(shard(tmp_path, "a", ["png"]), streaming=True)
    formatted = stream.with_format("torch").filter(lambda _: True)
    for first in (stream.map(dict, features=stream.features), formatted):
        rows = list(join([first, other(kind, {"bytes": image_bytes(), "path": None})]))
        theirs = [(row["meta"], row["png"].size) for row in rows if row["meta"]]
        assert theirs[:3] == [({"k": [1, "x"]}, (12, 8))] * 3


@pytest.mark.parametrize("kind", ["tables", "generator"])
@pytest.mark.parametrize("format", [None, "numpy"])
def test_another_datasets_media_get_its_token(tmp_path, monkeypatch, kind, format):
    (tmp_path / "x.png").write_bytes(image_bytes())
    private = other(kind, str(tmp_path / "x.png"))
    private._token_per_repo_id = {"user/repo": "secret"}
    seen, decode = [], datasets.Image.decode_example

    def noting(self, value, token_per_repo_id=None):
        seen.append(token_per_repo_id)
        return decode(self, value, token_per_repo_id)

    monkeypatch.setattr(datasets.Image, "decode_example", noting)
    joined = concatenate_datasets([ours(shard(tmp_path, "a", ["png"]), streaming=True), private])
    assert len(list(joined.with_format(format))) == 8
    assert len(list(joined.with_format(format).iter(3))) == 3
    assert seen == [{"user/repo": "secret"}] * 8


def test_rows_take_turns_in_a_share_that_lacks_the_dataset_without_tables(tmp_path):
    first, second = (ours([shard(tmp_path, n, ["png"])] * 2, streaming=True) for n in "ab")
    generated = other("generator", {"bytes": image_bytes(), "path": None})
    mixture = interleave_datasets([concatenate_datasets([generated, first]), second])
    assert keys(mixture.shard(2, 1))[:4] == ["a0", "b0", "a1", "b1"]


def test_a_join_is_decoded_whichever_dataset_an_epoch_puts_first(tmp_path):
    stream = ours(shard(tmp_path, "a", ["png"]), streaming=True)
    for pair in ([stream, stream.filter(bool)], [stream.filter(bool), stream]):
        joined = concatenate_datasets(pair)
        for epoch in range(4):
            joined.set_epoch(epoch)
            assert [row["png"].size for row in joined] == [(12, 8)] * 8


def test_images_that_a_formatted_map_made_tensors_pass_a_decoded_join(tmp_path):
    first = ours(shard(tmp_path, "a", ["cls"]), streaming=True).filter(bool)
    images = datasets.Dataset.from_dict({"x": [image_bytes()] * 4}).cast_column(
        "x", datasets.Image()
    )
    second = images.to_iterable_dataset().with_format("torch").rename_column("x", "photo")
    rows = list(concatenate_datasets([first, second], axis=1))
    assert [tuple(row["photo"].shape) for row in rows] == [(3, 8, 12)] * 4
