"""Read a call's checkpoint before ``setup``, whose random split needs the checkpoint's seed."""

import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Mapping

import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import find
from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.files import PathLike, damage_of, damaged, is_file, locate
from lightning_dpx.comm.group import Group
from lightning_dpx.errors import ConfigurationError


def load_early(
    trainer: Trainer, group: Group, path: PathLike | None, options: Mapping[str, object]
) -> Checkpoint | None:
    """Load a call's checkpoint with ``load_checkpoint``'s ``options``. All ranks call this, also for None."""
    own_damage = damage_of(path) if path and group.rank == 0 else None
    if damage := group.broadcast("checking a checkpoint", own_damage):
        raise damaged(str(path), damage)
    checkpoint = _load(trainer, path, options) if path else None
    steps = group.exchange("loading a checkpoint", checkpoint and checkpoint.get("global_step"))
    if len(set(steps)) > 1:
        raise ConfigurationError(
            f"The ranks were given different checkpoints: by rank, they hold the steps {steps}. Pass the same "
            "ckpt_path everywhere, on a file system that all nodes can read."
        )
    return checkpoint


def load_mapped(path: PathLike, weights_only: bool | None = False) -> Checkpoint | None:
    """Map a checkpoint into memory, so that a rank reads only its own rows. None if it is no file of that kind.

    The default of ``weights_only`` is that of the versions of Lightning that do not pass it.
    """
    if os.fspath(path).startswith(("http://", "https://")) or not is_file(path):
        return None
    filesystem, local = locate(path)
    with tempfile.TemporaryDirectory(prefix="dpx-") as folder:  # A mapped file outlasts its name.
        if not isinstance(filesystem, LocalFileSystem):
            filesystem.get_file(local, local := os.path.join(folder, "checkpoint"))
        return torch.load(local, "cpu", mmap=True, weights_only=weights_only) if zipfile.is_zipfile(local) else None


def _load(trainer: Trainer, path: PathLike, options: Mapping[str, object]) -> Checkpoint | None:
    load: Callable[..., Checkpoint] = trainer.strategy.load_checkpoint
    try:
        with find(trainer, "utilities.migration.pl_legacy_patch")():
            return load(path, **options)
    except FileNotFoundError:
        return None  # prepare_data may yet fetch it, so this is left to Lightning.
    except (EOFError, RuntimeError, KeyError, IndexError, pickle.UnpicklingError) as error:
        if "Unsupported global" in str(error):  # The file is sound, and torch's own advice fits.
            raise
        raise damaged(path, f"{type(error).__name__}: {str(error).strip()[-200:]}") from error
