"""Iterable datasets, and loaders that hand over finished batches."""
