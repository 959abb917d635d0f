"""The YAML at the top of a `README.md`, from which `load_dataset` learns a folder's splits."""

from collections.abc import Mapping
from typing import Any

import yaml


def card_text(
    paths: Mapping[str, str | list[str]],
    options: Mapping[str, Any] | None = None,
    dataset_info: Mapping[str, Any] | None = None,
) -> str:
    """`paths` are each split's patterns, relative to the card."""
    files = [{"split": split, "path": path} for split, path in paths.items()]
    card: dict[str, Any] = {
        "configs": [{"config_name": "default", "data_files": files, **(options or {})}]
    }
    if dataset_info:
        card["dataset_info"] = dataset_info
    return yaml.safe_dump(card, sort_keys=False, explicit_start=True) + "---\n"


def split_infos(counts: Mapping[str, int], sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    return [{"name": s, "num_bytes": sizes[s], "num_examples": n} for s, n in counts.items()]
