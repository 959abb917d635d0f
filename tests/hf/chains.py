"""Random chains of steps, formats and joins, and all that a user can observe of their result.

This runs under both builders, so it must not import our package. As a script, it records stock's
results: `python -m tests.hf.chains FOLDER FIRST_SEED COUNT`.
"""

import json
import pickle
import random
import sys
from functools import cache
from itertools import islice
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
from datasets import Features, Value
from datasets.distributed import split_dataset_by_node

from tests.hf.compare import described, listed

SHARD_SETS = ("plain", "reordered", "other")
FORMATS = (None, "numpy", "torch", "arrow", "pandas")
OTHER_FEATURES = Features(cls=Value("int64"), png=datasets.Image(), meta=datasets.Json())


def other_rows(folder):
    png = Path(folder, "other.png").read_bytes()
    for n in range(5):
        yield {"cls": 100 + n, "png": {"bytes": png, "path": None}, "meta": {"k": [n, "x"]}}


@cache
def loaded(folder, name, streaming):
    options = {"split": "train", "streaming": streaming, "cache_dir": f"{folder}/cache-{BUILDER}"}
    if name in SHARD_SETS:
        return datasets.load_dataset("webdataset", data_files=f"{folder}/{name}-*.tar", **options)
    if name == "generator" and streaming:
        return datasets.IterableDataset.from_generator(
            other_rows, OTHER_FEATURES, {"folder": folder}
        )
    table = datasets.Dataset.from_list(list(other_rows(folder)), OTHER_FEATURES)
    return table.to_iterable_dataset(2) if streaming else table


def is_kept(value):
    return value is None or float(value) % 3 != 1


def first_value(column):
    return column.to_pylist()[0] if hasattr(column, "to_pylist") else next(iter(column))


def doubled(batch):
    if isinstance(batch, pa.Table | pd.DataFrame):
        return batch.take([row for row in range(len(batch)) for _ in "ab"])
    return {name: [value for value in batch[name] for _ in "ab"] for name in batch}


