"""Lhotse, on the same sounds in its own Shar format."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lhotse
import torch
from lhotse.augmentation.torchaudio import get_or_create_resampler
from lhotse.shar import SharWriter
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.decoders import padded
from benchmarks.run import LOADER_BATCH, LOADER_WORKERS, SPEECH_RATE, Run, count_speech


@contextmanager
def session(run: Run, _: object) -> Iterator[None]:
    size = run.samples // len(run.shards)
    with SharWriter(run.scratch, {"recording": "flac"}, size) as writer:
        for shard in run.shards:
            with tarfile.open(shard) as tar:
                for member in filter(lambda member: member.name.endswith(".flac"), tar):
                    data, key = tar.extractfile(member).read(), member.name.partition(".")[0]
                    writer.write(lhotse.Recording.from_bytes(data, key).to_cut())
    yield


class Speech(IterableDataset):
    def __init__(self, folder: str) -> None:
        self._cuts = lhotse.CutSet.from_shar(in_dir=folder, split_for_dataloading=True)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """`cut.resample` takes this resampler only beside torchaudio, and else a slower one."""
        for cut in self._cuts:
            resample = get_or_create_resampler(cut.sampling_rate, SPEECH_RATE)
            yield {"flac": padded(resample(torch.from_numpy(cut.load_audio())))}


def speech_in_workers(run: Run) -> int:
    return count_speech(DataLoader(Speech(run.scratch), LOADER_BATCH, num_workers=LOADER_WORKERS))
