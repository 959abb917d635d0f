"""The files in which timm and open_clip record how many samples each shard holds."""

import json
import posixpath

COUNT_FILES = ("_info.json", "sizes.json", "info.json")


def read_count_file(name: str, data: bytes) -> dict[str, int]:
    """Counts by the shard's base name. Empty if the file only shares a count file's name."""
    try:
        content = json.loads(data)
        if name == "sizes.json":
            pairs = list(content.items())
        else:
            pairs = [
                pair
                for split in content["splits"].values()
                for pair in zip(split["filenames"], split["shard_lengths"], strict=True)
            ]
        counts = {posixpath.basename(shard): int(count) for shard, count in pairs}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return {}
    return {shard: count for shard, count in counts.items() if count >= 0}
