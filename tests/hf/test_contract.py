"""All that we rely on in `datasets`, beyond its documented interface.

This runs at both ends of the supported range, on a plain install: it must not need torch.
"""

import inspect
import json
import pickle
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Features, IterableDataset, Value
from datasets.distributed import split_dataset_by_node

import webdataset_builder
from tests.support import image_bytes, keys, npy_bytes, sound_bytes, write_tar
from webdataset_builder._hf import cached, internals
from webdataset_builder._hf.install import SUPPORTED_DATASETS

BUILDER = datasets.ArrowBasedBuilder

# What we call, wrap or override, and the parameters that each begins with.
SIGNATURES = [
    (internals.Node.shard_data_sources, "self num_shards index contiguous"),
    (internals.Node.split_shard_indices_by_worker, "self num_shards index contiguous"),
    (internals.Node.shuffle_data_sources, "self generator"),
    (internals.Node.reshard_data_sources, "self"),
    (internals.find("arrow_writer:TypedSequence"), "data type try_type"),
    (internals.find("table:embed_array_storage"), "array"),
    (internals.find("combine:_concatenate_map_style_datasets"), "dsets"),
    (internals.DataFilesList.__init__, "self data_files origin_metadata"),
    (
        internals.DataFilesList.from_patterns,
        "patterns base_path allowed_extensions download_config",
    ),
    (internals.encode_nested_example, "schema obj level"),
    (internals.decode_nested_example, "schema obj token_per_repo_id"),
    (internals.cast_array_to_feature, "array"),
    (internals.hash_url_to_filename, "url"),
    (internals.require_decoding, "feature ignore_decode_attribute"),
    (datasets.load.infer_module_for_data_files_list, "data_files_list"),
    (IterableDataset._prepare_ex_iterable_for_iteration, "self batch_size drop_last_batch"),
    (IterableDataset.decode, "self enable num_threads"),
    (IterableDataset.iter, "self batch_size drop_last_batch"),
    (
        IterableDataset.filter,
        "self function with_indices input_columns batched batch_size fn_kwargs",
    ),
    (Features.decode_example, "self example"),
    (Features.decode_batch, "self batch"),
    (Features.decode_column, "self column column_name"),
    (BUILDER._create_builder_config, "self config_name"),
    (BUILDER._load_info, "self"),
    (BUILDER._as_dataset, "self split in_memory"),
    (BUILDER._download_and_prepare, "self dl_manager verification_mode"),
    (BUILDER._prepare_split, "self split_generator file_format"),
    (BUILDER._prepare_split_single, "self gen_kwargs"),
    (BUILDER._get_examples_iterable_for_split, "self split_generator"),
]


def named(value):
    return getattr(value, "__qualname__", "")


@pytest.mark.parametrize(("function", "names"), SIGNATURES, ids=named)
def test_leading_parameters(function, names):
    assert list(inspect.signature(function).parameters)[: len(names.split())] == names.split()


def test_nothing_that_we_look_for_has_changed():
    missing = cached.WRAPPERS.missing()
    assert [*internals.builder_changes(), *internals.stream_changes(), *missing] == []


def test_the_version_is_supported():
    assert SUPPORTED_DATASETS.contains(datasets.__version__, prereleases=True)


def test_tables():
    tables = internals.packaged_modules
    module, version = tables._PACKAGED_DATASETS_MODULES["webdataset"]
    assert module.endswith(".webdataset") and isinstance(version, str)
    assert tables._EXTENSION_TO_MODULE[".tar"] == ("webdataset", {})
    assert ".tar" in tables._MODULE_TO_EXTENSIONS["webdataset"]
    assert ".tar" in tables._ALL_ALLOWED_EXTENSIONS


def test_features_on_a_card():
    features = Features(a=datasets.Json(), b=datasets.Image(), c=datasets.List(Value("float16")))
    assert Features._from_yaml_list(features._to_yaml_list()) == features


def test_storage_types():
    media = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    kinds = datasets.Image(), datasets.Audio(), datasets.Video(), datasets.Mesh()
    assert [internals.get_nested_type(kind) for kind in kinds] == [media] * 4
    assert internals.get_nested_type(datasets.Json()) == pa.json_()
    assert isinstance(datasets.Array2D((1, 1), "int8"), internals.ArrayXD)


