"""Put the batches or outputs of several parts back together, as one device would have had them."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class UnmergeableError(Exception):
    """An error for parts that have no common shape, or are of a type whose rows cannot be found."""


def count_rows(batch: object) -> int | None:
    """The first dimension of the first array in a batch that somebody else collated."""
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, list | tuple):
        return next((rows for rows in map(count_rows, batch) if rows is not None), len(batch))
    return None


def merge(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    """Concatenate arrays and per-sample lists, and average scalars by rows, through any nesting."""
    first = parts[0]
    if len(parts) == 1 or all(part is None for part in parts):
        return first
    if isinstance(first, Tensor | np.ndarray):
        return _merge_arrays(parts, rows)
    if any(type(part) is not type(first) for part in parts):
        raise UnmergeableError("the slices gave values of different types")
    if isinstance(first, Mapping):
        if any(part.keys() != first.keys() for part in parts):
            raise UnmergeableError("the slices gave different keys")
        merged: Any = copy.copy(first)
        for key in first:
            merged[key] = merge([part[key] for part in parts], rows)
        return merged
    if dataclasses.is_dataclass(first):
        merged = copy.copy(first)
        for field in dataclasses.fields(first):
            object.__setattr__(merged, field.name, merge([getattr(part, field.name) for part in parts], rows))
        return merged
    if isinstance(first, list | tuple):
        return _merge_sequences(parts, rows)
    if isinstance(first, float):
        return sum(part * count for part, count in zip(parts, rows)) / sum(rows)
    if isinstance(first, int | str) and all(part == first for part in parts):
        return first
    raise UnmergeableError(f"there is no rule for joining values of type {type(first).__name__}")


def _merge_arrays(parts: Sequence[Any], rows: Sequence[int]) -> object:
    first = parts[0]
    if not all(isinstance(part, Tensor if isinstance(first, Tensor) else np.ndarray) for part in parts):
        raise UnmergeableError("the slices gave values of different types")
    if isinstance(first, Tensor):
        parts = [part.to(first.device) for part in parts]
    if all(part.ndim == 0 for part in parts) and max(rows) > 1:
        return sum(part * count for part, count in zip(parts, rows)) / sum(rows)
    # squeeze() takes the batch dimension from a part of one row.
    ndim = max(1, *(part.ndim for part in parts))
    parts = [part[None] if count == 1 and part.ndim == ndim - 1 else part for part, count in zip(parts, rows)]
    shapes = [tuple(part.shape) for part in parts]
    dim = _row_dimension(shapes, rows)
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
        raise UnmergeableError(f"the slices have the shapes {shapes}")
    return torch.cat(list(parts), dim) if isinstance(first, Tensor) else np.concatenate(parts, dim)


def _row_dimension(shapes: list[tuple[int, ...]], rows: Sequence[int]) -> int:
    """The first dimension, unless it is fixed and another has each part's size, as in (time, batch, features)."""
    columns = list(zip(*shapes))
    matches = [dim for dim, sizes in enumerate(columns) if sizes == tuple(rows)]
    if not matches or len(set(columns[0])) > 1:
        return 0
    # With equal parts, a multiple of their size is more likely flattened rows, as in (batch x tokens, classes).
    return 0 if len(set(rows)) == 1 and rows[0] > 1 and columns[0][0] % rows[0] == 0 else matches[0]


def _merge_sequences(parts: Sequence[Any], rows: Sequence[int]) -> object:
    first = parts[0]
    same_length = all(len(part) == len(first) for part in parts)
    per_sample = all(len(part) == count for part, count in zip(parts, rows))
    # Two items from two rows could be (inputs, labels) or one item a sample: fields hold a value for each row.
    all_fields = all(count_rows(item) == count for part, count in zip(parts, rows) for item in part)
    plain = all(isinstance(item, str | int | float) for part in parts for item in part)
    if hasattr(first, "_fields") or (same_length and not plain and (all_fields or not per_sample)):
        fields = [merge(column, rows) for column in zip(*parts)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    return type(first)(item for part in parts for item in part)
