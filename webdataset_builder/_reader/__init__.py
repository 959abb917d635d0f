"""The one reader: shards in, Arrow tables out."""
