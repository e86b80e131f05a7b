"""Steps that take ``dataloader_iter``, and fetch their own batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lightning_dpx.data.feed import Load, Piece
from lightning_dpx.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def require_whole_batches(run: "Run", hook: str) -> None:
    if run.crew.layout.devices > 1 or run.options.micro_batch_size is not None:
        raise ConfigurationError(
            f"{hook}(dataloader_iter) fetches its own batches, so the strategy cannot tell what its slices or "
            'micro-batches weigh. Take a batch as the argument, run on one device, or use the strategy "ddp".'
        )


@contextmanager
def own_fetching(run: "Run", place: tuple[int | str, ...]) -> Iterator[None]:
    """Stands for the step's batch, which is not known yet. Lightning makes its logs give their own sizes."""
    run.take(Load([[Piece(None, 0, 1)]], 1), place, watched=False)
    try:
        yield
    finally:
        if hasattr(run, "batch"):  # The step's own StopIteration skips Lightning's end of the batch.
            run.release()
