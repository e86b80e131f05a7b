"""The output folder of ``dpx train``: which run it holds, where that goes on from, and its record."""

import json
import os
import re
import uuid
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.files import is_file
from lightning_dpx.checkpoint.latest import EARLIER_RUNS, furthest_of, latest_checkpoint, list_checkpoints, try_header
from lightning_dpx.errors import ConfigurationError

KEY = "dpx_train"  # Of the record in a checkpoint.
VERSION = 1
WEIGHTS = "model.pt"
_OWN_FILES = re.compile(r"model\.pt|config\.yaml|run\.json|\.hydra")


@dataclass
class Record:
    """The content of ``run.json``. docs/formats.md describes it."""

    resume: str | bool  # The setting that the run began with.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    starts: list[dict[str, Any]] = field(default_factory=list)
    checkpoint_folders: list[str] = field(default_factory=list)
    version: int = VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False, default=str)


def run_folder_of(checkpoint: str) -> Path | None:
    """The nearest folder above a checkpoint in which ``dpx train`` has run."""
    folders = () if "://" in checkpoint else Path(os.path.abspath(checkpoint)).parents
    return next((folder for folder in folders if (folder / "plan.json").is_file()), None)


class RunFolder:
    """A folder that may hold a run. One with ``plan.json`` does; those of release 0.1 have no ``run.json``."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.has_run = (path / "plan.json").is_file()
        self.record = _read_record(path / "run.json") if self.has_run and (path / "run.json").is_file() else None
        numbered = (self.path / EARLIER_RUNS / str(number) for number in count(1))
        self.earlier = next(each for each in numbered if not each.exists())  # Where a run that is replaced goes.

    def checkpoints(self) -> list[str]:
        """The checkpoints of this folder's run, also where its callbacks have saved them elsewhere."""
        runs = {path: run_folder_of(path) or self.path for path in list_checkpoints(self.path)}
        inside = [path for path, run in runs.items() if self.path not in run.parents]  # Not those of nested runs.
        if (record := self.record) is None:
            return inside
        elsewhere = [path for folder in record.checkpoint_folders for path in list_checkpoints(folder)]

        def belongs(path: str) -> bool:
            if (header := try_header(path)) is not None and KEY in header:
                return bool(header[KEY]["id"] == record.id)
            return path in inside and (header is None or record.resume == "auto")

        return sorted(filter(belongs, {*inside, *elsewhere}))

    def latest(self) -> str | None:
        return furthest_of(self.checkpoints(), self.path)

    def files(self) -> list[Path]:
        """The files that a new run would replace or be mixed up with. ``plan.json``, which marks a run, is last."""
        if not self.has_run:
            return list(self.path.glob(WEIGHTS))
        checkpoints = [Path(path) for path in self.checkpoints() if Path(path).is_relative_to(self.path)]
        own = [path for path in self.path.iterdir() if _OWN_FILES.fullmatch(path.name)]
        return [*checkpoints, *self.path.glob("logs/version_*/*.*"), *own, self.path / "plan.json"]


def _read_record(path: Path) -> Record:
    try:
        values = json.loads(path.read_bytes())
        if values["version"] <= VERSION:
            return Record(**values)
        cause = f"its version is {values['version']}, and this release reads up to {VERSION}"
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}"
    raise ConfigurationError(f"{path} cannot be read ({cause}). Upgrade lightning-dpx, or delete that file.")


def find_checkpoint(resume: str) -> str:
    """The checkpoint that ``resume=`` names: a file, the furthest of a run, or the furthest under any other folder."""
    if is_file(resume):
        return resume
    named = RunFolder(Path(resume))
    runs = [] if named.has_run else sorted({str(run_folder_of(path) or resume) for path in list_checkpoints(resume)})
    if len(runs) > 1:
        raise ConfigurationError(f"resume={resume} holds {len(runs)} runs. Pass the folder of one, such as {runs[-1]}.")
    found = named.latest() if named.has_run else latest_checkpoint(resume)
    if found is None:
        raise ConfigurationError(f"resume={resume} has no checkpoint. Pass a run's folder or a .ckpt file.")
    return found


def config_of(checkpoint: str, header: Checkpoint) -> str | None:
    """The config that a checkpoint was trained with, if ``dpx train`` has written it."""
    if KEY in header:
        return str(header[KEY]["config"])
    folder = run_folder_of(checkpoint)
    return (folder / "config.yaml").read_text("utf-8") if folder and (folder / "config.yaml").is_file() else None
