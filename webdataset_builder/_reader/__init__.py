"""The one reader: spans of shards in, Arrow batches out."""
