"""Checksums that tell whether two ranks, or two epochs, have the same data."""

import dataclasses
import pickle
import types
import zlib
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_STATE_BUDGET = 32 * 2**20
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
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif hasattr(value, "tobytes"):  # Images.
        parts = [value.tobytes()]
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        crc = content_checksum(part, crc, depth - 1, pick)
    return crc


def _thinned(array: torch.Tensor | np.ndarray) -> Any:
    if isinstance(array, torch.Tensor) and not (array.is_cpu and array.layout == torch.strided and not array.is_nested):
        return None  # Reading it would wait for its device.
    flat = array.reshape(-1)
    return flat[:: len(flat) // _SPARSE_VALUES | 1]


def sparse_checksum(value: object) -> int:
    """Like ``content_checksum``, from so few values of each array that it can be taken of every batch."""
    return content_checksum(value, pick=_thinned)


def row_checksums(batch: object, rows: int) -> tuple[int, ...]:
    """A checksum for each sample of a batch that somebody else has collated."""
    arrays = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim]
    columns = [array.cpu() if isinstance(array, torch.Tensor) else array for array in arrays if len(array) == rows]
    if not columns:
        return (content_checksum(batch),)
    return tuple(sparse_checksum([column[row] for column in columns]) for row in range(rows))


def _spread(rows: Any) -> Any:
    return rows[:: max(1, len(rows) // 64)]


def dataset_checksums(dataset: object, depth: int = 4) -> tuple[int, int]:
    """Checksums of a dataset's split and of the tensors that it holds, without loading a sample."""
    split = content = 0
    if isinstance(dataset, Subset):
        split = index_checksum(_spread(dataset.indices))
    elif isinstance(dataset, TensorDataset):
        content = content_checksum([_spread(tensor) for tensor in dataset.tensors])
    held = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    for inner in held if depth else ():
        if isinstance(inner, torch.utils.data.Dataset):
            inner_split, inner_content = dataset_checksums(inner, depth - 1)
            split = hash((split, inner_split))
            content = hash((content, inner_content))
    return split, content


class _Checksum:
    """A file that keeps only the checksum of what is written to it, up to a budget."""

    value = size = 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.size += view.nbytes
        if self.size > _STATE_BUDGET:
            raise OverflowError
        self.value = zlib.crc32(view, self.value)


class _StatePickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return tuple, ([value.data_ptr(), value._version, value.numpy(force=True)],)
        if value is tuple or value is _Opaque or not isinstance(value, type | types.FunctionType):
            return NotImplemented
        # A class attribute, global or closure can be the knob that a callback turns between epochs.
        state = []
        if isinstance(value, type):
            if not value.__module__.startswith(("torch", "numpy", "builtins", "pathlib")):
                held = (item for cls in value.__mro__[:-1] for item in vars(cls).values())
                state = [item for item in held if isinstance(item, (*_PLAIN, list, dict, types.FunctionType))]
        elif not value.__module__.startswith(("torch", "numpy", "typing", "copyreg")):
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            state = [item for item in named if not isinstance(item, types.ModuleType) and not callable(item)]
            state += [cell.cell_contents for cell in value.__closure__ or ()]
        return _Opaque, (), [id(value), state]


class _Opaque:
    """What classes and functions are written as. Nothing ever reads them back."""


def state_checksum(*objects: object) -> int | None:
    """A checksum of all that a worker would copy, or None where that is too large or cannot be seen."""
    sink = _Checksum()
    try:
        _StatePickler(sink, protocol=5).dump(objects)
    except Exception:  # Whatever stops the pickler, the answer is that workers restart, which is always right.
        return None
    return sink.value
