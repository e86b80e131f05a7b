"""Find the checkpoint that a restarted job goes on from."""

import json
import os
import pickle
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from filelock import FileLock, Timeout
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.checkpoint.entry import KEY, Checkpoint
from lightning_dpx.checkpoint.files import PathLike, find_damage, locate, writing
from lightning_dpx.errors import CheckpointError, warn
from lightning_dpx.seeding import derive_seed

EARLIER_RUNS = "dpx-earlier"  # The subfolder into which `dpx train` moves a run that a new one replaces.
_VALID_SECONDS = 600  # Of a choice that one rank leaves for all. A file can go bad with the same size and time.

_Choice = tuple[str | None, list[str]]  # The chosen checkpoint, and the warnings about those that were passed over.


class Skipped:
    """A stand-in for the classes in a pickle, so that reading one runs none of its code."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *args: object, **kwargs: object) -> "Skipped":
        return self


class _HeaderReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return Skipped

    def persistent_load(self, identity: object) -> None:
        return None


def _read_header(path: PathLike, *, verify: bool) -> Checkpoint:
    filesystem, stripped = locate(path)
    with filesystem.open(stripped, "rb") as file:
        if verify and (damage := find_damage(file)):
            raise CheckpointError(damage)
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            header = _HeaderReader(archive.open(name)).load()
    if not isinstance(header, dict) or "global_step" not in header:
        raise CheckpointError("it is not a Lightning checkpoint")
    return header


def try_header(path: PathLike) -> Checkpoint | None:
    """A checkpoint's plain values, without its tensors or objects. None for a missing file, or one of another kind."""
    try:
        return _read_header(path, verify=False)
    except Exception:
        return None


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
    return furthest_of(list_checkpoints(folder), folder)


def list_checkpoints(folder: PathLike) -> list[str]:
    """The paths or URLs of all ``.ckpt`` files under a folder, except those of replaced runs."""
    filesystem, root = locate(folder)
    found = filesystem.find(root) if filesystem.exists(root) else []
    paths = [path for path in found if path.endswith(".ckpt") and EARLIER_RUNS not in Path(path[len(root) :]).parts]
    return paths if isinstance(filesystem, LocalFileSystem) else [filesystem.unstrip_protocol(path) for path in paths]


def furthest_of(paths: list[str], folder: PathLike) -> str | None:
    """The furthest of these checkpoints that training can resume from. Ranks share the answer through ``folder``."""
    filesystem, root = locate(folder)
    has_other_ranks = any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    if dist.is_available() and dist.is_initialized():
        has_other_ranks = dist.get_world_size() > 1
    is_shared = paths and isinstance(filesystem, LocalFileSystem) and has_other_ranks
    path, warnings = _choose_once(Path(root), paths) if is_shared else _choose(paths)
    for message in warnings:
        warn(message)
    return path


def _choose_once(folder: Path, paths: list[str]) -> _Choice:
    """Let one rank choose for all, although they are not connected yet. Where locks or writes fail, each chooses.

    Whoever comes first takes a lock in the folder, and leaves its answer there. No rank waits for one that never calls.
    """
    answer = folder / ".dpx-latest.json"
    choice = None
    with suppress(OSError, NotImplementedError):
        stats = {path: os.stat(path) for path in sorted(paths)}
        listing = derive_seed(repr([(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]))
        lock = FileLock(answer.with_suffix(".lock"))
        while choice is None and (choice := _read_choice(answer, listing)) is None:
            with suppress(Timeout), lock.acquire(timeout=0.5, poll_interval=0.25):
                if (choice := _read_choice(answer, listing)) is None:
                    choice = _choose(paths)
                    with writing(answer) as file:
                        file.write(json.dumps([listing, time.time(), *choice]).encode())
    return choice or _choose(paths)


def _read_choice(answer: Path, listing: int) -> _Choice | None:
    try:
        its_listing, written, path, warnings = json.loads(answer.read_text())
    except (FileNotFoundError, ValueError):
        return None
    return (path, warnings) if its_listing == listing and abs(time.time() - written) < _VALID_SECONDS else None


def _choose(paths: list[str]) -> _Choice:
    warnings = []

    def read(path: str, *, verify: bool) -> Checkpoint | None:
        try:
            return _read_header(path, verify=verify)
        except Exception as error:  # A damaged file can fail in any way.
            cause = f"{type(error).__name__}: {error}"
            warnings.append(f"Passing over the checkpoint {path}, which cannot be loaded ({cause}).")
            return None

    candidates = []
    for path in paths:
        if (header := read(path, verify=False)) and "optimizer_states" in header:
            if header.get(KEY, {}).get("finite", True):
                candidates.append((_progress(header), _modified(path), path))
            else:
                warnings.append(f"Passing over the checkpoint {path}: its weights are not finite.")
    for progress, _, path in sorted(candidates, reverse=True):
        if read(path, verify=True):
            for (is_complete, *other_progress), _, other in candidates:
                if not is_complete and tuple(other_progress) > progress[1:]:
                    warnings.append(f"Passing over the checkpoint {other}: a failure left its step half done.")
            return path, warnings
    return None, warnings


def _modified(path: str) -> float:
    filesystem, stripped = locate(path)
    with suppress(NotImplementedError):
        return filesystem.modified(stripped).timestamp()
    return 0.0
