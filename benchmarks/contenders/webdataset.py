"""The webdataset library, each job written the way that library is meant to be used."""

import io
from functools import partial
from itertools import islice
from typing import Any

import PIL.Image
import soundfile
import torch
import webdataset
from torch.utils.data import DataLoader

from benchmarks import crops
from benchmarks.run import (
    BATCH,
    LOADER_BATCH,
    LOADER_WORKERS,
    SHARD_SIZE,
    SHUFFLE_BUFFER,
    Run,
    count,
    count_batched,
    count_decoded,
    count_resized,
    is_even,
    number,
    numbers,
    plain_dicts,
)

PIL.Image.init()


def _sound(data: bytes) -> dict[str, Any]:
    """The library's own audio decoder needs torchaudio, so it gets soundfile."""
    array, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return {"array": array, "sampling_rate": rate}


def _open(run: Run) -> Any:
    return webdataset.WebDataset(run.shards, shardshuffle=False)


def _decode(samples: Any, images: str = "pil") -> Any:
    return samples.decode(images, webdataset.handle_extension("flac", _sound))


def _keep(samples: Any, fields: list[str]) -> Any:
    return samples.map(lambda sample: {field: sample[field] for field in fields})


def rows(run: Run) -> int:
    return count_decoded(run, _decode(_open(run)))


def rows_in_workers(run: Run) -> int:
    samples, count_batch = _decode(_open(run)), partial(count_decoded, run)
    return sum(DataLoader(samples, BATCH, num_workers=LOADER_WORKERS, collate_fn=count_batch))


def resized(run: Run) -> int:
    samples = _decode(_open(run)).map_dict(jpg=partial(crops.pixels, run))
    return count_resized(DataLoader(samples, BATCH))


def resized_in_workers(run: Run) -> int:
    samples = _open(run).map_dict(jpg=partial(crops.pixels, run), cls=int)
    return count_resized(DataLoader(samples, BATCH, num_workers=LOADER_WORKERS))


def first_row(run: Run) -> int:
    return count_decoded(run, islice(_decode(_open(run)), 1))


def undecoded(run: Run) -> int:
    """As `decode(False)` does, this leaves media encoded and still parses the other members."""
    return count(_open(run).decode())


def torch_batches(run: Run) -> int:
    def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
        return {
            name: torch.as_tensor(column) if hasattr(column, "dtype") else column
            for name, column in batch.items()
        }

    return count_batched(map(to_tensors, _decode(_open(run), "torchrgb8").batched(BATCH)))


def numpy_batches(run: Run) -> int:
    return count_batched(_decode(_open(run), "rgb8").batched(BATCH))


def raw_batches(run: Run) -> int:
    return count_batched(_open(run).batched(BATCH))


def shuffle_map(run: Run) -> int:
    shuffled = _decode(_open(run).shuffle(SHUFFLE_BUFFER))
    return count_decoded(run, shuffled.map(lambda row: row | number(row)))


def filtered(run: Run) -> int:
    return count_decoded(run, _decode(_open(run).select(is_even)))


def batched_map(run: Run) -> int:
    batches = _decode(_open(run)).batched(BATCH, collation_fn=_transpose)
    return count_batched(batches.map(lambda batch: batch | numbers(batch)))


def _transpose(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def select(run: Run) -> int:
    return count(_decode(_keep(_open(run), [run.layout.small])))


def skip(run: Run) -> int:
    return count_decoded(run, _decode(_open(run).slice(run.samples // 2, None)))


def loader(run: Run) -> int:
    samples = _decode(_keep(_open(run), run.layout.collated), "torchrgb8")
    return count_batched(DataLoader(samples, LOADER_BATCH, num_workers=LOADER_WORKERS))


def write(run: Run) -> int:
    """Members go from reader to writer as bytes, which is the library's fastest way."""
    return _write(run, _open(run))


def write_dicts(run: Run) -> int:
    return _write(run, plain_dicts(run))


def _write(run: Run, samples: Any) -> int:
    """A whole number for the time spares every member an extended header."""
    pattern = f"{run.scratch}/%06d.tar"
    with webdataset.ShardWriter(pattern, maxsize=SHARD_SIZE, verbose=0, mtime=0) as writer:
        return count(map(writer.write, samples))
