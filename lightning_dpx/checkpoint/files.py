"""Read and write checkpoint files, local or remote."""

import os
import pickle
import zipfile
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.checkpoint.atomic import replacing
from lightning_dpx.checkpoint.entry import KEY
from lightning_dpx.errors import CheckpointError, warn

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> str | None:
    filesystem, stripped = fsspec.core.url_to_fs(os.fspath(path))
    return stripped if isinstance(filesystem, LocalFileSystem) else None


def save_atomically(value: Any, path: PathLike) -> None:
    # Through a file object, a full disk raises the OSError that says so.
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(value, file)


def root_cause(error: BaseException) -> str:
    """torch's writer wraps a failed write in an error of its own."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"


class _Skipped:
    """Takes the place of every class in a pickle, so that reading one runs none of its code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *args: Any, **kwargs: Any) -> "_Skipped":
        return self


class _HeaderReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Skipped

    def persistent_load(self, identity: Any) -> None:
        return None


def _read_header(filesystem: Any, path: str, *, verify: bool) -> dict[str, Any]:
    """A checkpoint's plain values, without its tensors or objects."""
    with filesystem.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        checksummed = any(member.CRC for member in archive.infolist())
        if verify and checksummed and (damaged := archive.testzip()):
            raise CheckpointError(f"its record {damaged} is damaged")
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        header = _HeaderReader(archive.open(name)).load()
    if not isinstance(header, dict) or "global_step" not in header:
        raise CheckpointError("it is not a Lightning checkpoint")
    return header


def _progress(header: dict[str, Any]) -> tuple[int, ...]:
    position = header.get(KEY, {}).get("position") or {}
    return header["global_step"], position.get("total_batches", 0), position.get("epoch", header.get("epoch", 0))


def latest_checkpoint(folder: PathLike) -> str | None:
    """The furthest checkpoint under ``folder`` that training can resume from, or None.

    ``trainer.fit(model, ckpt_path=latest_checkpoint(folder))`` is all that a restartable job needs. Damaged files are
    passed over with a warning. Checkpoints that hold only weights, or weights that are not finite, do not count.
    """
    filesystem, root = fsspec.core.url_to_fs(os.fspath(folder))
    paths = [path for path in filesystem.find(root) if path.endswith(".ckpt")] if filesystem.exists(root) else []
    candidates = []
    for path in paths:
        if (header := _try_header(filesystem, path, verify=False)) and "optimizer_states" in header:
            if header.get(KEY, {}).get("finite", True):
                candidates.append((_progress(header), _modified(filesystem, path), path))
            else:
                warn(f"Passing over the checkpoint {path}: its weights are not finite.")
    for *_, path in sorted(candidates, reverse=True):
        if _try_header(filesystem, path, verify=True):
            return path if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(path)
    return None


def _try_header(filesystem: Any, path: str, *, verify: bool) -> dict[str, Any] | None:
    try:
        return _read_header(filesystem, path, verify=verify)
    except Exception as error:  # A damaged file can fail in any way.
        warn(f"Passing over the checkpoint {path}, which cannot be loaded ({type(error).__name__}: {error}).")
        return None


def _modified(filesystem: Any, path: str) -> float:
    try:
        return filesystem.modified(path).timestamp()
    except NotImplementedError:
        return 0.0