class Chain:
    """Each step depends on the seed and on the steps before it, never on the builder."""

    def __init__(self, folder, random_, streaming, source, length):
        self.folder, self.random, self.streaming = folder, random_, streaming
        self.dataset = loaded(folder, source, streaming).with_format(None)
        if source == "generator" or random_.random() < 0.5:
            self.dataset = loaded(folder, source, streaming).skip(0)
        self.columns = list(self.dataset.features)
        self.story = [source]
        self.format = None
        self.was_formatted = False
        self.is_ordered = True
        self.is_batched = self.holds_out = self.stock_is_wrong = self.ignores_casts = False
        for _ in range(length):
            self.step()

    def step(self):
        names = [name for name in dir(self) if name.startswith(("any_", "ordered_"))]
        names += ["any_concatenate", "ordered_interleave", "any_format"]
        name = self.random.choice([n for n in names if self.is_ordered or n.startswith("any_")])
        if not self.is_batched or name in ("any_format", "ordered_take", "any_repeat"):
            self.story.append(name.partition("_")[2])
            self.was_formatted |= self.format is not None and name != "any_format"
            result = getattr(self, name)(self.dataset)
            self.dataset = self.dataset if result is None else result

    def pick(self, *choices):
        choice = self.random.choice(choices)
        self.story[-1] += f" {choice!r}"
        return choice

    @property
    def is_table(self):
        return self.format in ("arrow", "pandas")

    def any_format(self, ds):
        self.format = self.pick(*FORMATS)
        return ds.with_format(self.format)

    def any_map(self, ds):
        features = ds.features if self.pick("typed", "untyped") == "typed" else None
        return ds.map(lambda row: row, features=features)

    def any_batched_map(self, ds):
        return ds.map(doubled, batched=True, batch_size=self.pick(1, 4, 1000))

    def ordered_numbering_map(self, ds):
        if not self.is_table:
            self.columns = [*dict.fromkeys([*self.columns, "index"])]
            return ds.map(lambda _, index: {"index": index}, with_indices=True)
        return None

    def any_filter(self, ds):
        if "cls" not in self.columns:
            return None
        if self.is_table:
            return ds.filter(
                lambda row: [is_kept(first_value(row["cls"]))], batched=True, batch_size=1
            )
        if self.pick("row", "batch") == "row":
            return ds.filter(lambda row: is_kept(row["cls"]))
        return ds.filter(lambda b: list(map(is_kept, b["cls"])), batched=True, batch_size=4)

    def any_filter_on_column(self, ds):
        if "cls" in self.columns and not self.is_table:
            self.ignores_casts = self.streaming  # Stock does, after this step. We apply them.
            least = self.pick(0, 6, 1000)  # 6 empties the first shard's table.
            return ds.filter(lambda n: is_kept(n) and int(n or 0) >= least, input_columns="cls")
        return None

    def any_select(self, ds):
        self.columns = self.random.sample(self.columns, max(1, len(self.columns) - 2))
        self.pick(self.columns)
        return ds.select_columns(self.columns)

    def any_remove(self, ds):
        if len(self.columns) > 1:
            self.columns.remove(name := self.pick(*self.columns))
            return ds.remove_columns([name])
        return None

    def any_rename(self, ds):
        old = self.pick(*self.columns)
        self.columns = [f"{name}2" if name == old else name for name in self.columns]
        return ds.rename_column(old, f"{old}2")

    def any_cast(self, ds):
        casts = [
            ("cls", Value("string")),
            ("cls", Value("float64")),
            ("cls", Value("int32")),
            ("txt", Value("large_string")),
            ("png", datasets.Image(mode="L")),
            ("png", datasets.Image(decode=False)),
        ]
        name, feature = self.pick(*casts)
        if name not in self.columns or not ds.features:
            return None
        self.note_cast(ds)
        return ds.cast_column(name, feature)

    def note_cast(self, ds):
        """After a filter, or a map with features, stock casts the features but not the rows."""
        self.stock_is_wrong |= self.streaming and (self.ignores_casts or ds._ex_iterable.is_typed)

    def any_decode(self, ds):
        if self.streaming and ds.features:
            self.note_cast(ds)
            return ds.decode(self.pick(True, False), 0)
        return None

    def any_repeat(self, ds):
        return ds.repeat(2)

    def any_shuffle(self, ds):
        if not self.streaming:
            return ds.shuffle(seed=1)
        if any(name.startswith(("index", "added")) for name in self.columns):
            return None  # The numbers follow the order of the shards, which `skip` fixes in stock.
        self.is_ordered = False
        if self.pick("all at once", "by halves") == "all at once":
            return ds.shuffle(seed=1, buffer_size=10_000, max_buffer_input_shards=1)
        return ds.shuffle(seed=1, buffer_size=6)

    def ordered_take(self, ds):
        count, self.holds_out = self.pick(1, 4, 8), self.streaming
        return (
            ds.take(count if self.streaming else min(count, len(ds))) if self.is_ordered else None
        )

    def ordered_skip(self, ds):
        self.holds_out = self.streaming
        return ds.skip(self.pick(1, 4, 7))

    def ordered_shard(self, ds):
        """After `take` or `skip`, stock's shares have other rows than the part that they divide."""
        if self.holds_out or (self.streaming and ds.num_shards == 1):
            return None
        return ds.shard(2, self.pick(0, 1))

    def ordered_split_by_node(self, ds):
        return None if self.holds_out else split_dataset_by_node(ds, 1, self.pick(2, 3))

    def ordered_add_column(self, ds):
        if self.is_table or "added" in self.columns:
            return None
        self.columns.append("added")
        return ds.add_column("added", list(range(1000 if self.streaming else len(ds))))

    def ordered_batch(self, ds):
        self.is_batched = True
        return ds.batch(3, drop_last_batch=self.pick(True, False))

    def any_concatenate(self, ds):
        return datasets.concatenate_datasets(self.with_another(ds))

    def ordered_interleave(self, ds):
        pair = self.with_another(ds, ordered=True)
        if self.streaming:
            self.format = None
        strategy = self.pick(
            "first_exhausted", "all_exhausted", "all_exhausted_without_replacement"
        )
        probabilities = self.pick(None, [0.3, 0.7])
        return datasets.interleave_datasets(pair, probabilities, 1, stopping_strategy=strategy)

    def ordered_side_by_side(self, ds):
        return datasets.concatenate_datasets(self.with_another(ds, True, beside=True), axis=1)

    def with_another(self, ds, ordered=False, beside=False):
        while True:
            source = self.random.choice([*SHARD_SETS, "tables", "generator"])
            length = self.random.choice([0, 0, 1, 2])
            other = Chain(self.folder, self.random, self.streaming, source, length)
            if not other.is_batched and (other.is_ordered or not ordered):
                break
        self.story[-1] += f" ({' > '.join(other.story)})"
        if beside:
            names = {name: f"{name}-{len(self.story)}" for name in other.columns}
            other.dataset, other.columns = other.dataset.rename_columns(names), names.values()
            if not self.streaming:
                other.dataset = other.dataset.select(
                    [n % len(other.dataset) for n in range(len(ds))]
                )
        self.columns = [*dict.fromkeys([*self.columns, *other.columns])]
        self.format = self.format if self.format == other.format else None
        self.is_ordered &= other.is_ordered
        self.holds_out |= other.holds_out
        self.was_formatted |= other.was_formatted
        self.ignores_casts |= other.ignores_casts
        pair = [ds, other.dataset][:: self.pick(1, -1)]
        if self.streaming:
            # Whenever a decoded one comes first, stock neither decodes nor pads the other's rows.
            self.stock_is_wrong |= other.stock_is_wrong or any(
                d._ex_iterable.is_typed for d in pair
            )
        return pair


