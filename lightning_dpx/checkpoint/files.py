"""Read and write checkpoint files, local or remote."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.checkpoint.atomic import replacing
from lightning_dpx.checkpoint.entry import KEY, Checkpoint
from lightning_dpx.errors import CheckpointError, warn

PathLike = str | os.PathLike[str]


def exists(path: PathLike) -> bool:
    filesystem, stripped = fsspec.core.url_to_fs(os.fspath(path))
    return bool(filesystem.exists(stripped))


def is_file(path: PathLike) -> bool:
    filesystem, stripped = fsspec.core.url_to_fs(os.fspath(path))
    return bool(filesystem.isfile(stripped))


@contextmanager
def writing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file, local or remote, that takes the place of ``path`` only once it is whole."""
    filesystem, stripped = fsspec.core.url_to_fs(os.fspath(path))
    if isinstance(filesystem, LocalFileSystem):
        with replacing(stripped) as temporary, temporary.open("wb") as file:
            yield file
        return
    filesystem.makedirs(filesystem._parent(stripped), exist_ok=True)
    with filesystem.transaction, filesystem.open(stripped, "wb") as file:
        yield file


def save_atomically(value: object, path: PathLike) -> None:
    with writing(path) as file:  # Through a file object, a full disk raises the OSError that says so.
        torch.save(value, file)


def find_damage(file: IO[bytes]) -> str | None:
    """What is wrong with a file of ``torch.save``, whose own loader ignores the checksums. Other formats pass."""
    start = file.read(2)
    if not start:
        return "it is empty"
    if start != b"PK":
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            checksummed = any(member.CRC for member in archive.infolist())
            record = archive.testzip() if checksummed else None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, RuntimeError, EOFError, zlib.error) as error:
        return f"it is cut off, or its index is damaged: {error}"
    return None if record is None else f"its record {record} does not match its checksum"


def damage_of(path: PathLike) -> str | None:
    """A web server may not let us seek, and a plugin may give a path its own meaning, so these pass unchecked."""
    if os.fspath(path).startswith(("http://", "https://")) or not is_file(path):
        return None
    filesystem, stripped = fsspec.core.url_to_fs(os.fspath(path))
    with filesystem.open(stripped, "rb") as file:
        return find_damage(file)


def damaged(path: PathLike, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} cannot be loaded ({cause}). Take an earlier one: "
        "lightning_dpx.latest_checkpoint(folder) passes over damaged files."
    )


def root_cause(error: BaseException) -> str:
    """torch's writer wraps a failed write in an error of its own."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"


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
    """
    filesystem, root = fsspec.core.url_to_fs(os.fspath(folder))
    paths = [path for path in filesystem.find(root) if path.endswith(".ckpt")] if filesystem.exists(root) else []
    candidates = []
    half_done = set()
    for path in paths:
        if (header := _try_header(filesystem, path, verify=False)) and "optimizer_states" in header:
            if header.get(KEY, {}).get("finite", True):
                candidates.append((_progress(header), _modified(filesystem, path), path))
                if not header.get(KEY, {}).get("whole", True):
                    half_done.add(path)
            else:
                warn(f"Passing over the checkpoint {path}: its weights are not finite.")
    for progress, _, path in sorted(candidates, reverse=True):
        if _try_header(filesystem, path, verify=True):
            for further in (other for other_progress, _, other in candidates if other_progress[1:] > progress[1:]):
                if further in half_done:
                    warn(f"Passing over the checkpoint {further}: a failure left its step half done.")
            return path if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(path)
    return None


def _try_header(filesystem: fsspec.AbstractFileSystem, path: str, *, verify: bool) -> Checkpoint | None:
    try:
        return _read_header(filesystem, path, verify=verify)
    except Exception as error:  # A damaged file can fail in any way.
        warn(f"Passing over the checkpoint {path}, which cannot be loaded ({type(error).__name__}: {error}).")
        return None


def _modified(filesystem: fsspec.AbstractFileSystem, path: str) -> float:
    try:
        return filesystem.modified(path).timestamp()
    except NotImplementedError:
        return 0.0
