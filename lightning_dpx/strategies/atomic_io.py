"""The default way to write a checkpoint."""

from typing import TYPE_CHECKING, Any

import fsspec
import torch

from lightning_dpx.checkpoint.files import local_path, save_atomically

if TYPE_CHECKING:
    from lightning.pytorch.plugins import TorchCheckpointIO as _TorchCheckpointIO
else:
    _TorchCheckpointIO = object


class AtomicWrites(_TorchCheckpointIO):
    """Lightning's own writer stages the file in the system's temp folder, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options needs a CheckpointIO plugin of your own, which knows what they mean.")
        if (local := local_path(path)) is not None:
            save_atomically(checkpoint, local)
            return
        filesystem, remote = fsspec.core.url_to_fs(str(path))
        filesystem.makedirs(filesystem._parent(remote), exist_ok=True)
        with filesystem.transaction, filesystem.open(remote, "wb") as file:
            torch.save(checkpoint, file)
