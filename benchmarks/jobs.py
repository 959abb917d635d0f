"""The table of jobs, by group."""

from benchmarks.model import Figure, Job, Side
from benchmarks.run import CLIP_SIZE
from benchmarks.server import BANDWIDTH, LATENCY

HEAP = Figure("heap MB", "{:.0f}", lambda m: m.heap / 1e6)
LINK = Figure("of bandwidth", "{:.0%}", lambda m: m.shard_bytes / m.seconds / BANDWIDTH)
MOVED = Figure("of bytes moved", "{:.1%}", lambda m: m.served_bytes / m.shard_bytes)
MOVED_PER_KEPT = Figure(
    "bytes moved per byte kept", "{:.2f}", lambda m: m.served_bytes / max(1, m.rows) / CLIP_SIZE
)
REQUESTS = Figure("requests", "{:.0f}", lambda m: m.requests)
STORED = Figure("of shard size", "{:.1%}", lambda m: m.stored_bytes / m.shard_bytes)
LABELS = Figure("labels per batch", "{:.0f}", lambda m: m.score)
PLANNING = Figure("seconds without making the states", "{:.2f}", lambda m: m.score)
GIL = Figure("of CPU time holds the GIL", "{:.1%}", lambda m: m.score)
PER_ROW = Figure("µs per row", "{:.2f}", lambda m: m.seconds / m.rows * 1e6)

FOUR = ("text", "images", "arrays", "audio")
TENSORS = ("text", "images", "arrays")  # clips of unequal length make no tensor
CROPS = ("center", "random")
MEDIA = ("images", "audio")
NETWORK = f"{LATENCY * 1000:.0f} ms per request, {BANDWIDTH / 1e6:.0f} MB/s"
PEERS = ("stock", "webdataset")
REFERENCE = {"media": "reference"}


def against(task: str, *peers: str) -> tuple[Side, ...]:
    return tuple(Side(contender, task) for contender in ("ours", *peers))


def streams(task: str) -> tuple[Side, ...]:
    return against(task, *PEERS)


def in_workers(task: str, *contenders: str, **options: str) -> tuple[Side, ...]:
    return tuple(Side(name, task, options, f"{name}, 2 workers") for name in contenders)


def dali(task: str, **options: str) -> tuple[Side, ...]:
    return Side("dali", task, options), Side("dali", task, options, "dali, indexed", indexed=True)


def resizers(crop: str) -> tuple[Side, ...]:
    return (
        *(Side(name, "resized", {"crop": crop}) for name in ("ours", *PEERS)),
        *in_workers("resized_in_workers", "ours", *PEERS, crop=crop),
        *dali("resized", crop=crop),
    )


def shuffled(task: str) -> Side:
    return Side("ours", task, {"shuffle": True}, "shuffled")


def writers(task: str) -> tuple[Side, ...]:
    return (*against(task, "webdataset"), shuffled(task))


def shufflers(window: int) -> tuple[Side, ...]:
    options = {"shuffle": window}
    by_method = Side("ours", "labels_after_shuffle", options, "ours, the method")
    return (
        Side("ours", "labels", options),
        by_method,
        Side("stock", "labels_after_shuffle", options),
    )


