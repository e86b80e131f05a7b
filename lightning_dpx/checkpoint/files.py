"""Read and write checkpoint files, local or remote."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.checkpoint.atomic import replacing
from lightning_dpx.errors import CheckpointError

PathLike = str | os.PathLike[str]


def locate(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a path or URL, and the path within it.

    Only a URL goes to fsspec, which would take a folder called ``lr::0.1`` for a chain of protocols.
    """
    if "://" in (text := os.fspath(path)):
        return fsspec.core.url_to_fs(text)
    return LocalFileSystem(), os.path.abspath(os.path.expanduser(text))


def exists(path: PathLike) -> bool:
    filesystem, stripped = locate(path)
    return bool(filesystem.exists(stripped))


def is_file(path: PathLike) -> bool:
    filesystem, stripped = locate(path)
    return bool(filesystem.isfile(stripped))


@contextmanager
def writing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file, local or remote, that takes the place of ``path`` only once it is complete."""
    filesystem, stripped = locate(path)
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
    """What is wrong with a checkpoint. A web server may not seek, and a plugin's path may be no file: these pass."""
    if os.fspath(path).startswith(("http://", "https://")) or not is_file(path):
        return None
    filesystem, stripped = locate(path)
    with filesystem.open(stripped, "rb") as file:
        return find_damage(file)


def damaged(path: PathLike, cause: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {path} cannot be loaded ({cause}). Take an earlier one: "
        "lightning_dpx.latest_checkpoint(folder) passes over damaged files."
    )


def root_cause(error: BaseException) -> str:
    """The cause of a failed write in words, without the error that torch's writer wraps it in."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"
