"""Turn what a process has loaded into the global batch."""

import dataclasses
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.data.cutting import cut_dims, map_leaves, row_dim, tensors_in
from lightning_dpx.errors import ViewError
from lightning_dpx.view import origins, shortcuts  # noqa: F401  The second gives the tensors their operations.
from lightning_dpx.view.sliced import Sliced, cut_from
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.subclasses import inside, is_subclass, with_class_of, without_class
from lightning_dpx.view.view import View


class MetadataError(Exception):
    """A tensor of a slice has attributes, and only collating all rows can tell those of the global batch."""


def from_unsliced(batch: object, sizes: Collection[int], view: View) -> object:
    """Cut a batch of which this process has all rows. ``sizes`` are those of the loaders' batches."""

    def cut(tensor: Tensor) -> Tensor:
        dim = next(dims)
        if type(tensor) is Sliced and tensor.replica is None:
            return _taken_over(tensor, view)
        if dim is None:
            return tensor
        split = Split(dim, view.rows_of(tensor.shape[dim]))
        return cut_from(tensor, split.take(tensor), split, view)

    tensors = tensors_in(batch)
    if any(is_subclass(type(each)) for each in tensors):
        bare = iter(tensors_in(from_unsliced(map_leaves(batch, without_class), sizes, view)))
        return map_leaves(batch, lambda tensor: with_class_of(tensor, next(bare)))
    if any(type(each) is Sliced and each.replica is not None for each in tensors):
        batch = map_leaves(batch, _replica_if_gathered)
        tensors = tensors_in(batch)
    dims = iter(cut_dims(batch, tensors, sizes))
    return _with_origins(map_leaves(batch, cut), view)


def taken_over(batch: object, view: View) -> object:
    """Move a batch's sliced tensors from an earlier view to this one, and cut nothing."""

    def move(tensor: Tensor) -> Tensor:
        bare = _replica_if_gathered(without_class(tensor))
        return with_class_of(tensor, _taken_over(bare, view) if type(bare) is Sliced else bare)

    return _with_origins(map_leaves(batch, move), view)


def _replica_if_gathered(x: Tensor) -> Tensor:
    return x.replica if type(x) is Sliced and x.replica is not None else x


def _taken_over(x: Sliced, view: View) -> Sliced:
    x.view_.aliases.catch_up([x.local])
    moved = Sliced(x.local, x.split_, view)
    moved.layout_ = x.layout_
    return moved


def _with_origins(batch: object, view: View, path: str = "") -> object:
    """Give each tensor its key or place in the batch as its origin, since a dict's order may differ between ranks."""
    if view.names is None:
        return batch
    if type(tensor := inside(batch)) is Sliced:
        tensor.origin = origins.of_text(path)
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


def from_cut(batch: object, cuts: Sequence[tuple[int, int] | None], view: View) -> object:
    """Wrap the rows of a batch that another rank has collated. ``cuts`` has each tensor's dimension and length."""
    remaining = iter(cuts)

    def wrap(tensor: Tensor) -> Tensor:
        cut = next(remaining)
        return tensor if cut is None else Sliced(tensor, Split(cut[0], view.rows_of(cut[1])), view)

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
        bare = without_class(field)
        if not isinstance(bare, Tensor) or row_dim(bare, [max(1, rows.own)]) != 0:
            raise ViewError(f"The rows of the {type(field).__name__} in this batch cannot be told.")
        if bare is not field and vars(field):
            raise MetadataError(f"The {type(field).__name__} in this batch has attributes, which depend on all rows.")
        return with_class_of(field, Sliced(bare if rows.own else bare[:0], Split(0, rows), view))

    batch = _with_origins(map_leaves(batch, wrap, _is_field), view)
    if not texts:
        return batch
    columns = zip(*view.group.exchange(f"{VIEW} texts of a batch", texts))
    return map_leaves(batch, lambda field: type(field)(text for own in next(columns) for text in own), _is_texts)
