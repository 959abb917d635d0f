"""Users' programs, written in public names alone. The releases ran them, and today's code does.

A program that a release has run must stay as it is. `fixtures/make_released.py` runs new ones.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
from datasets.distributed import split_dataset_by_node

import webdataset_builder
from tests.released.site import BASES, SHARDS, STORED

TEXT, OTHER, FLAWED = "text-{0..4}.tar", "other-{0..4}.tar", "flawed-{0..4}.tar"
TINY, MEDIA, LARGE = "tiny-{00..79}.tar", "media-{0..1}.tar", "large-{0..3}.tar"
PACKED = "packed-{0..1}.tar.gz"
SIDES = f"{SHARDS}/sides/text-*.parquet"
SKIP = {"on_error": "skip"}
SUBSETS = {
    "filters": {"filters": [("cls", ">", 9), ("json.half", "<", 70)]},
    "keys": {"filters": [("__key__", "not in", [f"{n:06d}" for n in range(0, 152, 3)])]},
    "expression": {"filters": pc.field("json", "half") * 2 > 30},
    "join": {"join": SIDES, "missing": "skip"},
    "filter on a join": {"join": SIDES, "filters": [("score", ">", 0.3)]},
    "one table": {"join": f"{SHARDS}/sides/all.jsonl", "filters": [("score", "<", 0.6)]},
}


def load(pattern, host="local", folder="scratch", **options):
    """`folder` is the one of `STORED` that serves as the cache."""
    options = {"split": "train", "cache_dir": str(STORED / folder), **options}
    return webdataset_builder.load(f"{BASES[host]}/{pattern}", **options)


def load_folder(path, folder="scratch", **options):
    webdataset_builder.register()
    try:
        return datasets.load_dataset(str(path), cache_dir=str(STORED / folder), **options)
    finally:
        webdataset_builder.unregister()


def digest(value):
    """Short text that differs if a value, its type or the order of its columns does."""
    if hasattr(value, "get_all_samples") or (isinstance(value, dict) and "array" in value):
        return f"sound {value['sampling_rate']} {digest(value['array'].tobytes())}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {digest(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(digest, value)) + "]"
    if isinstance(value, bytes):
        return f"{len(value)} bytes {zlib.crc32(value):x}"
    if isinstance(value, pa.Table):
        return "table " + digest(value.to_pydict())
    if isinstance(value, PIL.Image.Image):
        return f"image {value.mode} {value.size} {digest(value.tobytes())}"
    if isinstance(value, np.ndarray):
        return f"array {value.dtype} {digest(value.tolist())}"
    return repr(value)


def contents(dataset):
    return {"features": dataset.features.to_dict(), "rows": [digest(row) for row in dataset]}


# Caches


def doubled(row):
    return {"double": 2 * row["cls"]}


def _cache(pattern, host="local", **options):
    return host, lambda folder: load(pattern, host, folder, **options)


_DECLARED = datasets.Features(
    cls=datasets.Value("int32"),
    png=datasets.Image(),
    __key__=datasets.Value("string"),
    __url__=datasets.Value("string"),
)

CACHES = {
    "default": _cache(MEDIA),
    "compressed": _cache(PACKED),
    "features": _cache(MEDIA, features=_DECLARED),
    "columns": _cache(MEDIA, columns=["txt", "png"]),
    "alternatives": _cache(MEDIA, columns={"image": "jpg;png", "label": "cls"}),
    "missing": _cache(MEDIA, missing="skip"),
    "case_sensitive": _cache(MEDIA, case_sensitive=False),
    "decoders": _cache(MEDIA, decoders={"Raw": "uint16", "cls": "txt", "json": "bytes"}),
    "key_rule": _cache("folders.tar", key_rule="directory"),
    "on_error": _cache(FLAWED, on_error="skip"),
    "max_member_size": _cache(TEXT, on_error="skip", max_member_size=28),
    "references": _cache(MEDIA, media="reference"),
    "mapped": ("local", lambda folder: load(TEXT, folder=folder).map(doubled)),
    "folder": ("local", lambda folder: load_folder(SHARDS / "repo", folder, split="test")),
    "remote": _cache(MEDIA, "http"),
    "remote, compressed": _cache(PACKED, "http"),
    "remote, columns": _cache(MEDIA, "http", columns=["txt", "png"]),
    "remote, references": _cache(MEDIA, "http", media="reference"),
    "hub": _cache(MEDIA, "hub"),
    "hub, references": _cache(MEDIA, "hub", media="reference"),
    "lifted": _cache(MEDIA, columns={"score": "json.score", "all": "*png"}),
    **{name: _cache(TEXT, **options) for name, options in SUBSETS.items()},
}

# What is kept to count samples


def _counted(pattern, host, **options):
    options |= {"streaming": True, "shuffle": 20, "infer_samples": 5}
    return host, lambda folder: load(pattern, host, folder, **options)


INDEXES = {
    **{host: _counted(TEXT, host) for host in BASES},
    "compressed": _counted("uneven-{0..1}.tar.gz", "local"),
}
VERDICTS = {
    **{name: _counted(TEXT, "local", **options) for name, options in SUBSETS.items()},
    "remote filter": _counted(TEXT, "http", **SUBSETS["filters"]),
    "indexed filter": _counted("indexed/{0..4}.tar", "http", **SUBSETS["filters"]),
    "hub filter": _counted(TEXT, "hub", **SUBSETS["filters"]),
}


def through_shard_cache(pattern, host, folder, **options):
    return load(pattern, host, streaming=True, shard_cache=str(STORED / folder), **options)


SHARD_CACHES = {
    "whole": (TEXT, "http"),
    "whole, compressed": (PACKED, "http"),
    "whole, hub": (TEXT, "hub"),
}

# What is saved and written

SAVED = {
    "default": lambda: load(MEDIA),
    "references": lambda: load(MEDIA, media="reference"),
    "skipping": lambda: load("corrupt.tar", **SKIP),
}


def _labelled():
    label = datasets.ClassLabel(names=[f"class {number}" for number in range(24)])
    return load(MEDIA, columns=["cls", "json", "npy", "png", "flac"]).cast_column("cls", label)


def splits_of(path):
    """A stream knows its number of rows only from the card, the counts or the indexes."""
    cached, streams = load_folder(path), load_folder(path, streaming=True)
    return {
        split: [contents(cached[split]), contents(rows), rows.info.splits[split].num_examples]
        for split, rows in streams.items()
    }


def _convert(*arguments):
    return lambda command, path: command(["convert", *arguments, "--output", str(path)])


WRITTEN = {
    "convert": _convert(f"{SHARDS}/{PACKED}"),
    "write": lambda _, path: webdataset_builder.write(
        {"train": _labelled(), "test": _labelled().select(range(5))},
        path,
        shard_size="50kB",
        shuffle=True,
    ),
}


# Streams

# States are taken after these numbers of rows. The last three that a stream reaches are kept.
STOPS = (1, 13, 70, 450, 1000, 4100)
ENDLESS_ROWS = 500


@dataclass(frozen=True)
class Stream:
    pattern: str
    options: dict = field(default_factory=dict)
    steps: Callable = lambda ds: ds
    host: str = "local"
    epoch: int = 0
    join: Callable | None = None
    """Takes a list of this stream and one of other shards, before `steps`."""
    batch_size: int | None = None
    """Reads with `iter(batch_size)`."""
    workers: int | None = None
    """Reads with a `StatefulDataLoader`."""

    def open(self, **more):
        """The object that has the state."""
        ds = load(self.pattern, self.host, streaming=True, **self.options | more)
        if self.join:
            ds = self.join([ds, load(OTHER, streaming=True, **self.options)])
        ds = self.steps(ds)
        ds.set_epoch(self.epoch)
        if self.workers is None:
            return ds
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(ds, batch_size=4, num_workers=self.workers, collate_fn=list)

    def rows(self, opened, most=None):
        rows = opened.iter(self.batch_size) if self.batch_size else opened
        is_endless = self.options.get("repeat")
        return map(brief, islice(rows, most or (ENDLESS_ROWS if is_endless else None)))


def brief(row):
    """The keys in a row or a batch, and then a checksum that is short enough to be committed."""
    text = digest(row)
    checksum = f"{zlib.crc32(text.encode()):08x}"[:2]
    return " ".join([*re.findall(r"__key__: '(\d+)'", text), checksum])


def _mapped(ds):
    return ds.map(doubled)


def _batch_mapped(ds):
    return ds.map(
        lambda rows: {"sum": [sum(rows["cls"])] * len(rows["cls"])}, batched=True, batch_size=9
    )


def _filtered(ds):
    return ds.filter(lambda row: row["cls"] % 3)


def _filtered_by_column(ds):
    return ds.filter(lambda number: number % 3, input_columns="cls")


def _weighted(streams):
    return datasets.interleave_datasets(streams, probabilities=[0.7, 0.3], seed=1)


SHUFFLED, RANKED = {"shuffle": 25, "seed": 7}, {"rank": 1, "world_size": 3}
# Windows of 72 MB, which are handed out in three steps.
WIDE = {"shuffle": 600, "seed": 2}

STEPS = {
    "map": _mapped,
    "batched map": _batch_mapped,
    "filter": _filtered,
    "filter by column": _filtered_by_column,
    "rename and remove": lambda ds: ds.rename_column("txt", "text").remove_columns("json"),
    "select": lambda ds: ds.select_columns(["cls"]),
    "cast": lambda ds: ds.cast_column("cls", datasets.Value("float32")),
    "skip and take": lambda ds: ds.skip(9).take(100),
    "batch": lambda ds: ds.batch(5),
    "numpy": lambda ds: ds.with_format("numpy"),
    "arrow": lambda ds: ds.with_format("arrow"),
    "numpy map": lambda ds: _mapped(ds.with_format("numpy")),
    "chain": lambda ds: _batch_mapped(_filtered(_mapped(ds))).remove_columns("txt"),
    "node of five": lambda ds: split_dataset_by_node(ds, 3, 5),
    "node of two": lambda ds: split_dataset_by_node(ds, 1, 2),
    "shard": lambda ds: ds.shard(2, 1),
}
STEPS_AFTER_SHUFFLE = (
    "filter by column",
    "skip and take",
    "batch",
    "chain",
    "node of two",
    "shard",
)
JOINS = {
    "interleave": datasets.interleave_datasets,
    "weighted interleave": _weighted,
    "concatenate": datasets.concatenate_datasets,
}

STREAMS = {
    "plain": Stream(TEXT),
    "plain, later epoch": Stream(TEXT, epoch=3),
    "media": Stream(MEDIA),
    "references": Stream(MEDIA, {"media": "reference"}),
    "columns": Stream(TEXT, {"columns": {"label": "cls", "text": "text;txt"}}),
    "no mmap": Stream("large-0.tar", {"mmap": False, "num_threads": 1}),
    "tiny": Stream(TINY),
    "tiny, map": Stream(TINY, steps=_mapped),
    "tiny, shuffled": Stream("tiny-{00..19}.tar", SHUFFLED),
    "compressed": Stream(PACKED),
    "compressed, shuffled": Stream("packed-0.tar.gz", SHUFFLED),
    "compressed, ranked": Stream(PACKED, RANKED),
    "remote": Stream(TEXT, host="http"),
    "remote, compressed": Stream(PACKED, host="http"),
    "remote, shuffled": Stream(TEXT, SHUFFLED | RANKED, host="http"),
    "remote, long": Stream("long.tar", host="http"),
    "remote, long, batched map": Stream("long.tar", steps=_batch_mapped, host="http"),
    "indexed, remote": Stream("indexed/{0..4}.tar", {"columns": ["cls"]}, host="http"),
    "indexed, shuffled": Stream("indexed/{0..4}.tar", SHUFFLED | RANKED),
    "counted, remote": Stream("counted/{0..4}.tar", SHUFFLED | RANKED, host="http"),
    "long": Stream("long.tar"),
    "long, compressed": Stream("long.tar.gz"),
    "long, compressed, filter": Stream("long.tar.gz", steps=_filtered_by_column),
    "long, map": Stream("long.tar", steps=_mapped),
    "long, shuffled": Stream("long.tar", {"shuffle": 1500}),
    "long, batches": Stream("long.tar", batch_size=9),
    "large": Stream(LARGE),
    "large, ranked": Stream(LARGE, {"rank": 1, "world_size": 2}),
    "large, shuffled": Stream(LARGE, WIDE),
    "large, shuffled, batched map": Stream(LARGE, WIDE, _batch_mapped),
    "large, resharded": Stream("large-{0..1}.tar", steps=lambda ds: ds.reshard(), epoch=1),
    "shuffled": Stream(TEXT, SHUFFLED),
    "shuffled, later epoch": Stream(TEXT, SHUFFLED, epoch=2),
    "shuffled, one shard": Stream("text-3.tar", SHUFFLED),
    "ranked": Stream(TEXT, RANKED),
    "ranked, padded": Stream(TEXT, SHUFFLED | {"rank": 6, "world_size": 7}, epoch=1),
    "ranked, dropped": Stream(TEXT, SHUFFLED | RANKED | {"remainder": "drop"}),
    "ranked, kept": Stream(TEXT, SHUFFLED | RANKED | {"remainder": "keep"}),
    "bad samples": Stream(FLAWED, SKIP),
    "bad samples, map": Stream(FLAWED, SKIP, _mapped),
    "bad samples, shuffled": Stream(FLAWED, SKIP | SHUFFLED),
    "bad images, ranked": Stream("corrupt.tar", SKIP | {"rank": 0, "world_size": 2}),
    "bad samples, ranked": Stream(FLAWED, SKIP | {"rank": 0, "world_size": 2}),
    "incomplete samples": Stream(MEDIA, {"missing": "skip"}),
    "incomplete samples, shuffled": Stream(FLAWED, SKIP | SHUFFLED | {"missing": "skip"}),
    "batches": Stream(TEXT, batch_size=6),
    **{name: Stream(TEXT, steps=steps) for name, steps in STEPS.items()},
    **{f"shuffled, {n}": Stream(TEXT, SHUFFLED, STEPS[n], epoch=1) for n in STEPS_AFTER_SHUFFLE},
    **{name: Stream(TEXT, join=join) for name, join in JOINS.items()},
    "shuffled, weighted interleave": Stream(TEXT, SHUFFLED, join=_weighted),
    "weighted interleave, map": Stream(TEXT, steps=_mapped, join=_weighted, epoch=1),
    "loader": Stream(TEXT, SHUFFLED, workers=0),
    "workers": Stream(TEXT, workers=2),
    "workers, shuffled": Stream(TEXT, SHUFFLED | {"world_size": 2}, _mapped, epoch=1, workers=2),
    "hub, shuffled": Stream(TEXT, SHUFFLED, host="hub"),
    "endless": Stream(TEXT, SHUFFLED | RANKED | {"repeat": True}),
    "endless mixture": Stream(TEXT, SHUFFLED | {"repeat": True}, join=_weighted),
    **{name: Stream(TEXT, options) for name, options in SUBSETS.items()},
    **{f"shuffled, {n}": Stream(TEXT, SUBSETS[n] | SHUFFLED | RANKED) for n in ("keys", "join")},
    "remote filter": Stream("indexed/{0..4}.tar", SUBSETS["filters"] | SHUFFLED, host="http"),
}
# The releases lost the buffer of this shuffle when they resumed.
BUFFERED = Stream(TEXT, steps=lambda ds: ds.shuffle(seed=3, buffer_size=10))
# Two ranks were stopped, and `resume` dealt what they had left to three.
BEFORE_DEALING = Stream(TEXT, SHUFFLED | {"world_size": 2, "remainder": "keep"}, epoch=1)
DEALT = Stream(TEXT, SHUFFLED | {"world_size": 3, "remainder": "keep"}, epoch=1)

NOT_IN_FIRST_RELEASE = {
    *("lifted", "skipping", "write", "endless", "endless mixture", "dealt"),
    *("shuffled, keys", "shuffled, join", *VERDICTS, *SHARD_CACHES, "partial"),
}
