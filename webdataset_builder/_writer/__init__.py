"""Samples to a folder of shards."""