def test_formatters():
    formatter = internals.get_formatter("numpy")
    assert formatter._tensorize(np.ones(2)).dtype == np.float32
    assert formatter._consolidate([np.ones(2)] * 3).shape == (3, 2)
    assert formatter._recursive_tensorize([[1], [2]]).shape == (2, 1)


def test_a_chain_of_tables_ends_in_rebatching_and_formatting():
    stream = datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset().with_format("numpy")
    last = stream._prepare_ex_iterable_for_iteration(3, True)
    assert type(last).__name__ == "FormattedExamplesIterable"
    assert (last.formatting.is_tensor, last.force_convert_to_python) == (True, False)
    assert type(last.ex_iterable).__name__ == "RebatchedArrowExamplesIterable"
    assert (last.ex_iterable.batch_size, last.ex_iterable.drop_last_batch) == (3, True)
    assert stream.state_dict().keys() == {"examples_iterable", "epoch"}
    assert stream._starting_state_dict is None


COUNT = 12


@pytest.fixture
def folder(tmp_path):
    for start in (0, COUNT // 2):
        members = {}
        for n in range(start, start + COUNT // 2):
            members |= {
                f"{n}.cls": b"%d" % n,
                f"{n}.png": image_bytes(n),
                f"{n}.flac": sound_bytes(n),
                f"{n}.npy": npy_bytes(np.full((2, 2), n, np.float32)),
                f"{n}.json": json.dumps([n / 7, "1"]).encode(),
            }
        write_tar(tmp_path / f"{start}.tar", members)
    webdataset_builder.register()
    return str(tmp_path)


def numbers(rows):
    found = []
    for row in rows:
        n = row["cls"]
        assert (row["png"].size, row["json"]) == ((12, 8), [n / 7, "1"])
        assert np.array_equal(row["npy"], [[n, n], [n, n]])
        assert row["flac"]["array"].shape == (1600,)
        found.append(n)
    return found


def test_end_to_end(folder, streaming):
    dataset = datasets.load_dataset(folder, split="train", streaming=streaming)
    assert numbers(pickle.loads(pickle.dumps(dataset))) == list(range(COUNT))
    assert numbers(dataset.map(dict).skip(1).take(2)) == [1, 2]
    assert numbers(dataset.filter(lambda n: n > 9, input_columns="cls")) == [10, 11]
    assert sorted(numbers(dataset.shuffle(seed=0))) == list(range(COUNT))
    assert numbers(datasets.interleave_datasets([dataset, dataset]).take(3)) == [0, 0, 1]
    assert numbers(split_dataset_by_node(dataset, 1, 2)) == list(range(COUNT // 2, COUNT))
    batch = next(dataset.remove_columns("flac").with_format("numpy").iter(8))
    assert (batch["png"].shape, batch["npy"].shape) == ((8, 8, 12, 3), (8, 2, 2))
    assert list(map(len, dataset.with_format("arrow").iter(8))) == [8, 4]
    resampled = dataset.cast_column("flac", webdataset_builder.Audio(sampling_rate=8000))
    assert next(iter(resampled))["flac"]["sampling_rate"] == 8000


@pytest.mark.parametrize("options", [{}, {"shuffle": 4}])
def test_a_stream_resumes_in_a_later_epoch(folder, options):
    def stream():
        dataset = datasets.load_dataset(folder, split="train", streaming=True, **options).map(dict)
        dataset.set_epoch(1)
        return dataset

    first, second = stream(), stream()
    head = keys(islice(first, 5))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + keys(second) == keys(stream())


def test_saving(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    datasets.load_dataset(folder, split="train", media="reference").save_to_disk(out / "saved")
    datasets.load_dataset_builder(folder).download_and_prepare(out / "pq", file_format="parquet")
    saved = datasets.load_from_disk(out / "saved")
    parquet = datasets.Dataset.from_parquet(str(out / "pq" / "*.parquet"))
    assert saved.data["png"][0]["bytes"].as_py() == image_bytes(0)
    assert numbers(saved) == numbers(parquet) == list(range(COUNT))
