"""How many bytes are handled at a time. These sizes never change a row, or the order of rows."""

FIRST_PART = 256 << 10
"""A shard's first part is small, so that its first row comes soon."""
PART = 12 << 20
SMALLEST_PART = 2 << 20
"""Workers and lanes divide `PART` among them, down to this."""
LARGEST_PART = 32 << 20
"""Well under the 2 GB that an Arrow column can hold. A larger sample makes a part by itself."""
BUNDLED_SHARD = 256 << 10
"""Shards up to this size are read several at once."""
BUNDLE = 64
"""The most shards, not bytes, that are read at once."""
STEP = 32 << 20
"""A shuffle window is filled, and handed out, in steps of about this size."""
RESHARDED_SPAN = 32 << 20
