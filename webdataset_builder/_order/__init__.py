"""Counts, seed, epoch and rank to the samples to read, in order. Pure functions."""
