"""`load_dataset("org/repo")` and `hf://`, against a stand-in for the Hub."""

import datasets
import pytest
import yaml
from datasets.exceptions import DatasetNotFoundError

import webdataset_builder
from tests.servers import Fault, serve_hub
from tests.support import image_bytes, keys, ours, text_members, write_tar
from webdataset_builder._errors import AccessError
from webdataset_builder._storage.remote import transport

REPO = "org/repo"


@pytest.fixture
def hub(tmp_path):
    for number, name in enumerate(["train-0", "train-1", "test-0"]):
        write_tar(tmp_path / REPO / f"data/{name}.tar", text_members(4, 4 * number))
    webdataset_builder.register()
    with serve_hub(tmp_path) as server:
        yield server


def write_card(hub, **card):
    (hub.folder / REPO / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")


def labels(rows):
    return [row["cls"] for row in rows]


def test_splits_follow_the_names_of_files(hub, streaming):
    splits = datasets.load_dataset(REPO, streaming=streaming)
    found = {name: labels(rows) for name, rows in splits.items()}
    assert found == {"train": list(range(8)), "test": list(range(8, 12))}
    assert isinstance(datasets.load_dataset_builder(REPO), webdataset_builder.WebDataset)


def test_configs_and_splits_of_the_card(hub, streaming):
    held_out = [{"split": "held_out", "path": ["data/test-0.tar", "data/train-1.tar"]}]
    configs = [
        {"config_name": "small", "data_files": "data/train-0.tar", "default": True},
        {"config_name": "other", "data_files": held_out},
    ]
    write_card(hub, configs=configs)
    assert labels(datasets.load_dataset(REPO, streaming=streaming)["train"]) == [0, 1, 2, 3]
    other = datasets.load_dataset(REPO, "other", split="held_out", streaming=streaming)
    assert labels(other) == [8, 9, 10, 11, 4, 5, 6, 7]


def test_one_resolve_per_shard_for_inference_and_two_epochs(hub):
    stream = datasets.load_dataset(REPO, split="train", streaming=True)
    assert keys(stream) == keys(stream)
    paths = [request.path for request in hub.resolves()]
    assert len(paths) == len(set(paths)) == 3


@pytest.mark.parametrize(("left", "pause"), [(0, 43), (2900, 1)])
def test_a_throttled_resolve_waits_as_the_hubs_client_would(hub, monkeypatch, left, pause):
    monkeypatch.setattr(transport, "pause", (pauses := []).append)
    hub.script(Fault(429, {"RateLimit": f'"resolvers";r={left};t=42'}))
    assert len(list(datasets.load_dataset(REPO, split="train", streaming=True))) == 8
    assert pauses == [pause]


@pytest.mark.parametrize(
    "pattern",
    [
        "hf://datasets/org/repo/data/train-*.tar",
        "hf://datasets/org/repo/**/train-*.tar",
        "hf://datasets/org/repo@main/data/train-{0..1}.tar",
        "ENDPOINT/datasets/org/repo/resolve/main/data/train-{0..1}.tar",
    ],
)
def test_patterns_in_a_private_repository(hub, streaming, pattern):
    hub.token = "hf_mine"
    rows = ours(pattern.replace("ENDPOINT", hub.origin), streaming=streaming, token=hub.token)
    assert labels(rows) == list(range(8))


def test_names_that_need_quoting(hub, streaming):
    write_tar(hub.folder / REPO / "a b/é+%41#.tar", text_members(2))
    assert labels(ours("hf://datasets/org/repo/a b/*.tar", streaming=streaming)) == [0, 1]


@pytest.mark.parametrize("name", ["train-{0..1}.tar", "train-*.tar"])
@pytest.mark.parametrize("route", ["/api/", "/tree/"])
def test_load_retries_its_listings(hub, monkeypatch, name, route):
    monkeypatch.setattr(transport, "pause", lambda seconds: None)
    # For listings the Hub's client has slow retries of its own, but not for this status.
    faults = [Fault(520)] if route == "/tree/" else [Fault(503), Fault(429), Fault(0)]
    hub.faults = lambda request: faults.pop() if faults and route in request.path else None
    assert labels(ours(hub.url(f"{REPO}/data/{name}"), streaming=True)) == list(range(8))
    assert not faults
    assert len(hub.resolves()) == 2


def test_load_notices_a_new_version_of_a_shard(hub):
    url = hub.url(f"{REPO}/data/test-0.tar")
    assert len(ours(url)) == 4
    write_tar(hub.folder / REPO / "data/test-0.tar", text_members(9))
    assert len(ours(url)) == 9


@pytest.mark.parametrize("given", ["token", "environment"])
def test_a_private_repository(hub, streaming, monkeypatch, given):
    hub.token = "hf_mine"
    with pytest.raises(DatasetNotFoundError):
        datasets.load_dataset(REPO, streaming=streaming)
    with pytest.raises(AccessError, match="token"):
        ours(hub.url(f"{REPO}/data/test-0.tar"), streaming=streaming)
    options = {"token": hub.token}
    if given == "environment":
        monkeypatch.setenv("HF_TOKEN", options.pop("token"))
    assert len(list(datasets.load_dataset(REPO, streaming=streaming, **options)["train"])) == 8


def test_load_takes_the_token_of_a_download_config(hub, streaming):
    hub.token, mine = "hf_mine", {"headers": {}}
    options = {"download_config": datasets.DownloadConfig(token=hub.token), "storage_options": mine}
    assert len(list(ours(hub.url(f"{REPO}/data/test-0.tar"), streaming=streaming, **options))) == 4
    assert mine == {"headers": {}}


def test_a_card_with_what_stock_computed(hub, streaming):
    """Stock saw no PNG, took a fraction for an integer, and lost rows."""
    members = {"a.jpg": image_bytes(format="JPEG"), "a.json": b'{"n": 1}'}
    members |= {"b.png": image_bytes(), "b.json": b'{"n": 1.75}'}
    write_tar(hub.folder / REPO / "pictures.tar", members)
    features = [
        {"name": "jpg", "dtype": "image"},
        {"name": "json", "struct": [{"name": "n", "dtype": "int64"}]},
        {"name": "__key__", "dtype": "string"},
        {"name": "__url__", "dtype": "string"},
    ]
    splits = [{"name": "train", "num_examples": 1, "num_bytes": 5}]
    write_card(
        hub,
        configs=[{"config_name": "default", "data_files": "pictures.tar"}],
        dataset_info={"features": features, "splits": splits, "download_size": 1},
    )
    first, second = datasets.load_dataset(REPO, split="train", streaming=streaming)
    assert (first["jpg"].size, second["png"].size, second["json"]) == (
        (12, 8),
        (12, 8),
        {"n": 1.75},
    )


@pytest.mark.parametrize(
    "option",
    [
        {"on_error": "skip"},
        {"columns": ["txt"]},
        {"media": "reference"},
        {"index_files": "elsewhere.idx"},
        {"shuffle": 100},
        {"world_size": 2},
        {"max_member_size": 1},
        {"num_threads": "many"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_card_describes_the_format_and_nothing_else(hub, streaming, option):
    config = {"config_name": "default", "data_files": "data/train-*", "decoders": {"cls": "txt"}}
    write_card(hub, configs=[config | option])
    with pytest.warns(UserWarning, match=f"Ignored '{next(iter(option))}'"):
        rows = datasets.load_dataset(REPO, split="train", streaming=streaming)
    assert labels(rows) == list("01234567")
