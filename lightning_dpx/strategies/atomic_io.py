"""The default way to write a checkpoint."""

from typing import TYPE_CHECKING, Any

from lightning_dpx.checkpoint.files import save_atomically

if TYPE_CHECKING:
    from lightning.pytorch.plugins import TorchCheckpointIO as _TorchCheckpointIO
else:
    _TorchCheckpointIO = object


class AtomicWrites(_TorchCheckpointIO):
    """Lightning's own writer stages the file in the system's temp folder, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin of your own, which knows what they mean.")
        save_atomically(checkpoint, path)
