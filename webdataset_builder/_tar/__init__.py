"""Bytes to a table of members, members to a table of samples, and index formats. No I/O."""
