"""One identity for a shard's content: what changes it, and what does not."""

import itertools
import os
from functools import partial

import datasets
import pytest

import webdataset_builder
from tests.servers import Fault, is_shard
from tests.support import image_bytes, keys, ours, tar_bytes, text_members, write_tar
from webdataset_builder import ShardError
from webdataset_builder._storage.identity import address_of, name_in_shard_cache_v1
from webdataset_builder._storage.source import Stat

SAS = "sv=2024-11-04&sr=b&sp=r&st=2026&se=2027&spr=https&skoid=1&sktid=2&skt=3&ske=4&sks=b&skv=5"
AWS = "X-Amz-Algorithm=A&X-Amz-Credential=me%2F&X-Amz-Date=1&X-Amz-Expires=9&X-Amz-Signature=f"


@pytest.mark.parametrize(
    ("url", "address"),
    [
        (f"https://h/a.tar?{AWS}", "https://h/a.tar"),
        (f"https://h/a.tar?versionId=7&{AWS}&sp=train", "https://h/a.tar?versionId=7&sp=train"),
        (f"https://h/a.tar?{AWS.replace('Amz', 'Goog')}", "https://h/a.tar"),
        ("https://h/a.tar?AWSAccessKeyId=me&Expires=1&Signature=f", "https://h/a.tar"),
        ("https://h/a.tar?Policy=p&Signature=f&Key-Pair-Id=k&v=2", "https://h/a.tar?v=2"),
        (f"https://h/a.tar?{SAS}&sig=f&snapshot=1", "https://h/a.tar?snapshot=1"),
        ("ftp://me:pass@word@h/a@1.tar", "ftp://me@h/a@1.tar"),
        ("hf://datasets/org/repo@abc/a@1.tar", "hf://datasets/org/repo/a@1.tar"),
        ("hf://datasets/org/repo@refs/pr/3/a.tar", "hf://datasets/org/repo/a.tar"),
        ("hf://org/model@refs%2Fpr%2F3/a.tar", "hf://org/model/a.tar"),
    ],
)
def test_signatures_passwords_and_revisions_are_not_of_the_address(url, address):
    assert address_of(url) == address


@pytest.mark.parametrize(
    "url",
    [
        "https://h/a.tar?sp=train",
        "https://h/a.tar?policy=strict&expires=never&sig=1&x-amz-id=2",
        "https://h:8080/a@1.tar",
        "hf://datasets/org/repo/a@1.tar",
        "hf://buckets/org/bucket/a@1.tar",
        "abfss://container@account.dfs.core.windows.net/a.tar",
        "/local/a?.tar",
    ],
)
def test_all_else_is(url):
    assert address_of(url) == url


def test_names_of_version_1_are_known_only_where_they_were_sound():
    def name(url):
        return name_in_shard_cache_v1(url, Stat(10240, '"tag"'))

    assert name("https://me:pw@host/a.tar") == (
        "6ac7ab22269d0311d10b3efef9c538b9-d4d85bff85965272-10240"
    )
    assert name(f"https://host/a.tar?{AWS}")
    assert not any(map(name, ["https://host/a.tar?sp=train", "abfss://c@a/a.tar", "gs://b/a.tar"]))


OLD, NEW = (tar_bytes(text_members(9)).replace(b"sample", word) for word in (b"sample", b"SAMPLE"))
NO_TAG = Fault(headers={"ETag": None})


def first_text(rows):
    return next(iter(rows))["txt"]


def registered(*args, **options):
    webdataset_builder.register()
    return datasets.load_dataset(*args, split="train", **options)


@pytest.mark.parametrize("name", ["000.tar", "00[0-4].tar"])
def test_a_cache_lasts_until_its_shard_is_replaced(remote, name):
    if name != "000.tar" and remote.front.url("").startswith("http"):
        pytest.skip("a web server has no listings")
    url = remote.put(OLD)[0].replace("000.tar", name)
    first = remote.load(url, streaming=False)
    remote.server.forget()
    assert remote.load(url, streaming=False).cache_files == first.cache_files
    assert remote.server.bytes_sent < len(OLD) / 10
    remote.put(NEW)
    assert first_text(remote.load(url, streaming=False)) == "SAMPLE 0"


@pytest.mark.parametrize("name", ["000.tar", "*.tar"])
@pytest.mark.parametrize("load", [ours, lambda url: registered("webdataset", data_files=url)])
def test_a_cache_of_a_bucket_follows_its_shards(hub, load, name):
    for data, text in [(OLD, "sample 0"), (NEW, "SAMPLE 0")]:
        hub.put(data)
        assert first_text(load(f"hf://buckets/org/repo/{name}")) == text


def test_a_local_shard_of_the_same_time_and_another_size_is_another(tmp_path):
    for count in (3, 30):
        os.utime(path := write_tar(tmp_path / "a.tar", text_members(count)), (1, 1))
        assert len(ours(path)) == count


def test_a_new_builder_finds_the_cache(http):
    dataset = registered("webdataset", data_files=(urls := http.put(OLD)))
    builder = partial(datasets.load_dataset_builder, "webdataset", data_files=urls)
    assert builder().info.splits["train"].num_examples == 9
    assert dataset.cache_files[0]["filename"].startswith(builder().cache_dir)
    assert builder().as_dataset("train").cache_files == dataset.cache_files


@pytest.mark.parametrize("media", ["embed", "reference"])
def test_without_a_tag_the_content_names_the_cache(http, media):
    http.server.faults = lambda request: NO_TAG
    load = partial(http.load, http.put(OLD), streaming=False, media=media)
    first = load()
    assert media == "reference" or http.server.bytes_sent < 1.5 * len(OLD)
    assert load().cache_files == first.cache_files
    http.put(NEW)
    assert first_text(load()) == "SAMPLE 0"


