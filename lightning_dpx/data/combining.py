"""Join the loads of several loaders that Lightning reads side by side."""

from functools import partial
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_dpx.data.feed import Load, Piece
from lightning_dpx.errors import ConfigurationError, Notes


def combine(batch: Any, devices: int, notes: Notes) -> tuple[Load, list[Load | None]]:
    """One load whose pieces have the structure of ``batch``, and each loader's own (None once it has run out).

    Samples are counted by the first loader, as Lightning counts them.
    """
    if isinstance(batch, Load):
        return batch, [batch]
    parts, structure = tree_flatten(batch)
    loads = [part for part in parts if part is not None]
    sizes = [load.size for load in loads]
    if min(sizes) < devices and len(set(sizes)) > 1:
        notes.warn(
            "short combined batch",
            f"Loaders read side by side gave batches of {sizes} samples, and the smallest does not reach all {devices} "
            "devices. Its first sample is repeated there, so this step depends on the device count. Pass "
            "drop_last=True to that loader.",
        )
    pieces = _zip(parts, structure, fresh=False)
    recut = partial(_zip, parts, structure, fresh=True) if all(load.recut for load in loads) else None
    checksum = hash(tuple(load.checksum for load in loads))
    return Load(pieces, loads[0].size, loads[0].cursor, checksum, None, recut, loads[0].micro_batch_size), parts


def _zip(parts: list[Load | None], structure: Any, *, fresh: bool) -> list[list[Piece]]:
    loads = [part for part in parts if part is not None]
    cuts = [load.recut() if fresh and load.recut else load.pieces for load in loads]
    sizes = [load.size for load in loads]
    joined = []
    for own in zip(*cuts):
        if len({len(pieces) for pieces in own}) > 1:
            raise ConfigurationError(
                f"Loaders read side by side gave batches of {sizes} samples, which make different numbers of "
                "micro-batches. Give them one batch size and drop_last=True, or leave micro_batch_size out."
            )
        joined.append([_join(together, parts, structure) for together in zip(*own)])
    return joined


def _join(together: tuple[Piece, ...], parts: list[Load | None], structure: Any) -> Piece:
    remaining = iter(together)
    batch = tree_unflatten([None if part is None else next(remaining).batch for part in parts], structure)
    return Piece(batch, together[0].start, together[0].rows or max(piece.rows for piece in together))
