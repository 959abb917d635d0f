"""Users' programs, written in public names alone. The release runs each, and then today's code."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
from datasets.distributed import split_dataset_by_node

import webdataset_builder

TEXT, OTHER, FLAWED = "text-{0..4}.tar", "other-{0..4}.tar", "flawed-{0..4}.tar"
TINY, MEDIA, LARGE = "tiny-{00..79}.tar", "media-{0..1}.tar", "large-{0..3}.tar"
PACKED = "packed-{0..1}.tar.gz"


@dataclass(frozen=True)
class Site:
    """Where both sides find the shards and what the release stored."""

    folder: Path
    port: int

    @property
    def shards(self):
        return self.folder / "shards"

    def load(self, pattern, remote=False, cache="cache", **options):
        base = f"http://127.0.0.1:{self.port}" if remote else self.shards
        cache_dir = str(self.folder / cache)
        return webdataset_builder.load(
            f"{base}/{pattern}", split="train", cache_dir=cache_dir, **options
        )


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


def first_byte(data):
    return data[0]


def doubled(row):
    return {"double": 2 * row["cls"]}


def _folder(site, remote):
    webdataset_builder.register()
    try:
        cache_dir = str(site.folder / "cache")
        return datasets.load_dataset(str(site.shards / "repo"), split="test", cache_dir=cache_dir)
    finally:
        webdataset_builder.unregister()


def _cache(pattern, **options):
    return lambda site, remote: site.load(pattern, remote, **options)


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
    "decoding function": _cache(MEDIA, decoders={"Raw": first_byte}),
    "key_rule": _cache("folders.tar", key_rule="directory"),
    "on_error": _cache(FLAWED, on_error="skip"),
    "max_member_size": _cache(TEXT, on_error="skip", max_member_size=28),
    "references": _cache(MEDIA, media="reference"),
    "mapped": lambda site, remote: site.load(TEXT, remote).map(doubled),
    "folder": _folder,
}
REMOTE_CACHES = ("default", "compressed", "columns", "references")
CACHE_CASES = [(name, False) for name in CACHES] + [(name, True) for name in REMOTE_CACHES]
EXPORTED = ("default", "references")


def indexed(site, remote):
    """A shuffled stream scans its shards and keeps their indexes, here in a cache of their own."""
    options = {"streaming": True, "shuffle": 20, "infer_samples": 5}
    return site.load(TEXT, remote, f"indexes-{remote}", **options)


def cache_files(dataset):
    return _versions(Path(file["filename"]) for file in dataset.cache_files)


def index_files(site, remote):
    return _versions((site.folder / f"indexes-{remote}").rglob("*.arrow"))


def _versions(paths):
    """Changes if a file is written again, even with the same bytes."""
    return {str(path): (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


# Streams

# States are taken after these numbers of rows. The last three that a stream reaches are kept.
STOPS = (1, 13, 70, 450, 1000, 4100)


@dataclass(frozen=True)
class Stream:
    pattern: str
    options: dict = field(default_factory=dict)
    steps: Callable = lambda ds: ds
    remote: bool = False
    epoch: int = 0
    join: Callable | None = None
    """Takes a list of this stream and one of other shards, before `steps`."""
    batch_size: int | None = None
    """Reads with `iter(batch_size)`."""
    workers: int | None = None
    """Reads with a `StatefulDataLoader`."""

    def open(self, site):
        """The object that has the state."""
        ds = site.load(self.pattern, self.remote, streaming=True, **self.options)
        if self.join:
            ds = self.join([ds, site.load(OTHER, streaming=True, **self.options)])
        ds = self.steps(ds)
        ds.set_epoch(self.epoch)
        if self.workers is None:
            return ds
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(ds, batch_size=4, num_workers=self.workers, collate_fn=list)

    def rows(self, opened):
        return map(digest, opened.iter(self.batch_size) if self.batch_size else opened)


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
SKIP = {"on_error": "skip"}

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
    "remote": Stream(TEXT, remote=True),
    "remote, compressed": Stream(PACKED, remote=True),
    "remote, shuffled": Stream(TEXT, SHUFFLED | RANKED, remote=True),
    "remote, long": Stream("long.tar", remote=True),
    "remote, long, batched map": Stream("long.tar", steps=_batch_mapped, remote=True),
    "indexed, remote": Stream("indexed/{0..4}.tar", {"columns": ["cls"]}, remote=True),
    "indexed, shuffled": Stream("indexed/{0..4}.tar", SHUFFLED | RANKED),
    "counted, remote": Stream("counted/{0..4}.tar", SHUFFLED | RANKED, remote=True),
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
}
