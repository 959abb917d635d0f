"""Sidecars, right and wrong, on shards that are local and remote."""

import gzip
import random
import tarfile
from pathlib import Path

import pytest

from tests.index_support import entries_of, index_text, indexed_tar, link, values, write_index
from tests.servers import is_shard, serve
from tests.support import keys, ours, tar_bytes, text_members, write_tar
from webdataset_builder import ShardError

both_versions = pytest.mark.parametrize("version", ["v1.1", "v1.2"])


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def shard(request, tmp_path):
    """The address of `tmp_path / "a.tar"`."""
    if request.param == "local":
        return str(tmp_path / "a.tar")
    return request.getfixturevalue("server").url("a.tar")


@pytest.fixture
def small_parts(use_sizes):
    use_sizes(first_part=1 << 13, part=1 << 15, smallest_part=1 << 15)


def indexed(shard, **options):
    """A local index is named, since one that is only found beside its shard may go unused."""
    index = isinstance(shard, str) and Path(shard).with_suffix(".idx")
    named = {"index_files": str(index)} if index and index.exists() else {}
    return ours(shard, streaming=True, **named | options)


def stream(shard, **options):
    return values(indexed(shard, **options))


def unindexed(tmp_path, **options):
    return stream(str(tmp_path / "a.tar"), index_files=False, **options)


def clips(count, size):
    for number in range(count):
        yield f"{number:03d}.json", b'{"n": %d}' % number
        yield f"{number:03d}.mp4", bytes([number]) * size


@both_versions
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_index_changes_no_row(tmp_path, shard, small_parts, version, format):
    odd = [("d.x/" + "n" * 120 + ".txt", b"long"), ("é.txt", b""), ("é.seg.BIN", b"\0" * 512)]
    indexed_tar(tmp_path / "a.tar", [*text_members(12), *odd, *text_members(9)], version, format)
    for options in ({}, {"columns": ["txt"]}, {"case_sensitive": False}, {"mmap": True}):
        assert stream(shard, **options) == unindexed(tmp_path, **options)
    assert values(ours(shard, index_files=str(tmp_path / "a.idx"))) == unindexed(tmp_path)


@both_versions
def test_the_key_rule_outranks_the_lines_of_an_index(tmp_path, shard, version):
    names = [f"track_2.{n}.{suffix}" for n in range(3) for suffix in ("a", "b")]
    indexed_tar(tmp_path / "a.tar", [(name, b"x") for name in names], version)
    assert keys(stream(shard, key_rule="last_dot")) == ["track_2.0", "track_2.1", "track_2.2"]


def test_an_index_saved_on_windows_is_found_and_read(tmp_path, shard):
    text = index_text(entries_of(write_tar(tmp_path / "a.tar", text_members(5))))
    (tmp_path / "a.idx").write_text(text, "utf-8-sig", newline="\r\n")
    dataset = ours(shard, streaming=True)
    assert dataset.info.splits["train"].num_examples == 5
    assert values(dataset) == unindexed(tmp_path)


@both_versions
def test_lines_in_another_order_give_the_order_of_the_shard(tmp_path, shard, version):
    path = write_tar(tmp_path / "a.tar", text_members(6))
    write_index(path, version, entries_of(path)[::-1])
    assert stream(shard) == unindexed(tmp_path)


@pytest.mark.parametrize("is_listed", [False, True])
def test_members_of_no_sample_are_counted_once(tmp_path, shard, small_parts, is_listed):
    members = [m for n in range(20) for m in [*text_members(1, n), (f"NOTE{n}", b"x")]]
    lines = entries_of(write_tar(tmp_path / "a.tar", members))
    write_index(tmp_path / "a.tar", samples=lines if is_listed else lines[::2])
    with pytest.warns(UserWarning, match="Left out 20 members"):
        assert len(stream(shard)) == 20


def changed(lines, line, column, value):
    lines[line][-1][column] = value(lines[line][-1][column])
    return lines


