"""Join the batches of several loaders that Lightning reads side by side."""

from functools import partial
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch
from lightning_dpx.errors import ConfigurationError, Notes


def combine(batch: object, devices: int, notes: Notes) -> tuple[GlobalBatch, list[GlobalBatch | None]]:
    """One global batch with the structure of ``batch``, and each loader's own (None once it has run out).

    Samples are counted by the first loader, as Lightning counts them.
    """
    if isinstance(batch, GlobalBatch):
        return batch, [batch]
    parts, structure = tree_flatten(batch)
    present = [part for part in parts if part is not None]
    sizes = [each.size for each in present]
    if min(sizes) < devices and len(set(sizes)) > 1:
        notes.warn(
            "short combined batch",
            f"Loaders read side by side gave batches of {sizes} samples, and the smallest does not reach all {devices} "
            "devices. Its first sample is repeated there, so this step depends on the device count. Pass "
            "drop_last=True to that loader.",
        )
    micro_batches = _zip(parts, structure, fresh=False)
    recut = partial(_zip, parts, structure, fresh=True) if all(each.recut for each in present) else None
    checksum = hash(tuple(each.checksum for each in present))
    return GlobalBatch(
        micro_batches, present[0].size, present[0].cursor, checksum, None, recut, present[0].micro_batch_size
    ), parts


def _zip(parts: list[GlobalBatch | None], structure: object, *, fresh: bool) -> list[list[MicroBatch]]:
    present = [part for part in parts if part is not None]
    cuts = [each.recut() if fresh and each.recut else each.micro_batches for each in present]
    sizes = [each.size for each in present]
    joined = []
    for own in zip(*cuts):
        if len({len(micro_batches) for micro_batches in own}) > 1:
            raise ConfigurationError(
                f"Loaders read side by side gave batches of {sizes} samples, which make different numbers of "
                "micro-batches. Give them one batch size and drop_last=True, or leave micro_batch_size out."
            )
        joined.append([_join(together, parts, structure) for together in zip(*own)])
    return joined


def _join(together: tuple[MicroBatch, ...], parts: list[GlobalBatch | None], structure: Any) -> MicroBatch:
    remaining = iter(together)
    batch = tree_unflatten([None if part is None else next(remaining).batch for part in parts], structure)
    return MicroBatch(batch, together[0].start, together[0].rows or max(micro_batch.rows for micro_batch in together))
