"""Patterns to the shards of each split, and what lies beside them."""