# Laid out by hand to read as a table: name, title; workloads, sides, figures, conditions.
# fmt: off
GROUPS = {
    "resizing": (
        Job("center-crop", "Centre crop to 224, torch batches of 256",
            ("photos", "real", "large", "real-large"), resizers("center"), (HEAP,)),
        Job("random-crop", "Random crop and flip to 224, torch batches of 256",
            ("photos", "real"), resizers("random"), (HEAP,)),
    ),
    "media": (
        Job("speech", "24 kHz FLAC to 16 kHz, padded to 8 s, torch batches of 64",
            ("speech",),
            (*against("speech", "stock"),
             *in_workers("speech_in_workers", "ours", "stock", "lhotse")),
            (HEAP,)),
        Job("video", "16 frames of each video at 224, torch batches of 8 (stock: torchcodec)",
            ("videos",),
            (Side("ours", "clips"), *in_workers("clips_in_workers", "ours", "stock")), (HEAP,)),
    ),
    "core": (
        Job("build", "Cache build",
            FOUR,
            (*against("build", "stock", "copy"),
             Side("stock", "build", {"num_proc": 2}, "stock, 2 workers")),
            (HEAP,)),
        Job("rows", "Streamed rows, decoded",
            FOUR, streams("rows") + in_workers("rows_in_workers", *PEERS), (HEAP,)),
        Job("torch", '`with_format("torch").iter(256)`',
            TENSORS, streams("torch_batches") + in_workers("loader", *PEERS), (HEAP,)),
        Job("shuffle-map", "`.shuffle().map(f)` rows",
            FOUR, streams("shuffle_map"), (HEAP,)),
        Job("arrow", "Arrow batches (webdataset and DALI: raw bytes)",
            FOUR, streams("raw_batches") + dali("raw_batches"), (HEAP,)),
        Job("image-batches", "Decoded image batches (DALI: reader and decoder on two threads)",
            ("images",), against("torch_batches") + dali("torch_batches"), (HEAP,)),
        Job("gzip", "Streamed rows from `.tar.gz`",
            ("text-gz",), streams("rows"), (HEAP,)),
    ),
    "pipelines": (
        Job("filter", "`filter` that keeps every other row",
            FOUR, streams("filtered"), (HEAP,), shards=1),
        Job("batched-map", "`map(f, batched=True)`",
            FOUR, streams("batched_map"), (HEAP,), shards=1),
        Job("select", "`select_columns` of one small column",
            FOUR, streams("select"), (HEAP,), shards=1),
        Job("skip", "`skip` of half the rows",
            FOUR, streams("skip"), (HEAP,), shards=1),
        Job("interleave", "`interleave_datasets` of two streams",
            FOUR, against("interleaved", "stock"), (HEAP,), shards=1),
        Job("undecoded", "`decode(False)`",
            MEDIA, streams("undecoded"), (HEAP,), shards=1),
        Job("numpy", '`with_format("numpy").iter(256)`',
            TENSORS, streams("numpy_batches"), (HEAP,), shards=1),
        Job("jax", '`with_format("jax").iter(256)`',
            TENSORS, against("jax_batches", "stock"), (HEAP,), shards=1),
        Job("loader", "DataLoader with two workers",
            TENSORS, streams("loader"), (), shards=2),
        Job("cached-rows", "Decoded rows from the finished cache",
            FOUR, against("cached_rows", "stock"), (HEAP,), shards=1, prepare="build"),
        Job("tiny-rows", "Streamed rows from a thousand shards of ten samples",
            ("text-tiny",), streams("rows"), (HEAP,)),
        Job("tiny-build", "Cache build from a thousand shards of ten samples",
            ("text-tiny",), against("build", "stock"), (HEAP,)),
        Job("first-row", "Time to the first row",
            FOUR, streams("first_row"), (HEAP,)),
        Job("cold-build", "Cache build from a cold page cache",
            ("text", "images"), against("build", "stock", "copy"), (HEAP,), shards=2, cold=True),
        Job("cold-rows", "Undecoded rows from a cold page cache",
            ("images",), streams("undecoded"), (HEAP,), shards=2, cold=True),
    ),
    "network": (
        Job("http", f"Rows over HTTP, media undecoded ({NETWORK})",
            ("text-16", "images-16"), streams("undecoded"), (LINK, REQUESTS, HEAP), remote=True),
        Job("http-first-row", f"Time to the first row over HTTP ({NETWORK})",
            ("text-16", "images-16"), streams("first_row"), (REQUESTS,), remote=True),
        Job("second-epoch",
            f"A second epoch from `shard_cache` against a local one, media undecoded ({NETWORK})",
            ("text-16", "images-16"),
            (Side("ours", "second_epoch"), Side("ours", "second_epoch", label="local", local=True)),
            (MOVED, REQUESTS), remote=True),
    ),
    "indexes": (
        Job("reference", 'Cache build with `media="reference"`',
            ("images",), (Side("ours", "build", REFERENCE), Side("stock", "build")),
            (STORED, HEAP)),
        Job("reference-reads", "Shuffled decoded reads: references against stock's cache",
            ("images",),
            (Side("ours", "cached_shuffled", REFERENCE), Side("stock", "cached_shuffled")),
            (HEAP,), shards=2, prepare="build"),
        Job("index", "`webdataset-builder index` against `wds2idx`, each in a running Python",
            ("images",), against("index", "dali"), ()),
        Job("index-command", "The same as commands, with Python's start-up and imports",
            ("images",), against("index_command", "dali"), ()),
        Job("http-columns", f'`columns=["json"]` on indexed 2 MB clips over HTTP ({NETWORK})',
            ("clips",), (Side("ours", "rows", {"columns": ["json"]}), Side("stock", "select")),
            (MOVED, REQUESTS), remote=True),
    ),
    "training": (
        Job("shuffle", "Rows under `shuffle=10_000` (the ratio is the share of the rate kept)",
            FOUR,
            (Side("ours", "rows", {"shuffle": 10_000}), Side("ours", "rows", label="unshuffled")),
            (HEAP,)),
        Job("mixing-1k", "Batches of 256 from 1,000 sorted classes, 1,000 samples held",
            ("sorted",), shufflers(1000), (LABELS, HEAP)),
        Job("mixing-10k", "Batches of 256 from 1,000 sorted classes, 10,000 samples held",
            ("sorted",), shufflers(10_000), (LABELS, HEAP)),
        Job("plan", "Planning one of 1,024 ranks: 100,000 shards, a billion samples (rows: spans)",
            (), against("plan"), (HEAP,)),
        Job("replan", "Dealing that anew, from the states of 1,024 ranks with eight workers each",
            (), against("replan"), (PLANNING,)),
    ),
    "subsets": (
        Job("subset", "A tenth of the images by a JSON score: `filters` against `filter`",
            ("images",), against("similar", "stock"), (HEAP,)),
        Job("http-subset", f"A tenth of indexed 1 MB clips over HTTP, undecoded ({NETWORK})",
            ("scored-clips",), against("similar_undecoded", "stock"), (MOVED_PER_KEPT, REQUESTS),
            remote=True),
        Job("join", "Rows with joined captions (the ratio is the share of the rate kept)",
            ("text", "images"), (Side("ours", "joined"), Side("ours", "rows", label="unjoined")),
            (HEAP,)),
    ),
    "writing": (
        Job("write", "Shards from a stream: `write` against `ShardWriter`",
            ("text", "images"), writers("write"), (HEAP,)),
        Job("write-dicts", "Shards from plain dicts: `write` against `ShardWriter`",
            ("text", "images"), writers("write_dicts"), (HEAP,)),
    ),
    "ray": (
        Job("ray-read", "`read_webdataset` on a running two-CPU Ray",
            ("text",), (Side("ray", "our_reader", label="ours"), Side("ray", "own_reader")), ()),
    ),
    "gil": (
        Job("gil-crop", "Crops to 224 under py-spy, which needs the right to trace a process",
            ("photos", "real", "large"),
            tuple(Side("ours", "resized_traced", {"crop": c}, f"ours, {c}") for c in CROPS),
            (GIL,)),
        Job("gil-batches", "Decoded image batches under py-spy",
            ("images",), against("torch_batches_traced"), (GIL,)),
    ),
    "growth": (
        Job("growth-rows", "Streamed rows at ten times the size",
            ("text", "text-10x"), against("rows"), (PER_ROW, HEAP)),
        Job("growth-build", "Cache build at ten times the size",
            ("text", "text-10x"), against("build"), (PER_ROW, HEAP)),
        Job("growth-write", "`write` at ten times the size",
            ("text", "text-10x"), (*against("write"), shuffled("write")), (PER_ROW, HEAP)),
    ),
}
# fmt: on

DEFAULT_GROUPS = (
    "resizing",
    "media",
    "core",
    "pipelines",
    "network",
    "indexes",
    "training",
    "subsets",
    "writing",
)
JOBS = {job.name: job for group in GROUPS.values() for job in group}
CONTENDERS = tuple(dict.fromkeys(side.contender for job in JOBS.values() for side in job.sides))
