"""Shards as people make them."""

import bz2
import gzip
import io
import lzma
import shutil
import subprocess
import tarfile
import warnings
import zipfile

import datasets
import lz4.frame
import pytest

import webdataset_builder
from tests.reader.routes import route, without_url  # noqa: F401
from tests.support import image_bytes, keys, ours, stock, tar_bytes, text_members, write_tar
from webdataset_builder import WebDatasetError
from webdataset_builder._storage.compression import zstd

# ruff: noqa: F811

needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]),
    reason="needs GNU tar",
)


def text_rows(count, start=0):
    return [
        {"cls": n, "json": {"half": n / 2, "tags": ["a"]}, "txt": f"sample {n}"}
        | {"__key__": f"{n:06d}"}
        for n in range(start, start + count)
    ]


def entry(name, type, linkname=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, linkname
    return info


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return out.getvalue()


def gnu_tar(folder, *arguments):
    return subprocess.check_output(["tar", "-cf", "-", *arguments], cwd=folder)


def test_every_dialect_gives_the_same_rows(route):
    inner = tar_bytes(text_members(20), tarfile.USTAR_FORMAT)
    names = ["plain", "d" * 90 + "/" + "n" * 90, "größe/猫"]
    members = [m for name in names for m in ((f"{name}.tar", inner), (f"{name}.txt", b"x"))]
    dialects = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    rows = route.rows(*(tar_bytes(members, dialect) for dialect in dialects))
    assert rows == [{"tar": inner, "txt": "x", "__key__": name} for name in names] * 3


@needs_gnu_tar
def test_what_gnu_tar_writes(route, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    for name, data in text_members(30):
        (folder / name).write_bytes(data)
    dialects = ["v7", "oldgnu", "gnu", "ustar", "posix"]
    rows = route.rows(*(gnu_tar(folder, f"--format={d}", "--sort=name", ".") for d in dialects))
    assert rows == [row | {"__key__": "./" + row["__key__"]} for row in text_rows(30)] * 5


@needs_gnu_tar
@pytest.mark.parametrize("dialect", ["--format=gnu", "--sparse-version=0.0", "--format=posix"])
def test_a_sparse_member_is_refused_by_name(route, tmp_path, dialect):
    with open(tmp_path / "b.bin", "wb") as file:
        for island in range(30):  # More than the header's own map holds.
            file.seek(island << 16)
            file.write(b"data")
    (tmp_path / "a.bin").write_bytes(b"a")
    (tmp_path / "c.bin").write_bytes(b"c")
    options = ["--format=posix", dialect, "-S", "--hole-detection=raw"]
    shard = gnu_tar(tmp_path, *options, "a.bin", "b.bin", "c.bin")
    with pytest.raises(WebDatasetError, match=r"member 'b\.bin'.*sparse"):
        route.rows(shard)
    assert route.column("bin", shard, on_error="skip") == [b"a", b"c"]


def test_folders_and_macos_clutter_pass_in_silence_as_in_stock(route, tmp_path):
    members = [entry("./d", tarfile.DIRTYPE), ("./d/.DS_Store", b"?")]
    for key in "ab":
        members += [(f"./d/._{key}.txt", b"?"), (f"./d/{key}.txt", b"x")]
        members += [(f"__MACOSX/d/._{key}.cls", b"?"), (f"./d/{key}.cls", b"1")]
    with warnings.catch_warnings(action="error", category=UserWarning):
        rows = route.rows(members)
    assert rows == list(map(without_url, stock(write_tar(tmp_path / "stock.tar", members))))
    assert keys(rows) == ["./d/a", "./d/b"]


def test_members_of_no_sample_are_counted_in_one_warning(route):
    members = [("__a.txt", b""), *text_members(150), ("LICENSE", b""), ("d/.hidden.txt", b"")]
    with pytest.warns(UserWarning, match="Left out 6 members") as caught:
        assert route.rows(members, members) == text_rows(150) * 2
    assert sum("Left out" in str(warning.message) for warning in caught) == 1


def in_two_streams(compress):
    return lambda data: compress(data[:70_001]) + compress(data[70_001:])


@pytest.mark.parametrize("scheme", ["", "oneway://"])
def test_every_compression_under_any_name(tmp_path, streaming, scheme):
    compressors = [gzip.compress, bz2.compress, zstd.compress, lz4.frame.compress]
    compressors += [lambda data: lzma.compress(data, preset=0)]
    data = tar_bytes(text_members(50))
    shards = [way(data) for c in compressors for way in (c, in_two_streams(c))]
    shards += [zipped(text_members(50)), zipped(sorted(text_members(50), key=lambda m: m[0][7:]))]
    for number, shard in enumerate(shards):
        (tmp_path / f"{number}.data").write_bytes(shard)
    urls = [f"{scheme}{tmp_path}/{number}.data" for number in range(len(shards))]
    assert list(map(without_url, ours(urls, streaming=streaming))) == text_rows(50) * len(shards)


def test_a_member_name_that_starts_like_compressed_data(route):
    assert keys(route.rows(tar_bytes({"BZh91.txt": b"x"}, tarfile.USTAR_FORMAT))) == ["BZh91"]


def test_joined_tars(route):
    first, *others = (tar_bytes(text_members(60, start)) for start in (0, 60, 120))
    shard = b"".join([first[: 180 * 2048 + 1024], *others])  # Not all writers pad to a record.
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert route.rows(shard) == text_rows(180)


def test_samples_of_many_sizes_across_parts(route):
    sizes = [0, 1, 511, 512, 70_000, 3, 300_000, 1_200_000, 65_024, 5] * 3
    rows = [
        {"a": bytes([n]) * size, "b": bytes([n + 1]) * sizes[n - 3], "__key__": str(n)}
        for n, size in enumerate(sizes)
    ]
    members = [(f"{row['__key__']}.{field}", row[field]) for row in rows for field in "ab"]
    assert route.rows(members) == rows
    assert route.column("b", members, columns=["b"]) == [row["b"] for row in rows]


@pytest.mark.parametrize("count", [3, 200])
def test_unsorted_members_regroup_or_are_refused(route, count):
    members = sorted(text_members(count), key=lambda member: member[0][7:])
    if route.is_sequential:
        with pytest.raises(WebDatasetError, match=r"shard-0.*key '000000'.*not sorted.*convert"):
            route.rows(members)
    else:
        assert route.rows(members) == text_rows(count)


def test_a_key_that_returns_with_the_same_field_is_a_new_row(route):
    assert route.rows([*text_members(100), *text_members(100)]) == text_rows(100) * 2


def test_links_give_their_targets_bytes(route):
    members = [
        entry("d/forward.txt", tarfile.SYMTYPE, "../last.txt"),
        *text_members(100),
        entry("hard.txt", tarfile.LNKTYPE, "./000003.txt"),
        entry("chain.txt", tarfile.SYMTYPE, "hard.txt"),
        ("last.txt", b"last"),
    ]
    texts = [row["txt"] for row in text_rows(100)]
    assert route.column("txt", members) == ["last", *texts, "sample 3", "sample 3", "last"]
    assert route.column("txt", members[1:]) == [*texts, "sample 3", "sample 3", "last"]


def test_links_never_leave_the_shard(route, tmp_path):
    (tmp_path / "outside.txt").write_text("outside")
    targets = ["outside.txt", str(tmp_path / "outside.txt"), "../outside.txt", "3.txt", ""]
    members = [entry(f"{n}.txt", tarfile.SYMTYPE, target) for n, target in enumerate(targets)]
    members += [entry("5.txt", tarfile.LNKTYPE, "outside.txt"), ("6.txt", b"inside")]
    with pytest.raises(WebDatasetError, match=r"member '0\.txt'.*link to 'outside\.txt'"):
        route.rows(members)
    assert route.column("txt", members, on_error="skip") == ["inside"]


def test_a_link_to_a_member_that_is_cut(route):
    members = [entry("a.txt", tarfile.SYMTYPE, "c.txt"), ("b.txt", b"b"), ("c.txt", b"c" * 9000)]
    assert route.column("txt", tar_bytes(members)[:9000], on_error="skip") == ["b"]


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_name_that_is_not_utf8_is_escaped_reversibly(route, dialect):
    raw = b"caf\xe9\\x"
    name = raw.decode(errors="surrogateescape")
    (row,) = route.rows(tar_bytes({f"{name}.txt": b"x", f"{name}.png": image_bytes()}, dialect))
    assert row["__key__"] == r"caf\xe9\\x"
    assert row["__key__"].encode().decode("unicode_escape").encode("latin-1") == raw


def test_key_rules(route):
    dotted = [(f"track 2.{n}.{field}", b"1") for n in range(2) for field in ("cls", "txt")]
    assert route.rows(dotted, key_rule="last_dot") == [
        {"cls": 1, "txt": "1", "__key__": f"track 2.{n}"} for n in range(2)
    ]
    folders = [(f"s{n}/{name}", b"1") for n in range(2) for name in ("label.cls", "meta.json")]
    assert route.rows(folders, key_rule="directory") == [
        {"label.cls": 1, "meta.json": 1, "__key__": f"s{n}"} for n in range(2)
    ]
    with pytest.raises(WebDatasetError, match="key_rule='directory'"):
        route.load(folders)


def test_parallel_folders_pair_up_by_stem(route):
    members = [(f"train/{f}s/{n}.{f}", b"%d" % n) for n in range(2) for f in ("cls", "txt")]
    assert route.rows(members, key_rule="stem") == [
        {"clss.cls": n, "txts.txt": str(n), "__key__": f"train/{n}"} for n in range(2)
    ]
    with pytest.raises(WebDatasetError, match="key_rule='stem'"):
        route.load(members)
    classes = [(f"{name}/1.txt", b"x") for name in ("cat", "dog")] + [("dog/1.cls", b"1")]
    assert keys(route.rows(classes)) == ["cat/1", "dog/1"]


def test_parallel_folders_are_noticed_when_one_fills_the_first_samples(tmp_path, streaming):
    members = [(f"{f}s/{n}.{f}", b"1") for f in ("cls", "txt") for n in range(1500)]
    shard = write_tar(tmp_path / "a.tar", members, tarfile.USTAR_FORMAT)
    with pytest.raises(WebDatasetError, match="key_rule='stem'"):
        ours(shard, streaming=streaming)
    rows = ours(shard, streaming=streaming, key_rule="stem")
    assert [(row["clss.cls"], row["txts.txt"]) for row in rows] == [(1, "1")] * 1500


def test_single_members_of_one_kind_are_a_dataset(route):
    members = {"README.md": b"hi", "a.png": image_bytes(), "b.jpg": image_bytes(format="JPEG")}
    assert keys(route.rows(members)) == ["README", "a", "b"]
    rows = route.rows({"a.txt": b"a", "all.csv": b""}, columns=["txt"], missing="skip")
    assert rows == [{"txt": "a", "__key__": "a"}]


def test_fields_are_the_union(route):
    members = {"README.md": b"hi", "a.1.txt": b"x", "a.cls": b"1", "b.1.txt": b"y", "b.2.txt": b"z"}
    assert route.rows(members) == [
        {"md": b"hi", "1.txt": None, "cls": None, "2.txt": None, "__key__": "README"},
        {"md": None, "1.txt": "x", "cls": 1, "2.txt": None, "__key__": "a"},
        {"md": None, "1.txt": "y", "cls": None, "2.txt": "z", "__key__": "b"},
    ]


def test_columns_and_missing(route):
    members = [m for m in text_members(150) if not m[0].endswith("7.txt")]
    members += [("z.json", b"never decoded"), ("z.text", b"first"), ("z.txt", b"second")]
    columns = {"caption": "txt;text"}
    texts = [None if n % 10 == 7 else f"sample {n}" for n in range(150)] + ["first"]
    assert route.column("caption", members, columns=columns) == texts
    present = route.column("caption", members, columns=columns, missing="skip")
    assert present == list(filter(None, texts))
    with pytest.raises(WebDatasetError, match=r"key '000007'.*'caption'"):
        route.rows(members, columns=columns, missing="raise")


def test_empty_tars_give_no_rows(route):
    assert route.rows([], text_members(3), [], text_members(2, 3), []) == text_rows(5)


def test_sidecars_are_not_shards(tmp_path, streaming):
    for number in range(2):
        write_tar(tmp_path / f"0000{number}.tar", text_members(2, 2 * number))
        for sidecar in (".tar.idx", "_stats.json", ".parquet"):
            (tmp_path / f"0000{number}{sidecar}").write_bytes(b"{}")
    (tmp_path / "other.idx").write_text("v1.2 1\ntxt 512 1 a.txt\n")
    webdataset_builder.register()
    rows = datasets.load_dataset(
        "webdataset", data_dir=str(tmp_path), split="train", streaming=streaming
    )
    assert list(map(without_url, rows)) == text_rows(4)