def test_without_tags_a_cut_archive_is_checked_too(http):
    http.server.faults = lambda request: NO_TAG
    for data, text in [(OLD, "sample 0"), (NEW, "SAMPLE 0")]:
        (http.server.folder / "a.tar.00").write_bytes(data[:9000])
        (http.server.folder / "a.tar.01").write_bytes(data[9000:])
        assert first_text(ours(http.server.url("a.tar.{00..01}"))) == text


def test_old_bytes_are_not_cached_under_a_new_tag(http):
    url, _ = http.put(NEW, OLD)
    answer = http.server.answer

    def lagging(request):
        is_old = request.method == "GET" and is_shard(request)
        return answer(request._replace(path="/org/repo/001.tar") if is_old else request)

    http.server.answer = lagging
    assert first_text(ours(url)) == "sample 0"
    http.server.answer = answer
    assert first_text(ours(url)) == "SAMPLE 0"


COUNTED = {"streaming": True, "shuffle": 5, "infer_samples": 1, "filters": [("cls", ">", 2)]}


@pytest.mark.parametrize("options", [COUNTED, {}], ids=["indexes and verdicts", "cache"])
def test_a_new_signature_costs_no_download(http, options):
    urls = http.put(*[OLD] * 4)
    for signature in ("old", "new"):
        http.server.forget()
        assert len(ours([f"{url}?X-Amz-Signature={signature}" for url in urls], **options)) > 20
        fetched = {r.path for r in http.server.requests if r.method == "GET"}
        assert len(fetched) == (4 if signature == "old" else bool(options))  # Inference reads one.


@pytest.mark.parametrize("options", [COUNTED, {}], ids=["indexes and verdicts", "cache"])
def test_a_commit_to_the_readme_costs_no_download(hub, options):
    hub.put(*[OLD] * 4)
    first = registered("org/repo", **options)
    count = len(first)
    (hub.front.folder / "org/repo/README.md").write_text("# A title")
    hub.server.forget()
    assert len(second := registered("org/repo", **options)) == count
    assert len({request.path for request in hub.server.requests}) == bool(options)
    assert options or first.cache_files == second.cache_files


def test_the_features_of_a_card_name_the_cache(hub):
    hub.put(OLD)
    for kind in ("int64", "float64"):
        card = f"---\ndataset_info:\n  features:\n  - name: cls\n    dtype: {kind}\n---\n"
        (hub.front.folder / "org/repo/README.md").write_text(card)
        assert registered("org/repo").features["cls"].dtype == kind


def test_without_a_tag_no_index_or_verdict_outlasts_its_load(http):
    http.server.faults = lambda request: NO_TAG
    options = {"shuffle": 5, "filters": [("__key__", "<", "000005")]}
    assert len(http.load(http.put(OLD), **options)) == 5
    stream = http.load(http.put(tar_bytes(text_members(9, start=3))), **options)
    assert (len(stream), sorted(keys(stream))) == (2, ["000003", "000004"])


def side(score):
    return "".join(f'{{"__key__": "{n:06d}", "score": {score}}}\n' for n in range(9))


@pytest.mark.parametrize("change", ["query", "edit"])
def test_side_files_are_told_apart(http, streaming, change):
    urls, folder, answer = http.put(OLD), http.server.folder, http.server.answer
    same_tag = Fault(headers={"ETag": '"same"'})
    http.server.faults = lambda r: None if is_shard(r) else NO_TAG if change == "edit" else same_tag
    http.server.answer = lambda r: answer(r._replace(path=r.query[5:]) if r.query else r)
    for score in (1, 2):
        name = f"{score}.jsonl" if change == "query" else "side.jsonl"
        (folder / name).write_text(side(score))
        join = http.server.url("side.jsonl") + (f"?file={name}" if change == "query" else "")
        options = {"streaming": streaming, "shuffle": 5 * streaming, "join": join}
        assert {row["score"] for row in http.load(urls, **options)} == {score}
        assert len(http.load(urls, **options, filters=[("score", "==", 2)])) == 9 * (score == 2)


def test_rows_name_the_url_of_their_shard(remote, streaming):
    urls = remote.put(OLD, NEW)
    assert [row["__url__"] for row in remote.load(urls, streaming=streaming)][::9] == urls


def test_a_state_does_not_resume_on_a_changed_shard_where_tags_move(http):
    numbers = itertools.count()
    http.server.faults = lambda request: Fault(headers={"ETag": f'"{next(numbers)}"'})
    stream = http.load(http.put(OLD))
    assert len(list(itertools.islice(stream, 4))) == 4
    resumed = http.load(http.put(tar_bytes(text_members(20))))
    with pytest.raises(ShardError, match="changed since the state was saved"):
        resumed.load_state_dict(stream.state_dict())
        next(iter(resumed))


def test_references_tell_shards_apart_by_their_queries(http):
    shards = [tar_bytes({"a.png": image_bytes(size=(width, 8))}) for width in (5, 6)]
    url, answer = http.put(*shards)[0], http.server.answer
    http.server.answer = lambda r: answer(r._replace(path=f"/org/repo/{r.query[-3:]}.tar"))
    dataset = ours([f"{url}?key=s3cr3t&part=00{number}" for number in (0, 1)], media="reference")
    assert [row["png"].width for row in dataset] == [5, 6]
    assert "s3cr3t" not in repr(dataset.data.to_pylist())
