"""Find the rows in a batch that was collated unsliced."""

import copy
import dataclasses
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

_FEW_ELEMENTS = 256


def collates_rows_alone(loader: DataLoader) -> bool:
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None
    return is_plain and loader.collate_fn is default_collate


def map_leaves(batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = torch.is_tensor) -> Any:
    """The batch in new containers of the same classes. Objects of any other class are not looked into."""
    if is_leaf(batch):
        return change(batch)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, value in batch.items():
            mapped[key] = map_leaves(value, change, is_leaf)
        return mapped
    if type(batch) in (list, tuple):
        return type(batch)([map_leaves(each, change, is_leaf) for each in batch])
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(map_leaves(each, change, is_leaf) for each in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for name in (field.name for field in dataclasses.fields(batch) if hasattr(batch, field.name)):
            object.__setattr__(record, name, map_leaves(getattr(batch, name), change, is_leaf))
        return record
    return batch


def tensors_in(batch: object) -> list[Tensor]:
    """In the order of ``map_leaves``."""
    found: list[Tensor] = []
    map_leaves(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def row_dim(tensor: Tensor, sizes: Collection[int]) -> int | None:
    """The first dimension or, as with time first, the second, if it has a batch's size.

    Under the global view a wrong guess costs only speed, since it stays the same tensor.
    """
    if not _is_dense(tensor):
        return None
    return next((dim for dim, length in enumerate(tensor.shape[:2]) if length in sizes), None)


def cut_dims(batch: object, tensors: Sequence[Tensor], sizes: Collection[int]) -> list[int | None]:
    """The dimension along which the global view cuts each of a batch's ``tensors``, or None to replicate it.

    One without a row for each sample is cut by its own rows, such as pairs of texts or the nodes of graphs.
    """
    dims = [row_dim(tensor, sizes) for tensor in tensors]
    others = [place for place, tensor in enumerate(tensors) if dims[place] is None and _has_own_rows(tensor)]
    if others:
        of_samples: set[int] = set()  # In a list with an item a sample. An image's first dimension is no rows.
        map_leaves(
            batch,
            lambda samples: of_samples.update(map(id, tensors_in(samples))),
            lambda field: type(field) in (list, tuple) and len(field) in sizes,
        )
        for place in others:
            dims[place] = None if id(tensors[place]) in of_samples else 0
    return dims


def _has_own_rows(tensor: Tensor) -> bool:
    """Not a vector or a small table, which are cheap to replicate, nor the two rows of a graph's edges."""
    return _is_dense(tensor) and tensor.ndim > 1 and len(tensor) > 2 and tensor.numel() >= _FEW_ELEMENTS


def even_sizes(rows: int, devices: int) -> tuple[int, ...]:
    """How many of these rows each device gets. The first ones get one more."""
    each, extra = divmod(rows, devices)
    return (each + 1,) * extra + (each,) * (devices - extra)


def rows_of(batch: object, size: int, window: slice) -> Any:
    """About what collating only those samples would have given."""

    def is_column(field: object) -> bool:
        if isinstance(field, list | tuple):
            return len(field) == size and field is not batch and all(row_dim_of(each) is None for each in field)
        return isinstance(field, Tensor)

    def row_dim_of(field: object) -> int | None:
        return row_dim(field, [size]) if isinstance(field, Tensor) else None

    def cut(field: Any) -> object:
        if not isinstance(field, Tensor):
            return field[window]
        dim = row_dim_of(field)
        return field if dim is None else field[(slice(None),) * dim + (window,)].clone()

    return map_leaves(batch, cut, is_column)
