"""Turn what a process has loaded into the global batch."""

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.data.cutting import map_leaves, row_dim
from lightning_dpx.errors import ViewError
from lightning_dpx.view import dispatch, origins  # noqa: F401  The first gives the tensors their operations.
from lightning_dpx.view.fallback import cut_from, replica_of
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View


def from_unsliced(batch: object, rows: Mapping[int, Rows], view: View) -> object:
    """Cut a batch of which this process has all rows. ``rows`` are by the batch's size.

    A sliced tensor of an earlier view is taken over as it is.
    """

    def cut(tensor: Tensor) -> Tensor:
        if type(tensor) is Sliced and tensor.replica is None:
            tensor.view_.aliases.catch_up([tensor.local])
            taken_over = Sliced(tensor.local, tensor.split_, view)
            taken_over.layout_ = tensor.layout_
            return taken_over
        full = replica_of(tensor) if type(tensor) is Sliced else tensor
        if (dim := row_dim(full, rows)) is None:
            return full
        split = Split(dim, rows[full.shape[dim]])
        return cut_from(full, split.take(full), split, view)

    return _with_origins(map_leaves(batch, cut), view)


def _with_origins(batch: object, view: View, path: str = "") -> object:
    """Give each tensor its key or place in the batch as its origin, since a dict's order may differ between ranks."""
    if view.names is None:
        return batch
    if type(batch) is Sliced:
        batch.origin = origins.of_text(path)
    elif isinstance(batch, Mapping) or dataclasses.is_dataclass(batch):
        fields = (
            batch
            if isinstance(batch, Mapping)
            else {f.name: getattr(batch, f.name, None) for f in dataclasses.fields(batch)}
        )
        for key, field in fields.items():
            _with_origins(field, view, f"{path}/{key if isinstance(key, str | int) else ''}")
    elif isinstance(batch, list | tuple) and not _is_texts(batch):
        for place, field in enumerate(batch):
            _with_origins(field, view, f"{path}/{place}")
    return batch


def from_cut(batch: object, dims: Sequence[int | None], rows: Rows, view: View) -> object:
    """Wrap the rows of a batch that another rank has collated, and then cut along ``dims``."""
    remaining = iter(dims)

    def wrap(tensor: Tensor) -> Tensor:
        dim = next(remaining)
        return tensor if dim is None else Sliced(tensor, Split(dim, rows), view)

    return _with_origins(map_leaves(batch, wrap), view)


def _is_texts(field: Any) -> bool:
    return type(field) in (list, tuple) and len(field) > 0 and all(isinstance(each, str | bytes) for each in field)


def _is_field(field: object) -> bool:
    is_container = type(field) in (list, tuple) or isinstance(field, MutableMapping) or hasattr(field, "_make")
    return _is_texts(field) or not is_container


def from_slice(batch: Any, rows: Rows, view: View) -> object:
    """Wrap the rows that ``default_collate`` has joined: tensors with a row a sample, and sequences of texts.

    A rank without rows has loaded a stand-in, for the shapes.
    """
    texts: list[Any] = []

    def wrap(field: Any) -> object:
        if _is_texts(field):
            texts.append(field[: rows.own])
            return field
        if not isinstance(field, Tensor) or row_dim(field, [max(1, rows.own)]) != 0:
            raise ViewError(f"The rows of the {type(field).__name__} in this batch cannot be told.")
        return Sliced(field if rows.own else field[:0], Split(0, rows), view)

    batch = _with_origins(map_leaves(batch, wrap, _is_field), view)
    if not texts:
        return batch
    columns = zip(*view.group.exchange(f"{VIEW} texts of a batch", texts))
    return map_leaves(batch, lambda field: type(field)(text for own in next(columns) for text in own), _is_texts)
