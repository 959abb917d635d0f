"""Real jobs of several processes: the example of docs/training.md, and three trainers."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from tests.order.shards import write_shards
from tests.order.torchrun import torchrun
from tests.support import image_bytes, write_tar

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
# Long keys soon fill the pipe, so the job cannot run far ahead of the test.
FOLDER = "x" * 400


def test_a_job_killed_on_three_ranks_finishes_on_two(tmp_path):
    for shard, numbers in enumerate([range(40), range(40, 47), range(47, 71)]):
        content = {f"{FOLDER}/{n:02d}.png": image_bytes(n) for n in numbers}
        content |= {f"{FOLDER}/{n:02d}.cls": b"%d" % shard for n in numbers}
        write_tar(tmp_path / f"{shard}.tar", sorted(content.items()))
    arguments = EXAMPLE, "*.tar", "--batch-size=1", "--save-every=3", "--epochs=2"

    def parsed(line):
        rank, epoch, step, key, _ = line.split()[1::2]
        return int(rank), int(epoch), int(step), key

    with torchrun(3, tmp_path, *arguments) as launcher:
        before = []
        while sum(step == 8 for _, _, step, _ in before) < 3:
            before.append(parsed(launcher.stdout.readline()))
        launcher.terminate()
        before += map(parsed, launcher.stdout)
    with torchrun(2, tmp_path, *arguments, "--workers=1") as launcher:
        after = list(map(parsed, launcher.stdout))
        assert launcher.wait() == 0

    resumed_at = min(step for _, _, step, _ in after)
    assert 6 < resumed_at <= 24
    steps = [each for each in before if each[2] < resumed_at] + after
    for number, most_padding in (0, 2 + 1), (1, 1):
        keys = Counter(key for _, epoch, _, key in steps if epoch == number)
        assert len(keys) == 71 <= keys.total() <= 71 + most_padding
    assert len(set(Counter(rank for rank, *_ in after).values())) == 1


@pytest.mark.timeout(600)
def test_trainers_see_each_sample_once_an_epoch_and_resume(tmp_path):
    write_shards(tmp_path / "shards", [10, 9, 0, 5, 6, 7])
    everything = list(range(37))
    with torchrun(2, tmp_path, Path(__file__).with_name("trainers.py")) as launcher:
        launcher.communicate()
        assert launcher.returncode == 0
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]

    def epochs(job, steps):
        both = list(zip(*(rank[job]["batches"] for rank in ranks), strict=True))
        parts = (both[first : first + steps] for first in range(0, len(both), steps))
        return [[n for step in part for batch in step for n in batch] for part in parts]

    for job, count in {"dispatched": 2, "sharded": 2, "accelerate": 3, "lightning": 2}.items():
        assert len({*map(tuple, epochs(job, 5))}) == count, job
        for epoch in epochs(job, 5):
            # One sample comes twice, so that both processes have 19.
            assert (sorted(set(epoch)), len(epoch)) == (everything, 38), job
        for rank in ranks:
            assert rank[f"{job}, resumed"]["batches"] == rank[job]["batches"][7:], job
    whole = [epoch[:32] for epoch in epochs("lightning", 5)]
    assert epochs("lightning, whole batches", 4) == whole
    for job, passes in {"": 2, ", resumed": 1, ", whole batches": 2}.items():
        validated = [n for rank in ranks for n in rank[f"lightning{job}"]["result"]]
        assert sorted(validated) == sorted([0, *everything] * passes)
    for rank, mode in product(ranks, ("dispatched", "sharded")):
        assert sorted(rank[f"{mode}, predicted"]["result"]) == everything
        assert "Remove `rank` and `world_size`" in rank[f"{mode}, split twice"]["result"]
