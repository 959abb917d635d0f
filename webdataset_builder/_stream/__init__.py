"""Batches in an order that can be divided and resumed."""
