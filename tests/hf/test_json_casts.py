"""A cast to `Json` gives what was written, and a mixture keeps the JSON of each corpus."""

import json

import datasets
import dill
import pytest
from datasets import Features, Json, List, concatenate_datasets, interleave_datasets

from tests.support import ours, write_tar

each_join = pytest.mark.parametrize("join", [concatenate_datasets, interleave_datasets])

TURNS = [
    [{"role": "user", "content": "007", "image": "a.png"}, {"content": "b", "role": "bot"}],
    [{"role": "bot", "content": None, "calls": [{"x": 0.1234567890123456}, {"x": 1, "y": "2"}]}],
    [{"role": "user", "content": "c"}],
]
CHATS = [{"turns": TURNS[0], "id": 1}, {"turns": TURNS[1], "id": None}, {"turns": TURNS[2]}]


def corpus(folder, name, values, **options):
    members = {}
    for n, value in enumerate(values):
        members |= {f"{name}{n}.json": json.dumps(value).encode(), f"{name}{n}.cls": b"%d" % n}
    return ours(write_tar(folder / f"{name}.tar", members), **options)


def texts(values):
    return sorted(map(json.dumps, values))


def sees_every_key(row):
    return [turn["image"] for turn in row["json"]["turns"]]


STEPS = {
    "none": lambda ds: ds,
    "shuffle": lambda ds: ds.shuffle(seed=0),
    "filter": lambda ds: ds.filter(sees_every_key),
    "column filter": lambda ds: ds.filter(lambda j: "id" in j, input_columns="json"),
    "map": lambda ds: ds.map(lambda row: {"n": len(sees_every_key(row))}),
    "typed map": lambda ds: ds.map(dict, batched=True, features=ds.features),
    "rename": lambda ds: ds.rename_column("json", "x").rename_column("x", "json"),
    "parts": lambda ds: concatenate_datasets([ds.take(1), ds.skip(1)]),
    "decoded parts": lambda ds: concatenate_datasets([ds.take(1).filter(bool), ds.skip(1)]),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_cast_gives_the_json_as_written(tmp_path, streaming, step):
    plain = corpus(tmp_path, "a", CHATS, streaming=streaming)
    cast = step(plain).cast_column("json", Json())
    for dataset in cast, dill.copy(cast), cast.filter(bool):
        assert texts(row["json"] for row in dataset) == texts(CHATS)
    assert all(map(sees_every_key, plain))


def test_other_ways_to_ask_for_it(tmp_path, streaming):
    chats, lists = (corpus(tmp_path, *c, streaming=streaming) for c in [("a", CHATS), ("b", TURNS)])
    inner = chats.cast_column("json", chats.features["json"] | {"turns": List(Json())})
    renamed = lists.rename_column("json", "chat").cast_column("chat", Json())
    whole = lists.cast(Features(lists.features | {"json": Json()}))
    for found in (
        [row["json"]["turns"] for row in inner],
        [row["chat"] for row in renamed],
        [row["json"] for row in whole],
        [row["json"] for row in lists.cast_column("json", List(Json()))],
        map(json.loads, next(whole.with_format("arrow").iter(3))["json"].to_pylist()),
    ):
        assert texts(found) == texts(TURNS)
    assert not streaming or list(whole.cast(lists.features)) == list(lists)
    assert next(iter(inner.with_format("torch")))["json"]["id"].item() == 1


def test_what_a_function_changed_stays(tmp_path, streaming):
    def edited(row):
        row["json"]["turns"][0]["role"] = "system"
        return {"turns": row["json"]["turns"]}

    mapped = corpus(tmp_path, "a", CHATS[::2], streaming=streaming).map(edited)
    expected = [[first | {"role": "system"}, *rest] for first, *rest in TURNS[::2]]
    assert [row["turns"] for row in mapped.cast_column("turns", Json())] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"json": "json", "label": "cls"}},
        {"filters": [("json.id", "in", [1])]},
        {"join": datasets.Dataset.from_dict({"key": ["a0"], "side": [{"k": 1}]})},
    ],
    ids=["columns", "filters", "join"],
)
def test_the_cast_keeps_the_options_of_the_load(tmp_path, streaming, options):
    plain = corpus(tmp_path, "a", CHATS, streaming=streaming, **options)
    expected = [row | {"json": chat} for row, chat in zip(plain, CHATS, strict=False)]
    assert expected and list(plain.cast_column("json", Json())) == expected


def test_a_saved_dataset_loses_the_keys_that_its_turns_lent_each_other(tmp_path):
    corpus(tmp_path, "a", CHATS[:1]).save_to_disk(tmp_path / "saved")
    assert (
        datasets.load_from_disk(tmp_path / "saved").cast_column("json", Json())[0]["json"]
        == CHATS[0]
    )


MIXTURES = {
    "other keys": ({"a": 1}, {"b": "x"}, {"c": {"d": 0.1234567890123456}}),
    "inner keys": ({"m": {"a": [{"x": 1}]}}, {"m": {"b": 2, "a": [{"y": 2}]}}),
    "other types": ({"a": 1, "b": "007"}, {"a": 0.5, "b": 7}, {"a": [1], "b": None}),
    "lists": ([{"a": 1}], [{"b": 2}]),
    "an object and a list": ({"a": 1}, [1]),
}


def without_none(value):
    if isinstance(value, dict):
        return {key: without_none(v) for key, v in sorted(value.items()) if v is not None}
    return list(map(without_none, value)) if isinstance(value, list) else value


@each_join
@pytest.mark.parametrize("values", MIXTURES.values(), ids=MIXTURES)
def test_each_row_of_a_mixture_has_its_own_values(tmp_path, streaming, join, values):
    parts = [corpus(tmp_path, f"c{n}", [v], streaming=streaming) for n, v in enumerate(values)]
    strategy = {"stopping_strategy": "all_exhausted"} if join is interleave_datasets else {}
    expected = texts(map(without_none, values))
    for first in parts[0], parts[0].filter(bool):
        mixture = join([first, *parts[1:]], **strategy)
        for dataset in mixture, mixture.shuffle(seed=0), mixture.map(dict):
            assert texts(without_none(row["json"]) for row in dataset) == expected
    assert texts(row["json"] for row in mixture.cast_column("json", Json())) == texts(values)


@pytest.mark.parametrize("side", [1, -1])
def test_another_builders_keys_are_kept_too(tmp_path, streaming, side):
    other = datasets.Dataset.from_list([{"json": {"b": 2}}])
    parts = [corpus(tmp_path, "a", [{"a": 1}], streaming=streaming), other]
    parts[1] = other.to_iterable_dataset() if streaming else other
    expected = [{"a": 1, "b": None}, {"a": None, "b": 2}]
    assert [row["json"] for row in concatenate_datasets(parts[::side])] == expected[::side]
    assert other.features["json"] == {"b": datasets.Value("int64")}
