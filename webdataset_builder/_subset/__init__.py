"""Filters and joins: which samples count, and their side values."""