WRONG_LINES = {
    "first sample omitted": lambda lines: lines[1:],
    "a sample omitted": lambda lines: lines[:7] + lines[8:],
    "last sample omitted": lambda lines: lines[:-1],
    "all omitted": lambda lines: [],
    "a member omitted": lambda lines: [*lines[:7], lines[7][:-1], *lines[8:]],
    "a field omitted": lambda lines: [line[1:] for line in lines],
    "a sample twice": lambda lines: [*lines, lines[3]],
    "a sample invented": lambda lines: [*lines, [[*e[:3], f"z.{e[0]}"] for e in lines[3]]],
    "an offset too high": lambda lines: changed(lines, 7, 1, lambda offset: offset + 512),
    "an offset too low": lambda lines: changed(lines, 7, 1, lambda offset: offset - 512),
    "an offset past the end": lambda lines: changed(lines, 11, 1, lambda offset: 1 << 50),
    "a size too small": lambda lines: changed(lines, 7, 2, lambda size: size - 1),
    "a size past the end": lambda lines: changed(lines, 11, 2, lambda size: 1 << 50),
}
TWELVE = list(text_members(12))
OTHER_SHARDS = {
    "appended": list(text_members(13)),
    "shortened": TWELVE[:-3],
    "emptied": [],
    "a member grew": [*TWELVE[:20], (TWELVE[20][0], b"x" * 600), *TWELVE[21:]],
    "other fields": [(name.replace(".cls", ".inx"), data) for name, data in TWELVE],
}


def rows_before_the_refusal(shard, **options):
    rows = []
    with pytest.raises(ShardError, match=r"a\.idx.* stale or wrong.*index_files=False") as raised:
        rows.extend(indexed(shard, infer_samples=1, on_error="skip", **options))
    assert raised.value.shard == shard
    return values(rows)


@both_versions
@pytest.mark.parametrize("fault", [*WRONG_LINES, *OTHER_SHARDS])
def test_a_wrong_index_is_refused_before_any_wrong_row(
    tmp_path, shard, small_parts, version, fault
):
    path = write_tar(tmp_path / "a.tar", TWELVE)
    write_index(path, version, WRONG_LINES.get(fault, list)(entries_of(path)))
    write_tar(tmp_path / "a.tar", OTHER_SHARDS.get(fault, TWELVE))
    rows = rows_before_the_refusal(shard)
    assert not rows or rows == unindexed(tmp_path)[: len(rows)]


def test_the_index_of_a_shard_with_the_same_layout_is_refused(tmp_path, shard):
    indexed_tar(tmp_path / "a.tar", text_members(5, 10))
    write_tar(tmp_path / "a.tar", text_members(5, 20))
    assert rows_before_the_refusal(shard) == []


@pytest.mark.parametrize("options", [{"media": "reference"}, {"columns": ["json"]}])
@pytest.mark.parametrize("fault", ["omitted", "clip omitted", "swapped", "resized"])
def test_a_wrong_index_is_refused_where_no_data_is_read(tmp_path, shard, options, fault):
    members = [m for m in clips(6, 300_000) if "columns" in options or m[0].endswith("mp4")]
    lines = entries_of(write_tar(tmp_path / "a.tar", members))
    if fault == "swapped":
        lines[2][-1][3], lines[3][-1][3] = lines[3][-1][3], lines[2][-1][3]
    elif fault == "resized":
        lines[3][-1][2] -= 1
    else:
        lines[3] = lines[3][:-1] if fault == "clip omitted" else []
    write_index(tmp_path / "a.tar", samples=list(filter(None, lines)))
    with pytest.raises(ShardError, match="stale or wrong"):
        list(
            ours(
                shard,
                streaming="columns" in options,
                index_files=str(tmp_path / "a.idx"),
                **options,
            )
        )


