"""The YAML at the top of a `README.md`, from which a load learns a folder's splits and features."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets
import yaml

from .._columns.selection import Selection
from .._columns.types import JSON, NULL, Media, Schema, Type
from .._errors import ShardError
from .._index.shard import Shard
from .._options import Options
from .._storage.storage import Storage
from .features.base import map_leaves, recast
from .features.media import MEDIA
from .features.schemas import declared_schema, features_of

# Marks a card whose features were made from every value, so that its narrow types can be trusted.
EXACT_MARK = "webdataset-builder-card-1"
LARGEST_CARD = 16 << 20


def card_text(
    paths: Mapping[str, str | list[str]],
    options: Options | None = None,
    features: datasets.Features | None = None,
    amounts: Mapping[str, tuple[int, int]] | None = None,
) -> str:
    """`paths` are each split's patterns, relative to the card. `amounts` are its rows and bytes."""
    files = [{"split": split, "path": path} for split, path in paths.items()]
    config = {"config_name": "default", "data_files": files}
    card: dict[str, Any] = {"configs": [config | (options or Options()).of_format()]}
    if features:
        splits = [
            {"name": split, "num_bytes": size, "num_examples": count}
            for split, (count, size) in (amounts or {}).items()
        ]
        listed = features._to_yaml_list()
        card["dataset_info"] = {"builder_name": EXACT_MARK, "features": listed, "splits": splits}
    return yaml.safe_dump(card, sort_keys=False, explicit_start=True) + "---\n"


def card_features(
    schema: Schema, known: Mapping[str, Any] | None = None, is_exact: bool = False
) -> datasets.Features:
    """The features for a card: the `known` ones wherever they hold the schema's values."""

    def decoding(feature: Any) -> Any:
        is_off = getattr(feature, "decode", None) is False
        return recast(feature, type(feature), decode=True) if is_off else feature

    declared = declared_schema(known or {})
    describable = {n: _describable(type_, declared.get(n, NULL)) for n, type_ in schema.items()}
    return map_leaves(features_of(describable, known, is_exact), decoding)


def has_seen(card: datasets.DatasetInfo, shards: Sequence[Shard], options: Options) -> bool:
    """Whether a card was made from all values of a load. A shard added later has no count."""
    are_counted = all(shard.count is not None for shard in shards)
    has_new_values = options.join is not None or options.decoders
    return card.builder_name == EXACT_MARK and are_counted and not has_new_values


def with_columns(card: datasets.DatasetInfo, selection: Selection) -> datasets.Features:
    """A card's features under the names that `columns` gives to their fields."""
    if not (card.features and selection.feeds):
        return card.features
    fields = {name: feed.fields for name, feed in selection.feeds.items() if not feed.pattern}
    found = {
        name: [card.features[f] for f in each if f in card.features]
        for name, each in fields.items()
    }
    return datasets.Features({name: each[0] for name, each in found.items() if len(each) == 1})


def card_beside(shards: Sequence[Shard], storage: Storage) -> datasets.DatasetInfo:
    """The card of the folder that `write` made these shards in. Empty for any other shards."""
    folders = {posixpath.dirname(shard.url) for shard in shards}
    names = [re.fullmatch(r"(.+)-\d{6,}\.tar", posixpath.basename(shard.url)) for shard in shards]
    if len(folders) == 1 and all(names) and any(shard.count for shard in shards):
        # Any README may lie there, and a malformed one raises any of these.
        with suppress(ShardError, yaml.YAMLError, LookupError, TypeError, ValueError):
            text = storage.uncached(f"{folders.pop()}/README.md").read(0, LARGEST_CARD).tobytes()
            card: Any = next(yaml.safe_load_all(text), None)
            [config] = card["configs"]
            paths = {files["path"] for files in config["data_files"]}
            # Under other options, such as `key_rule`, the features are those of other fields.
            if len(config) == 2 and {f"{name[1]}-*.tar" for name in names if name} <= paths:
                return datasets.DatasetInfo._from_yaml_dict(card["dataset_info"] | {"splits": None})
    return datasets.DatasetInfo()


def _describable(type_: Type, declared: Type) -> Type:
    """Where all values were None, the declared type stands."""
    if type_ == NULL and not (isinstance(declared, Media) and declared.kind not in MEDIA):
        type_ = declared
    if isinstance(type_, list):
        return [_describable(type_[0], declared[0] if isinstance(declared, list) else NULL)]
    if not isinstance(type_, dict):
        return type_
    items = declared if isinstance(declared, dict) else {}
    described = {key: _describable(item, items.get(key, NULL)) for key, item in type_.items()}
    # A card cannot describe an object that has no keys, or the key that marks a feature.
    return described if described and "_type" not in described else JSON
