"""Drawn combinations of options give the rows of a plain model.

`WEBDATASET_DRAWS=5000` draws more of them. To repeat one, select its seed: `-k "[1234]"`.
"""

import json
import os
import random
from contextlib import ExitStack
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.differential import model
from tests.differential.cases import draw
from tests.servers import serve, serve_hub
from tests.support import keys, ours
from webdataset_builder import SampleError, WebDatasetError

DRAWS = int(os.environ.get("WEBDATASET_DRAWS", 100))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_load_gives_the_rows_of_the_model(seed, tmp_path, use_sizes):
    (folder := tmp_path / "org/repo").mkdir(parents=True)
    case = draw(seed, folder)
    print(case)
    use_sizes(**case.sizes)
    with ExitStack() as stack:
        base = str(folder)
        if case.host != "local":
            server = stack.enter_context((serve if case.host == "http" else serve_hub)(tmp_path))
            base = server.url("org/repo")
        load = loader(case, base, tmp_path / "shard-cache")
        outcomes = with_corrupt_images_judged(case, model.outcomes(case, base))
        rows = [model.plain(outcome) for outcome in outcomes if isinstance(outcome, dict)]
        if len(rows) < len(outcomes) and case.options.get("on_error") != "skip":
            check_error(case, load, outcomes)
        elif case.options.get("streaming"):
            check_stream(case, load, rows, has_lost_rows=len(rows) < len(outcomes))
        else:
            assert read(load()) == rows


def loader(case, base, shard_cache):
    options = dict(case.options)
    if case.has_shard_cache:
        options["shard_cache"] = str(shard_cache)
    if case.index_files:
        options["index_files"] = case.index_files
    if sides := [f"{base}/{name}" for name in case.side_files]:
        options["join"] = sides[0] if case.join == "one file" else sides
    elif case.side_rows:
        rows = [{"key": key} | row for key, row in case.side_rows.items()]
        options["join"] = pa.Table.from_pylist(rows)
    if case.is_expression and "filters" in options:
        options["filters"] = as_expression(options["filters"])

    def load(**more):
        dataset = ours([f"{base}/{name}" for name in case.tars], **options | more)
        if case.epoch:
            dataset.set_epoch(case.epoch)
        return dataset

    return load


def as_expression(filters):
    def term(name, operation, value):
        field = pc.field(*name.split("."))
        if operation in ("in", "not in"):
            return field.isin(value) if operation == "in" else ~field.isin(value)
        return model.OPERATORS[operation](field, value)

    expression = pc.scalar(False)
    for first, *others in filters:
        conjunction = term(*first)
        for other in others:
            conjunction &= term(*other)
        expression |= conjunction
    return expression


def with_corrupt_images_judged(case, outcomes):
    """Images are decoded late, so a cache that skips has the row, with None for the image."""
    keeps_row = case.options.get("on_error") == "skip" and not case.options.get("streaming")
    judged = []
    for outcome in outcomes:
        if isinstance(outcome, dict) and any(v is model.CORRUPT_IMAGE for v in outcome.values()):
            sound = {name: v for name, v in outcome.items() if v is not model.CORRUPT_IMAGE}
            outcome = sound if keeps_row else SampleError
        judged.append(outcome)
    return judged


def read(rows):
    return [model.plain(row) for row in rows]


def by_key(rows):
    return sorted(rows, key=lambda row: row["__key__"])


def is_in_order(case):
    return not (case.epoch or case.options.keys() & {"shuffle", "world_size"})


def check_error(case, load, outcomes):
    """A stream in order gives all rows before the first problem, unless the load met it."""
    rows, dataset = [], None
    with pytest.raises(WebDatasetError) as raised:
        for rank in range(case.options.get("world_size", 1)):
            dataset = load(rank=rank, remainder="keep")
            rows.extend(map(model.plain, dataset))
    errors = [outcome for outcome in outcomes if not isinstance(outcome, dict)]
    assert isinstance(raised.value, tuple(errors))
    sound = read(outcome for outcome in outcomes if isinstance(outcome, dict))
    assert all(row in sound for row in rows)
    if case.options.get("streaming") and is_in_order(case) and dataset is not None:
        assert isinstance(raised.value, errors[0])
        assert rows == sound[: [isinstance(each, dict) for each in outcomes].index(False)]


def check_stream(case, load, expected, has_lost_rows):
    rng = random.Random(case.seed)
    streams = [load(rank=rank) for rank in range(case.options.get("world_size", 1))]
    lengths = [len(stream) if hasattr(stream, "__len__") else None for stream in streams]
    shares = [read(stream) for stream in streams]
    check_shares(case, shares, expected, has_lost_rows)
    if expected or not has_lost_rows:  # Without one sound row, none can stand in for a lost one.
        assert all(length in (None, len(s)) for length, s in zip(lengths, shares, strict=True))

    # This second pass meets what the first one kept: indexes, verdicts and cached shards.
    states, rest = [], []
    for stream, share in zip(streams, shares, strict=True):
        stop = rng.randint(0, len(share))
        assert read(islice(stream, stop)) == share[:stop]
        states.append(json.loads(json.dumps(stream.state_dict())))
        rest.append(share[stop:])
    rank = rng.randrange(len(streams))
    resumed = load(rank=rank)
    resumed.load_state_dict(states[rank])
    assert read(resumed) == rest[rank]

    if len(streams) == 1 or case.options.get("remainder") == "keep":
        world_size = rng.randint(1, 2)
        layout = {"resume": states, "world_size": world_size, "remainder": "keep"}
        dealt = [row for rank in range(world_size) for row in read(load(rank=rank, **layout))]
        assert by_key(dealt) == by_key(row for rows in rest for row in rows)


def check_shares(case, shares, expected, has_lost_rows):
    """Holds for any order that a shuffle may choose, and any way to deal the rows."""
    rows, sizes = [row for share in shares for row in share], [len(share) for share in shares]
    remainder = case.options.get("remainder", "pad") if len(shares) > 1 else "keep"
    if is_in_order(case):
        assert rows == expected
    elif remainder == "keep":
        assert by_key(rows) == by_key(expected)
        assert has_lost_rows or max(sizes) - min(sizes) <= 1
    else:
        wanted = dict(zip(keys(expected), expected, strict=True))
        assert rows == [wanted.get(key) for key in keys(rows)]
        assert len(set(sizes)) == 1
        unseen = wanted.keys() - set(keys(rows))
        assert len(unseen) < (len(shares) if remainder == "drop" else 1)
        # Lost rows are made up for with repeats, so their number is not known.
        if not has_lost_rows:
            assert abs(len(rows) - len(expected)) < len(shares)
            assert remainder == "pad" or len(set(keys(rows))) == len(rows)