def test_an_omitted_member_is_noticed_where_its_sample_would_be_skipped(tmp_path, shard):
    fields = {"bin": bytes(300_000), "cls": b"1", "raw": bytes(300_000)}
    members = [(f"{n}.{field}", data) for n in range(5) for field, data in fields.items()]
    lines = entries_of(write_tar(tmp_path / "a.tar", members))
    del lines[2][1]
    write_index(tmp_path / "a.tar", samples=lines)
    with pytest.raises(ShardError, match="stale or wrong"):
        stream(shard, columns=["cls"], missing="skip")


def test_a_stale_index_that_is_only_found_beside_a_local_shard_changes_no_row(tmp_path):
    write_index(write_tar(tmp_path / "a.tar", TWELVE))
    shard = write_tar(tmp_path / "a.tar", OTHER_SHARDS["appended"])
    assert values(ours(shard, streaming=True)) == unindexed(tmp_path)
    assert len(ours(shard)) == 13


def test_a_malformed_sidecar_is_named(tmp_path, shard):
    indexed_tar(tmp_path / "a.tar", TWELVE)
    (tmp_path / "a.idx").write_bytes((tmp_path / "a.idx").read_bytes()[:200])
    with pytest.raises(ShardError, match=r"a\.tar.*cut short.*a\.idx"):
        stream(shard)


def test_an_index_cannot_serve_a_compressed_shard(tmp_path, shard):
    indexed_tar(tmp_path / "a.tar", TWELVE)
    (tmp_path / "a.tar").write_bytes(gzip.compress(tar_bytes(TWELVE)))
    with pytest.raises(ShardError, match=r"a\.idx.*compressed"):
        stream(shard)


@both_versions
@pytest.mark.parametrize("damage", ["payload", "header", "boundary", "unclosed", "bit", "empty"])
def test_a_damaged_shard_is_blamed_and_not_its_index(tmp_path, shard, small_parts, version, damage):
    path = Path(indexed_tar(tmp_path / "a.tar", TWELVE, version))
    data, lines = bytearray(path.read_bytes()), entries_of(path)
    offset = lines[8][1][1]
    data[offset - 500] ^= damage == "bit"
    cuts = {"payload": offset + 2, "header": offset - 9, "boundary": offset + 512, "empty": 0}
    path.write_bytes(data[: (cuts | {"unclosed": lines[-1][-1][1] + 512}).get(damage)])
    with pytest.raises(ShardError) as raised:
        stream(shard)
    assert raised.value.shard == shard
    assert "stale" not in str(raised.value)
    sound = write_tar(tmp_path / "b.tar", text_members(1, 99))
    whole = {"unclosed": 11, "empty": 0}.get(damage, 8)
    expected = [f"{number:06d}" for number in [99, *range(whole)]]
    assert keys(stream([sound, shard], on_error="skip")) == expected


