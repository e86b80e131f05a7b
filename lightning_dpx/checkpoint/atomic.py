"""Write a file so that a kill or a full disk leaves the old one or the new one, complete."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from lightning_dpx.seeding import derive_seed

_TEMPORARY = re.compile(r"\.dpx-(?P<host>\w{8})-(?P<pid>\d+)-\w{8}\.tmp")
_STALE_SECONDS = 3600  # Whether another host's writer is alive cannot be seen from here, so go by age.


def _host() -> str:
    return f"{derive_seed(socket.gethostname()):08x}"


def _clear_stale_files(folder: Path) -> None:
    """Remove the temporary files of writers that were killed."""
    for path in folder.glob(".dpx-*.tmp"):
        if match := _TEMPORARY.fullmatch(path.name):
            with contextlib.suppress(OSError):
                dead = match["host"] == _host() and not psutil.pid_exists(int(match["pid"]))
                if dead or time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # Windows flushes only what it may write.
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside ``path``, and rename it to ``path`` once it is safely on disk."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    _clear_stale_files(target.parent)
    temporary = target.with_name(f".dpx-{_host()}-{os.getpid()}-{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        _flush(temporary)
        if target.is_file():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(target.parent)
