"""Hand a command line to Hydra, taking overrides and YAML files as people write them."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.supervision.sweeps import quoted


def _readable(override: str) -> str:
    """Quote a value that Hydra's grammar takes only in quotes, such as a path with Chinese characters."""
    key, equals, value = override.partition("=")
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        if not equals:
            raise ConfigurationError(f"{override!r} is not an override. Write it as KEY=VALUE.") from None
        return f"{key}={quoted(value)}"
    return override


def _as_utf8(path: Path) -> bytes:
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), errors="replace")  # YAML tells its encodings apart as JSON does.
    for number, line in enumerate(text.splitlines(), 1):
        if "\N{REPLACEMENT CHARACTER}" in line.partition("#")[0]:  # In a comment it does no harm.
            raise ConfigurationError(f"Line {number} of {path} is not UTF-8. Save the file as UTF-8.")
    return text.encode()


@contextmanager
def _clean_folder(folder: Path) -> Iterator[Path]:
    """The folder or, if a file has a byte-order mark that would hide its ``# @package`` line, a copy in plain UTF-8."""
    if not folder.is_dir():
        raise ConfigurationError(f"--config-dir {folder} is not a folder.")
    files = [path for depth in ("*", "*/*", "*/*/*") for path in folder.glob(f"{depth}.yaml") if path.is_file()]
    changed = {path: text for path in files if (text := _as_utf8(path)) != path.read_bytes()}
    if not changed:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="dpx-conf-") as name:
        for path in files:
            copy = Path(name) / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(changed[path]) if path in changed else shutil.copyfile(path, copy)
        yield Path(name)


def run_with_hydra(
    task: Callable[[DictConfig], None], flags: list[str], overrides: list[str], folder: Path | None
) -> None:
    typed = sys.argv

    def job(config: DictConfig) -> None:
        sys.argv = typed  # Ranks are started with the command line as it was typed.
        task(config)

    # As `python -m` would, and so that a _target_ can name a module beside its YAML file.
    sys.path += [os.getcwd(), *([str(folder.absolute())] if folder else [])]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the command words the error and picks the status.
    with _clean_folder(folder) if folder else nullcontext() as clean:
        sys.argv = [typed[0], *flags, *(["--config-dir", str(clean)] if clean else []), *map(_readable, overrides)]
        try:
            hydra.main("pkg://lightning_dpx.conf", "config", version_base="1.3")(job)()
        finally:
            sys.argv = typed
