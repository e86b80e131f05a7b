"""Turn what a rank has loaded into the global batch."""

import copy
from collections.abc import MutableMapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.view import dispatch  # noqa: F401  It gives Sliced its operations.
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.tensor import Sliced, View


def from_whole(batch: object, rows: Rows, view: View) -> object:
    """Every tensor that starts with the batch's size is cut. A wrong guess is harmless: it stays the same tensor."""
    split = Split(0, rows)

    def cut(tensor: Tensor) -> Tensor:
        has_rows = type(tensor) is Tensor and not tensor.is_sparse and tensor.shape[:1] == (rows.total,)
        return Sliced(split.cut(tensor), split, view) if has_rows else tensor

    return apply_to_collection(batch, Tensor, cut, allow_frozen=True)


def from_slice(batch: Any, rows: Rows, view: View) -> object:
    """Of what ``default_collate`` makes: tensors with a row a sample, and sequences with a text a sample.

    A rank without rows has loaded a stand-in, for the shapes.
    """

    def join(field: Any) -> object:
        if isinstance(field, Tensor):
            return Sliced(field[: rows.own], Split(0, rows), view)
        if isinstance(field, MutableMapping):
            joined = copy.copy(field)  # The loader still holds its own, and would keep the sliced tensors alive.
            joined.update({key: join(value) for key, value in field.items()})
            return joined
        if not isinstance(field, list | tuple):
            raise ConfigurationError(
                f'view="global" cannot tell the rows of the {type(field).__name__} in this batch. Give the loader a '
                "collate_fn of your own, which may just call default_collate, so that batches are collated whole."
            )
        if field and isinstance(field[0], str | bytes):
            by_rank = view.group.exchange(f"{VIEW} texts of a batch", field[: rows.own])
            return type(field)(text for own in by_rank for text in own)
        make: Any = type(field)
        return make(*map(join, field)) if hasattr(field, "_fields") else make(map(join, field))

    return join(batch)
