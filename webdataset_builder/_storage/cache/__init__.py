"""The shard cache."""
