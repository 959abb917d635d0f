"""The files in which timm and open_clip record how many samples each shard holds."""

import json
import posixpath

COUNT_FILES = ("_info.json", "sizes.json", "info.json")


def read_count_file(name: str, data: bytes) -> dict[str, int] | None:
    """Counts by the shard's base name, or None if the file is malformed.

    Other tools write an `info.json` too, so one that lists no shards is merely empty.
    """
    try:
        content = json.loads(data)
        if name == "sizes.json":
            pairs = list(content.items())
        elif b'"shard_lengths"' not in data:
            return {}
        else:
            pairs = [
                pair
                for split in content["splits"].values()
                for pair in zip(split["filenames"], split["shard_lengths"], strict=True)
            ]
        counts = {posixpath.basename(shard): int(count) for shard, count in pairs}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return counts if all(count >= 0 for count in counts.values()) else None
