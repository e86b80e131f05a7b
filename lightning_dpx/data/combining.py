"""Join the batches of several loaders that Lightning reads side by side."""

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

    def join(together: tuple[MicroBatch, ...]) -> MicroBatch:
        remaining = iter(together)
        joined = tree_unflatten([None if part is None else next(remaining).batch for part in parts], structure)
        return MicroBatch(joined, together[0].start, together[0].rows or max(each.rows for each in together))

    def join_all(by_loader: list[list[list[MicroBatch]]]) -> list[list[MicroBatch]]:
        by_device = list(zip(*by_loader))
        if any(len(set(map(len, own))) > 1 for own in by_device):
            raise ConfigurationError(
                f"Loaders read side by side gave batches of {sizes} samples, which make different numbers of "
                "micro-batches. Give them one batch size and drop_last=True, or leave micro_batch_size out."
            )
        return [list(map(join, zip(*own))) for own in by_device]

    first = present[0]
    checksum = hash(tuple(each.checksum for each in present))
    combined = GlobalBatch(join_all([each.micro_batches for each in present]), first.size, first.cursor, checksum)
    combined.micro_batch_size = first.micro_batch_size
    if all(each.recut for each in present):
        combined.recut = lambda: join_all([each.recut() for each in present if each.recut])
    return combined, parts
