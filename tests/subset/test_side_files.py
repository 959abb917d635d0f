"""Side files as people save them, and how they are held by threads and workers."""

# ruff: noqa: F811

import gzip
import json
import multiprocessing
import pickle
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reader.routes import cached, mode, stream  # noqa: F401
from tests.servers import serve
from tests.support import keys, ours, sound_bytes, write_tar
from webdataset_builder import SchemaError, ShardError
from webdataset_builder._columns import side as side_module
from webdataset_builder._columns.side import Side
from webdataset_builder._hf.config import access_with
from webdataset_builder._storage.storage import Storage
from webdataset_builder._subset import side_files, side_formats

MEMBERS = {"0001.txt": b"", "1.txt": b"", "2.txt": b""}
ROWS = [{"key": "1", "text": 'é, "b" ]\n{', "n": 0.5}, {"key": "0001", "text": "[1]", "n": 2}]
CSV = 'key,text,n\r\n1,"é, ""b"" ]\n{",0.5\r\n0001,[1],2\r\n'
FILES = {
    "a.csv": CSV,
    "a.csv.gz": "\ufeff[Captions]\n\n"
    + CSV.replace('",', '";').replace(",", ";").replace("é;", "é,"),
    "a.tsv": CSV.replace(",", "\t").replace("é\t", "é,"),
    "a.txt": CSV.replace("\r\n", "\r"),
    "a.json": json.dumps(ROWS),
    "a.json.gz": "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False) + "\r\n",
    "a.jsonl": "\n".join(map(json.dumps, ROWS)),
}