@pytest.mark.parametrize("lists_links", [False, True])
@pytest.mark.parametrize("type", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_links_resolve_whether_or_not_the_index_lists_them(
    tmp_path, shard, small_parts, lists_links, type
):
    members = [*TWELVE[:20], link("000006.txt", "000001.txt", type), *TWELVE[21:]]
    lines = entries_of(write_tar(tmp_path / "a.tar", members))
    if lists_links:
        lines[6].append([*lines[1][2][:3], "000006.txt"])
    write_index(tmp_path / "a.tar", samples=lines)
    rows = stream(shard)
    assert rows[6]["txt"] == "sample 1"
    assert rows == unindexed(tmp_path)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("order", ["by field", "random"])
def test_an_unsorted_shard_regroups(tmp_path, shard, small_parts, order, mmap):
    members = sorted(text_members(40), key=lambda member: member[0][-3:])
    if order == "random":
        random.Random(0).shuffle(members)
    indexed_tar(tmp_path / "a.tar", members)
    expected = stream(write_tar(tmp_path / "sorted.tar", text_members(40)))
    dataset = ours(shard, streaming=True, mmap=mmap)
    assert dataset.info.splits["train"].num_examples == 40
    assert keys(dataset) == list(dict.fromkeys(name[:6] for name, _ in members))
    assert sorted(values(dataset), key=lambda row: row["cls"]) == expected


def test_an_unsorted_shard_regroups_despite_an_index_without_names(tmp_path, shard):
    indexed_tar(tmp_path / "a.tar", sorted(TWELVE, key=lambda m: m[0][-3:]), "v1.1")
    assert stream(shard) == stream(write_tar(tmp_path / "sorted.tar", TWELVE))


def test_a_remote_shard_in_wild_disorder_is_fetched_once(tmp_path, server, small_parts):
    members = list(text_members(200))
    random.Random(0).shuffle(members)
    indexed_tar(tmp_path / "a.tar", members)
    dataset = ours(server.url("a.tar"), streaming=True)
    server.forget()
    assert len(list(dataset)) == 200
    assert server.bytes_sent < 1.1 * (tmp_path / "a.tar").stat().st_size


@both_versions
@pytest.mark.parametrize("is_clip_first", [False, True])
def test_columns_fetch_only_their_own_bytes(tmp_path, server, version, is_clip_first):
    members = list(clips(8, 2 << 20))[:: -1 if is_clip_first else 1]
    indexed_tar(tmp_path / "a.tar", members, version)
    dataset = ours(server.url("a.tar"), streaming=True, columns=["json"])
    loaded = server.bytes_sent
    server.forget()
    assert sorted((row["__key__"], row["json"]["n"]) for row in dataset) == [
        (f"{n:03d}", n) for n in range(8)
    ]
    assert loaded + server.bytes_sent < 0.01 * (tmp_path / "a.tar").stat().st_size
    assert len(list(filter(is_shard, server.requests))) <= 8 + 2 + 8 * (version == "v1.1")


@pytest.mark.parametrize("columns", [None, ["json"]])
def test_nearby_ranges_share_a_request(tmp_path, server, columns):
    indexed_tar(tmp_path / "a.tar", clips(200, 20_000))
    dataset = ours(server.url("a.tar"), streaming=True, columns=columns).decode(False)
    server.forget()
    assert len(list(dataset)) == 200
    assert len(list(filter(is_shard, server.requests))) <= (2 if columns else 1)


@both_versions
def test_an_indexed_stream_resumes_at_every_row(tmp_path, shard, small_parts, version):
    indexed_tar(tmp_path / "a.tar", TWELVE, version)
    dataset, resumed = (ours(shard, streaming=True) for _ in range(2))
    expected = keys(dataset)
    for number, _ in enumerate(dataset, 1):
        resumed.load_state_dict(dataset.state_dict())
        assert keys(resumed) == expected[number:]


@pytest.mark.parametrize("filters", [None, [("json.n", "!=", 1)], [("__key__", "!=", "001")]])
@pytest.mark.parametrize("media", ["embed", "reference"])
def test_an_indexed_shard_that_is_cut_has_one_count(tmp_path, shard, media, filters):
    sound = indexed_tar(tmp_path / "b.tar", clips(4, 2000))
    path = Path(indexed_tar(tmp_path / "a.tar", clips(12, 2000)))
    path.write_bytes(path.read_bytes()[: entries_of(path)[6][1][1] + 9])
    options = {"media": media, "filters": filters, "on_error": "skip", "streaming": True}
    options |= {"columns": ["json", "mp4"], "world_size": 2}
    whole = [f"{n:03d}" for n in [*range(6), *range(4)] if not (filters and n == 1)]
    for _ in range(2):
        ranks = [ours([shard, sound], rank=rank, **options).decode(False) for rank in (1, 0)]
        assert [len(rank) for rank in ranks] == [len(whole) // 2] * 2
        assert [*keys(ranks[1]), *keys(ranks[0])] == whole
