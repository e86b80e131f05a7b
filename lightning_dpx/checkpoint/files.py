"""Read and write checkpoint files, local or remote. A kill or a full disk leaves the old or the new one, complete."""

import os
import re
import secrets
import shutil
import socket
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import fsspec
import psutil
from fsspec.implementations.local import LocalFileSystem

from lightning_dpx.errors import CheckpointError
from lightning_dpx.seeding import derive_seed

PathLike = str | os.PathLike[str]
_TEMPORARY = re.compile(r"\.dpx-(?P<host>\w{8})-(?P<pid>\d+)-\w{8}\.tmp")
_STALE_SECONDS = 3600  # Whether another host's writer is alive cannot be seen from here, so go by age.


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


def _host() -> str:
    return f"{derive_seed(socket.gethostname()):08x}"


def _clear_stale_files(folder: Path) -> None:
    """Remove the temporary files of writers that were killed."""
    for path in folder.glob(".dpx-*.tmp"):
        if match := _TEMPORARY.fullmatch(path.name):
            with suppress(OSError):
                dead = match["host"] == _host() and not psutil.pid_exists(int(match["pid"]))
                if dead or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()


@contextmanager
def writing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file, local or remote, that takes the place of ``path`` only once it is complete and safely on disk."""
    filesystem, stripped = locate(path)
    if not isinstance(filesystem, LocalFileSystem):
        filesystem.makedirs(filesystem._parent(stripped), exist_ok=True)
        with filesystem.transaction, filesystem.open(stripped, "wb") as file:
            yield file
        return
    target = Path(stripped)
    target.parent.mkdir(parents=True, exist_ok=True)
    _clear_stale_files(target.parent)
    temporary = target.with_name(f".dpx-{_host()}-{os.getpid()}-{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError), ExitStack() as stack:  # Some file systems cannot flush a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        os.fsync(folder)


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
