"""What is known of a shard before its rows: its sidecars, its index, references into it."""
