"""Loads the shards in fixtures/, cached and streaming, and prints their features and a batch."""

import tempfile
from pathlib import Path

import datasets

import webdataset_builder

SHARDS = str(Path(__file__).parents[1] / "fixtures" / "*.tar")

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # The demo stays offline.
webdataset_builder.register()

with tempfile.TemporaryDirectory() as cache:
    cached = datasets.load_dataset("webdataset", data_files=SHARDS, split="train", cache_dir=cache)
    print(f"Features of the {len(cached)} samples:")
    for name, feature in cached.features.items():
        print(f"  {name}: {feature}")

stream = datasets.load_dataset("webdataset", data_files=SHARDS, split="train", streaming=True)
batch = next(stream.with_format("numpy").iter(4))
print("A streamed batch:")
print("  png: ", batch["png"].shape)
print("  flac:", [sound["array"].shape for sound in batch["flac"]])
print("  cls: ", batch["cls"])
print("  txt: ", batch["txt"])