def saved(path, text):
    data = text if isinstance(text, bytes) else text.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts text at random places, and parses a few records at a time."""
    whole, rng = side_formats._pieces, random.Random(0)

    def pieces(source):
        data, at = b"".join(whole(source)), 0
        while at < len(data):
            yield data[at : (at := at + rng.randint(1, 40))]

    monkeypatch.setattr(side_formats, "_pieces", pieces)
    monkeypatch.setattr(side_formats, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(side_module, "FEWEST_CHUNK_ROWS", 7)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(mode, tmp_path, name):
    rows = mode.rows(MEMBERS, join=saved(tmp_path / name, FILES[name]))
    assert [(row["text"], row["n"]) for row in rows] == [
        ("[1]", 2),
        (ROWS[0]["text"], 0.5),
        (None, None),
    ]


@pytest.mark.parametrize("is_array", [False, True])
def test_json_is_exact_wherever_it_is_cut(stream, tmp_path, small_pieces, is_array):
    rows = [{"key": str(n), "any": n, "text": "é😀\\" * (n % 5), "flag": False} for n in range(300)]
    rows[150]["any"], rows[200]["any"], rows[299]["late"] = 0.5, "a word", -1e-07
    text = json.dumps(rows) if is_array else "\r\n".join(map(json.dumps, rows))
    members = {f"{n}.txt": b"" for n in range(300)}
    found = stream.rows(members, join=saved(tmp_path / "a.json", text))
    due = [{"txt": "", **row, "late": row.get("late"), "__key__": row["key"]} for row in rows]
    assert repr(found) == repr([{n: v for n, v in row.items() if n != "key"} for row in due])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,text\n1,a", r"header with the column '__key__' or 'key' \(join_on names"),
        ("a.csv", CSV.encode("utf-16"), "line 1 is not UTF-8 text. Save it as CSV UTF-8"),
        ("a.xlsx", b"PK\x03\x04", "is a spreadsheet. Save it as CSV"),
        ("a.json", json.dumps(ROWS, indent=1).replace("2", "2,"), "line 11 of this side file"),
        ("a.json", json.dumps(ROWS)[:-1], "array of this side file is cut short"),
        ("a.json", json.dumps(ROWS)[:-9], "line 1 of this side file"),
        ("a.json", '[\n"a caption"]', "line 2 .* no object"),
        ("a.json", json.dumps({"1": "a"}, indent=1), "line 1 .* one JSON object for each sample"),
        ("a.jsonl", '{"key": "1"}\n\n' * 200 + "key", "line 401 of this side file"),
        ("a.jsonl", gzip.compress(FILES["a.jsonl"].encode())[:-12], "gzip data is cut short"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_read_is_named(stream, tmp_path, small_pieces, name, text, message):
    with pytest.raises(ShardError, match=f"{name}'.*{message}"):
        stream.load(MEMBERS, join=saved(tmp_path / name, text), on_error="skip")


@pytest.mark.parametrize("second", ["a-sub1.flac", "a.flac"])
def test_segments_of_a_recording_are_refused(stream, tmp_path, second):
    def load(members, offset):
        rows = [("a.flac", 0), (second, offset)]
        lines = [{"audio_filepath": n, "offset": at, "duration": 0.05} for n, at in rows]
        manifest = saved(tmp_path / "manifest.json", "\n".join(map(json.dumps, lines)))
        sounds = dict.fromkeys(members, sound_bytes())
        return stream.load(sounds, join=manifest, join_on="audio_filepath").remove_columns("flac")

    with pytest.raises(SchemaError, match=r"manifest\.json' has .* segments are not supported"):
        load(["a.flac"], 0.05)
    if second != "a.flac":  # These segments have been cut already.
        assert keys(load(["a.flac", second], 0)) == ["a", "a-sub1"]


def test_threads_read_each_file_once_and_get_its_rows(tmp_path, monkeypatch):
    urls = [str(tmp_path / f"{number}.parquet") for number in range(40)]
    for number, url in enumerate(urls):
        pq.write_table(pa.table({"key": [f"k{number}"], "n": [number], "other": [0]}), url)
    reads, read_side = Counter(), side_files.read_side

    def counting(source, *arguments):
        reads[source.url] += 1
        return read_side(source, *arguments)

    class Tars:
        table = None

    def work(seed):
        lookup, _ = files.directory(frozenset("n"))
        for number in random.Random(seed).sample(range(40), 40):
            columns = frozenset("n" * (number % 2))
            assert files.side(urls[number], columns, False).values("n", np.zeros(1, int)) == [
                number
            ]
            assert own.side(urls[number], None, True).keys.to_pylist() == [b"k%d" % number]
        return lookup

    storage, interval = Storage(access_with(None, None)), sys.getswitchinterval()
    files, own = (side_files.SideFiles(urls, None, storage, Tars, p) for p in ([], urls[:2]))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            monkeypatch.setattr(side_files, "read_side", counting)
            lookups = set(pool.map(lambda _: files.directory(frozenset("n")).lookup, range(8)))
            assert list(reads.values()) == [1] * 40
            assert set(pool.map(work, range(8))) == lookups and len(lookups) == 1
    finally:
        sys.setswitchinterval(interval)


def read_in_worker(streams, results):
    results.put([[row["n"] for row in stream] for stream in streams])


def test_forked_workers_read_no_side_file_again(tmp_path):
    url = write_tar(tmp_path / "a.tar", {f"{n}.txt": b"" for n in range(6)})
    for rank in range(3):
        table = pa.table({"key": [str(rank), str(rank + 3)], "n": [rank, rank + 3]})
        pq.write_table(table, tmp_path / f"{rank}.parquet")
    context, options = multiprocessing.get_context("fork"), {"streaming": True, "infer_samples": 1}
    with serve(tmp_path) as server:
        options |= {"filters": [("n", "<", 4)], "shuffle": 2}
        streams = [
            ours(url, join=server.url(n), **options) for n in ("0.parquet", "{0..2}.parquet")
        ]
        server.forget()
        context.Process(target=read_in_worker, args=(streams, results := context.Queue())).start()
        assert list(map(sorted, results.get(timeout=60))) == [[0, 3], [0, 1, 2, 3]]
        assert not [request for request in server.requests if request.method == "GET"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_spawned_worker_maps_a_large_table(tmp_path):
    count = 1 << 20
    table = pa.table({"key": pa.array(np.arange(count)).cast(pa.string()), "n": np.arange(count)})
    side = Side(table, None)
    assert side.lookup.rows_of(pa.array([b"77"], pa.large_binary())) == [77]
    # The code is text, so that the worker need not import the tests.
    code = """if True:
        import pyarrow as pa
        [row] = side.lookup.rows_of(pa.array([b"77"], pa.large_binary()))
        address = side.table["n"].chunk(0).buffers()[1].address
        for line in open("/proc/self/maps"):
            start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < stop:
                open(path, "w").write(f"{side.table['n'][row]} {line.split()[1]}")
    """
    names = {"side": side, "path": str(tmp_path / "seen")}
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=(code, names))
    worker.start()
    worker.join()
    assert Path(names["path"]).read_text() == "77 rw-s"
    assert pickle.loads(pickle.dumps(side)).table == table == side.table