def plain(value):
    """Stock streams an array as lists."""
    if isinstance(value, pa.Table):
        return plain({"table": value.column_names, **value.to_pydict()})
    if isinstance(value, pd.DataFrame):
        return plain({"frame": list(value), **value.to_dict("list")})
    return {name: described(in_key_order(listed(item))) for name, item in value.items()}


def in_key_order(value):
    if isinstance(value, dict):
        # Stock forgets the path of an image whenever a step decodes it, even a renaming.
        return {key: in_key_order(value[key]) for key in sorted(value) if key != "path"}
    return list(map(in_key_order, value)) if isinstance(value, list) else value


def observed(folder, seed, check=None):
    """The story of one chain, and its results or the error that it ended in."""
    random_ = random.Random(seed)
    streaming, source = random_.random() < 0.8, random_.choice(SHARD_SETS)
    epoch, batch_size = random_.choice([0, 0, 0, 2]), random_.choice([0, 0, 4])
    length, stop = random_.randint(1, 5), random_.randint(1, 6)
    chain = Chain.__new__(Chain)
    chain.story = []
    try:
        chain.__init__(folder, random_, streaming, source, length)
        dataset, batch_size = chain.dataset, batch_size * chain.is_ordered
        chain.story.append(f"streaming={streaming} epoch={epoch} batch_size={batch_size}")

        def items():
            return map(plain, dataset.iter(batch_size) if batch_size else dataset)

        if streaming:
            dataset.set_epoch(epoch)
        found = {
            "features": dataset.features and dataset.features.to_dict(),
            "items": list(items()),
        }
        if streaming:
            head = list(islice(items(), stop))
            dataset.load_state_dict(json.loads(json.dumps(dataset.state_dict())))
            found["resumes"] = head + list(items()) == found["items"]
        if not chain.is_ordered:
            found["items"].sort(key=lambda item: repr(in_key_order(item)))
        found["stock_is_wrong"] = chain.stock_is_wrong
        if check and not (chain.is_batched or chain.was_formatted):
            check(dataset.with_format(None))
    except Exception as error:
        return " > ".join(chain.story), error
    return " > ".join(chain.story), found


BUILDER = "stock" if __name__ == "__main__" else "ours"

if __name__ == "__main__":
    datasets.disable_caching()
    folder, first, count = sys.argv[1], *map(int, sys.argv[2:])
    results = {seed: observed(folder, seed) for seed in range(first, first + count)}
    assert "webdataset_builder" not in sys.modules
    worked = {seed: result for seed, result in results.items() if isinstance(result[1], dict)}
    Path(folder, "stock.pickle").write_bytes(pickle.dumps(worked))
