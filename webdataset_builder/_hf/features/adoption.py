"""Features from the classes of `datasets` to ours, with what those cannot store."""

from typing import Any

import datasets

from .base import Json, LikeParent, Origin, Ours, Value, leaves, map_leaves, recast
from .media import MEDIA, Audio, OurMedia


class ExportedJson(LikeParent, datasets.Json):
    """Reads exactly. It writes as its parent does, and is pickled as its parent."""

    decode_example = Json.decode_example

    def __deepcopy__(self, _: object) -> Any:
        return recast(self, ExportedJson)

    def __reduce__(self) -> tuple[Any, ...]:
        return datasets.Json, (self.decode, self.id)


class ExportedAudio(Audio):
    """Reads sound where stock's feature would ask for torchcodec."""


_OURS: list[type[Any]] = [Value, Json, *MEDIA.values()]


_SUBCLASSES = {cls.__bases__[-1]: cls for cls in _OURS}


_SUBCLASSES |= {ExportedJson: Json, ExportedAudio: Audio}


def adopt(features: Any, origin: Origin | None = None) -> Any:
    """A copy in our classes. Features that are ours keep their origin unless one is given."""

    def adopted(feature: Any) -> Any:
        cls = _SUBCLASSES.get(type(feature), type(feature) if isinstance(feature, Ours) else None)
        return recast(feature, cls, **({"origin": origin} if origin else {})) if cls else feature

    return map_leaves(features, adopted)


def origin_of(feature: Any) -> Origin | None:
    """None unless one of these features is ours."""
    ours = (f for f in leaves(feature) if isinstance(f, Ours) and type(f) is not ExportedAudio)
    return next((f.origin for f in ours), None)


def has_keywords(feature: Any) -> bool:
    return any(isinstance(leaf, OurMedia) and leaf.keywords for leaf in leaves(feature))


def columns_with_keywords(features: datasets.Features | None) -> dict[str, Any]:
    return {name: feature for name, feature in (features or {}).items() if has_keywords(feature)}


def with_keywords(features: datasets.Features, columns: dict[str, Any]) -> datasets.Features:
    """Features that were rebuilt from a schema, with the keywords that these columns had."""

    def plain(leaf: Any) -> Any:
        return recast(leaf, type(leaf), keywords=None) if isinstance(leaf, OurMedia) else leaf

    return datasets.Features(
        (name, columns[name] if name in columns and map_leaves(columns[name], plain) == f else f)
        for name, f in features.items()
    )


def as_export(features: datasets.Features) -> datasets.Features:
    """Features that can read our Parquet exports, for a dataset that may well be another's."""
    classes: dict[type, type] = {datasets.Json: ExportedJson}
    if not datasets.config.TORCHCODEC_AVAILABLE:
        classes[datasets.Audio] = ExportedAudio
    return map_leaves(features, lambda f: recast(f, classes[type(f)]) if type(f) in classes else f)
