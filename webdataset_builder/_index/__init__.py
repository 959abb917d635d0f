"""What is known of a shard before its rows: its index, and references into it."""
