"""After any step that keeps the order, a source's own state is exact to the row handed out."""

import json
from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

from tests.order.shards import numbers, stream, write_shards
from webdataset_builder._hf.chain.states import Beginning, inlet_states


def is_kept(number):
    return number % 3 != 0


STEPS = {
    "rows": lambda ds: ds,
    "map": lambda ds: ds.map(dict, features=ds.features),
    "filter": lambda ds: ds.filter(lambda row: is_kept(row["cls"])),
    "filter on a column": lambda ds: ds.filter(is_kept, input_columns="cls"),
    "rename": lambda ds: ds.rename_column("txt", "text").select_columns(["cls"]),
    "skip and take": lambda ds: ds.skip(2).take(30),
    "torch": lambda ds: ds.with_format("torch"),
    "arrow": lambda ds: ds.with_format("arrow"),
}
CASES = {f"{name}, {size}": (step, size) for name, step in STEPS.items() for size in (0, 8)}
CASES["by node"] = lambda ds: split_dataset_by_node(ds, 1, 3, strategy="examples"), 0


def sources_states(dataset):
    return inlet_states(json.loads(Beginning.of_state(dataset.state_dict()).chain))


def rest_from(source_state, dataset):
    """The rows of a stream without steps, from the state of its source alone."""
    saved = Beginning.of_state(dataset.state_dict())
    chain = json.loads(saved.chain) | {"tables": source_state}
    state = Beginning(saved.epoch, json.dumps(chain)).as_state()
    resumed = dataset.with_format(None)
    resumed.load_state_dict(state)
    return numbers(resumed)


def last_number(item):
    column = item["cls"]
    values = column.to_pylist() if hasattr(column, "to_pylist") else column
    return (
        int(values[-1])
        if hasattr(values, "__len__") and getattr(values, "ndim", 1)
        else int(values)
    )


@pytest.mark.parametrize("batch_size", [0, 2])
@pytest.mark.parametrize(("step", "shuffle"), CASES.values(), ids=CASES)
def test_a_sources_state_follows_the_rows(tmp_path, step, batch_size, shuffle):
    plain = stream(write_shards(tmp_path, [12, 12]), shuffle=shuffle)
    order, dataset = numbers(plain), step(plain.with_format(None))
    for item in islice(dataset.iter(batch_size) if batch_size else dataset, 1, 4, 2):
        (state,) = sources_states(dataset)
        assert rest_from(state, plain) == order[order.index(last_number(item)) + 1 :]


@pytest.mark.parametrize("step", ["rows", "map", "filter on a column"])
@pytest.mark.parametrize("join", [datasets.interleave_datasets, datasets.concatenate_datasets])
def test_each_source_of_a_join_has_its_state(tmp_path, join, step):
    paths = write_shards(tmp_path, [10, 10, 10, 10])
    plains = [stream(paths[:2], shuffle=8), stream(paths[2:])]
    orders = list(map(numbers, plains))
    joined, seen = join([STEPS[step](plain) for plain in plains]), []
    for row in islice(joined, 23):
        seen.append(row["cls"])
        if len(seen) % 7 == 1:
            states = sources_states(joined)
            for plain, order, state in zip(plains, orders, states, strict=True):
                done = max((order.index(n) + 1 for n in seen if n in order), default=0)
                assert rest_from(state, plain) == order[done:]
