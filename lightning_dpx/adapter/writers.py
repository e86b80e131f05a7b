"""Lightning's ``CheckpointIO`` plugins: the default one, and waiting for an asynchronous one."""

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import override

from lightning_dpx.adapter.lightning_types import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.files import PathLike, writing


class AtomicWrites(TorchCheckpointIO):
    """An atomic checkpoint writer. Lightning's stages files in the temp folder, and swallows a PermissionError."""

    @override
    def save_checkpoint(self, checkpoint: Checkpoint, path: PathLike, storage_options: object = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin of your own, which knows what they mean.")
        with writing(path) as file:  # Through a file object, a full disk raises the OSError that says so.
            torch.save(checkpoint, file)


def _asynchronous(io: Any) -> AsyncCheckpointIO | None:
    while io is not None and not hasattr(io, "_executor"):
        io = getattr(io, "checkpoint_io", None)
    return io


def after_successful_writes(io: CheckpointIO, action: Callable[[], None]) -> None:
    """Queue ``action`` behind the writes of an ``AsyncCheckpointIO``. With any other plugin they are done."""
    writer = _asynchronous(io)

    def guarded() -> None:
        if writer is None or writer._error is None:
            action()

    if writer is None or writer._executor is None:
        guarded()
    else:
        writer._executor.submit(guarded)


def wait_for_writes(io: CheckpointIO) -> None:
    writer = _asynchronous(io)
    if writer is None:
        io.teardown()  # A plugin of the user's own may write in the background too.
        return
    if writer._executor is not None:
        writer._executor.submit(int).result()
    if writer._error is not None:
        raise writer._error
