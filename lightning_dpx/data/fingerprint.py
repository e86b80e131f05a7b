"""Checksums that tell whether two ranks, or two epochs, have the same data."""

import dataclasses
import zlib
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_SPARSE_VALUES = 1024
_PLAIN = (bool, int, float, str, bytes, type(None))


def index_checksum(indices: Any) -> int:
    try:
        return zlib.crc32(array("q", indices.tolist() if hasattr(indices, "tolist") else indices))
    except (TypeError, OverflowError):
        return content_checksum(indices)


def content_checksum(value: object, crc: int = 0, depth: int = 6, pick: Callable[[Any], Any] | None = None) -> int:
    """A checksum of the values in a sample, which ignores where they lie in memory. ``pick`` thins out its arrays."""
    if pick is not None and isinstance(value, torch.Tensor | np.ndarray):
        value = pick(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        flat = value.detach().cpu().flatten()
        return zlib.crc32(torch.empty_like(flat).copy_(flat).view(torch.uint8).numpy().data, crc) if len(flat) else crc
    if isinstance(value, np.ndarray | np.generic):
        return content_checksum(value.tolist(), crc) if value.dtype == object else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, _PLAIN):
        return zlib.crc32(repr(value).encode(), crc)
    parts: Any
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif hasattr(value, "tobytes"):  # Images.
        parts = [value.tobytes()]
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        crc = content_checksum(part, crc, depth - 1, pick)
    return crc


def thinned(array: torch.Tensor | np.ndarray) -> Any:
    """About a thousand of an array's entries, evenly spread."""
    if isinstance(array, torch.Tensor) and not (array.is_cpu and array.layout == torch.strided and not array.is_nested):
        return None  # Reading it would wait for its device.
    flat = array.reshape(-1)
    return flat[:: len(flat) // _SPARSE_VALUES | 1]


def sparse_checksum(value: object) -> int:
    """A ``content_checksum`` of so few values of each array that it can be taken of every batch."""
    return content_checksum(value, pick=thinned)


def row_checksums(batch: object, rows: int) -> tuple[int, ...]:
    """A checksum for each sample of a batch that somebody else has collated."""
    arrays = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim]
    columns = [array.cpu() if isinstance(array, torch.Tensor) else array for array in arrays if len(array) == rows]
    if not columns:
        return (content_checksum(batch),)
    return tuple(sparse_checksum([column[row] for column in columns]) for row in range(rows))
