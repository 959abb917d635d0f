"""Shards whose `cls` numbers their samples, and the checker that resumes at every step."""

import gzip
import json
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.support import ours, tar_bytes
from webdataset_builder._cli.main import main as command


def members(numbers, padding=0):
    for number in numbers:
        yield f"{number:06d}.cls", b"%d" % number
        yield f"{number:06d}.txt", b"sample %d" % number + b"." * padding


def write_shards(folder, counts, kind="plain", padding=0, edit=list):
    """`kind` is "plain", "gzip" or "unsorted". `edit` may change each shard's members."""
    paths, first = [], 0
    for number, count in enumerate(counts):
        content = list(edit(members(range(first, first + count), padding)))
        if kind == "unsorted":
            content.sort(key=lambda member: member[0].partition(".")[2])
        data = tar_bytes(content)
        paths.append(Path(folder, f"{number:03d}.tar"))
        paths[-1].parent.mkdir(exist_ok=True)
        paths[-1].write_bytes(gzip.compress(data) if kind == "gzip" else data)
        first += count
    return list(map(str, paths))


def write_counts(paths, counts):
    sizes = {Path(path).name: count for path, count in zip(paths, counts, strict=True)}
    Path(paths[0]).with_name("sizes.json").write_text(json.dumps(sizes))


def write_indexes(paths):
    assert not command(["index", *paths])


def spoiling(numbers):
    """An `edit` that leaves these samples with text that is not UTF-8."""
    names = {f"{number:06d}.txt" for number in numbers}
    return lambda content: [(name, b"\xff" if name in names else data) for name, data in content]


def cut_short(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


def stream(paths, **options):
    return ours(paths, streaming=True, **options)


def numbers(rows):
    return [int(row["cls"]) for row in rows]


def as_worker(dataset, number, count):
    """The numbers that a DataLoader worker reads, without the cost of its process."""
    worker = SimpleNamespace(id=number, num_workers=count) if count else None
    with mock.patch("torch.utils.data.get_worker_info", lambda: worker):
        return numbers(dataset)


def saved(stateful):
    return json.loads(json.dumps(stateful.state_dict()))


def check_resumes(make, read=iter):
    """Resumes before and after every item, and often again soon after. Gives all the keys."""
    dataset = make()
    keys, states = [], [saved(dataset)]
    for item in read(dataset):
        keys.append(_keys(item))
        states.append(saved(dataset))
    states.append(saved(dataset))
    dataset = make()
    for done, state in enumerate(states):
        dataset.load_state_dict(state)
        assert saved(dataset) == state
        items, ahead = read(dataset), 1 + done % 3
        first = list(map(_keys, islice(items, ahead)))
        again = saved(dataset)
        assert first + list(map(_keys, items)) == keys[done:], f"resumed after {done}"
        if done % 2:
            dataset.load_state_dict(again)
            rest = list(map(_keys, read(dataset)))
            assert rest == keys[done + ahead :], f"resumed after {done}, and {ahead} later"
    return keys


def _keys(item):
    keys = item["__key__"]
    return keys.to_pylist() if hasattr(keys, "to_pylist") else keys
