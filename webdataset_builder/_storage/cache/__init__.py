"""Every copy of a shard on a local disk."""
