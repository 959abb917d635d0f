"""Keeps the keywords of `Image` with their columns, and out of what is stored."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import PIL.Image

from ..features.base import LISTS, leaves, map_leaves, recast
from ..features.media import Frame, Image
from .decoding import decode_all
from .values import Row


def resizes(feature: Any) -> bool:
    return any(isinstance(leaf, Image) and leaf.resize for leaf in leaves(feature))


def resizing_columns(features: datasets.Features | None) -> dict[str, Any]:
    return {name: feature for name, feature in (features or {}).items() if resizes(feature)}


def with_resizing(features: datasets.Features, columns: dict[str, Any]) -> datasets.Features:
    """Features that were rebuilt from a schema, with the keywords that these columns had."""

    def plain(leaf: Any) -> Any:
        return recast(leaf, type(leaf), resize=None) if isinstance(leaf, Image) else leaf

    return datasets.Features(
        (name, columns[name] if name in columns and map_leaves(columns[name], plain) == f else f)
        for name, f in features.items()
    )


def is_list_of_images(feature: Any) -> bool:
    """Whether it is a list of resized images, or a list of such lists."""
    if not isinstance(feature, LISTS):
        return False
    item = feature.feature
    return resizes(item) and item.decode if isinstance(item, Image) else is_list_of_images(item)


def decode_list(items: Any, feature: Any) -> list[Any] | None:
    """A cached list of images. The frames of a clip share one fresh draw."""
    if items is None:
        return None
    if not isinstance(feature.feature, Image):
        return [decode_list(item, feature.feature) for item in items]
    if feature.feature.is_frame:
        seed = secrets.token_hex(8)
        items = [item and Frame(item, seed) for item in items]
    return decode_all(list(items), feature.feature)


def resized_rows(rows: Iterable[tuple[Any, Row]], features: Any) -> Iterator[tuple[Any, Row]]:
    """`datasets` casts nothing that a `map` with features has made, so it is resized here."""
    columns = resizing_columns(features)

    def resized(value: Any, feature: Any) -> Any:
        if isinstance(value, list) and isinstance(feature, LISTS):
            return [resized(item, feature.feature) for item in value]
        is_image = isinstance(value, PIL.Image.Image) and isinstance(feature, Image)
        return feature.cast_image(value) if is_image and feature.decode else value

    for key, row in rows:
        yield key, row | {n: resized(row[n], f) for n, f in columns.items() if n in row}


def unresized(value: Any) -> Any:
    """A value with the stored member in place of each resized image that nobody has changed.

    A cached `map` writes back every image that its function has looked at.
    """
    if isinstance(value, list):
        return list(map(unresized, value))
    if isinstance(value, dict):
        return {key: unresized(item) for key, item in value.items()}
    stored, pixels = getattr(value, "resized_from", (None, ()))
    return dict(stored) if stored and np.array_equal(value, pixels) else value
