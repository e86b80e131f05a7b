"""Find the checkpoint that a restarted job goes on from."""

import os
import pickle
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.checkpoint.entry import KEY, Checkpoint
from lightning_dpx.checkpoint.files import PathLike, find_damage
from lightning_dpx.checkpoint.one_reader import Choice, choose_once
from lightning_dpx.errors import CheckpointError, warn


class _Skipped:
    """Takes the place of every class in a pickle, so that reading one runs none of its code."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *args: object, **kwargs: object) -> "_Skipped":
        return self


class _HeaderReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Skipped

    def persistent_load(self, identity: object) -> None:
        return None


def _read_header(filesystem: fsspec.AbstractFileSystem, path: str, *, verify: bool) -> Checkpoint:
    """A checkpoint's plain values, without its tensors or objects."""
    with filesystem.open(path, "rb") as file:
        if verify and (damage := find_damage(file)):
            raise CheckpointError(damage)
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            header = _HeaderReader(archive.open(name)).load()
    if not isinstance(header, dict) or "global_step" not in header:
        raise CheckpointError("it is not a Lightning checkpoint")
    return header


def _progress(header: Checkpoint) -> tuple[int, ...]:
    entry = header.get(KEY, {})
    position = entry.get("position") or {}
    epoch = position.get("epoch", header.get("epoch")) or 0
    return entry.get("whole", True), header["global_step"], position.get("total_batches", 0), epoch


def latest_checkpoint(folder: PathLike) -> str | None:
    """The furthest checkpoint under ``folder`` that training can resume from, or None.

    ``trainer.fit(model, ckpt_path=latest_checkpoint(folder))`` is all that a restartable job needs. Damaged files are
    passed over with a warning. Checkpoints that hold only weights, or weights that are not finite, do not count.
    One that a failure left half-way through a step counts only if there is no other.

    Of a job's ranks, the first to call it reads the files for all. A remote folder is read by each.
    """
    filesystem, root = fsspec.core.url_to_fs(os.fspath(folder))
    paths = [path for path in filesystem.find(root) if path.endswith(".ckpt")] if filesystem.exists(root) else []
    is_local = isinstance(filesystem, LocalFileSystem)
    choose = partial(_choose, filesystem, paths)
    choice = choose_once(Path(root), paths, choose) if paths and is_local and _is_one_of_several_ranks() else choose()
    for message in choice.warnings:
        warn(message)
    return choice.path if is_local or choice.path is None else filesystem.unstrip_protocol(choice.path)


def _is_one_of_several_ranks() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))


def _choose(filesystem: fsspec.AbstractFileSystem, paths: list[str]) -> Choice:
    warnings = []

    def try_header(path: str, *, verify: bool) -> Checkpoint | None:
        try:
            return _read_header(filesystem, path, verify=verify)
        except Exception as error:  # A damaged file can fail in any way.
            cause = f"{type(error).__name__}: {error}"
            warnings.append(f"Passing over the checkpoint {path}, which cannot be loaded ({cause}).")
            return None

    candidates = []
    for path in paths:
        if (header := try_header(path, verify=False)) and "optimizer_states" in header:
            if header.get(KEY, {}).get("finite", True):
                candidates.append((_progress(header), _modified(filesystem, path), path))
            else:
                warnings.append(f"Passing over the checkpoint {path}: its weights are not finite.")
    for progress, _, path in sorted(candidates, reverse=True):
        if try_header(path, verify=True):
            for (is_whole, *other_progress), _, other in candidates:
                if not is_whole and tuple(other_progress) > progress[1:]:
                    warnings.append(f"Passing over the checkpoint {other}: a failure left its step half done.")
            return Choice(path, warnings)
    return Choice(None, warnings)


def _modified(filesystem: fsspec.AbstractFileSystem, path: str) -> float:
    try:
        return filesystem.modified(path).timestamp()
    except NotImplementedError:
        return 0.0
