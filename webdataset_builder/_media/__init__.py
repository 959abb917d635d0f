"""Encoded bytes to pixels and sound."""
