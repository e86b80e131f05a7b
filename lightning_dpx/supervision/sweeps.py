"""Start a rank inside a Hydra job.

Given the parent's command line, a rank would run a whole --multirun again. It gets this one job in its place.
"""

import os
import sys
from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig

_FLAGS_WITH_VALUE = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd", "--package", "-p")
_SET_HERE = ("hydra.mode", "hydra.run.dir", "hydra.job.name", "hydra.job.num", "hydra.job.id", "hydra.output_subdir")
_SWEEP_ONLY = ("hydra/sweeper", "hydra/launcher", "hydra.sweeper", "hydra.launcher")


def current_job() -> str | None:
    """Something that tells the jobs of a sweep apart. None outside a sweep."""
    if not HydraConfig.initialized() or getattr(HydraConfig.get().mode, "name", None) != "MULTIRUN":
        return None
    return f"{HydraConfig.get().runtime.output_dir} {HydraConfig.get().job.num}"


def quoted(text: str) -> str:
    """A value as Hydra's override grammar takes it, whatever characters it holds."""
    stripped = text.rstrip("\\")
    return "'" + stripped.replace("'", "\\'") + "\\\\" * (len(text) - len(stripped)) + "'"


def _without_overrides(arguments: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for argument in arguments:
        is_override = not argument.startswith("-") and ("=" in argument or argument.startswith("~"))
        if (kept and kept[-1] in _FLAGS_WITH_VALUE) or not (is_override or argument in ("-m", "--multirun")):
            kept.append(argument)
    return kept


def command_for_rank(command: list[str]) -> tuple[list[str], str | None]:
    """The command and working folder of a rank. ``command`` is Lightning's, for a script without Hydra."""
    if not HydraConfig.initialized():
        return command, None
    hydra = HydraConfig.get()
    overrides = [each for each in hydra.overrides.hydra if not each.lstrip("+~").startswith(_SET_HERE + _SWEEP_ONLY)]
    overrides += [
        *hydra.overrides.task,
        "hydra.mode=RUN",
        f"hydra.run.dir={quoted(hydra.runtime.output_dir)}",
        f"hydra.job.name={quoted(hydra.job.name)}",
        "hydra.output_subdir=null",
    ]
    if current_job() is not None:
        overrides += [f"hydra.job.num={hydra.job.num}", f"hydra.job.id={quoted(str(hydra.job.id))}"]
    program = command[: len(command) - len(sys.argv[1:])]
    if program[1] != "-m":  # Hydra may have changed the working folder.
        program[1] = os.path.join(hydra.runtime.cwd, sys.argv[0])
    return [*program, *_without_overrides(sys.argv[1:]), *overrides], hydra.runtime.cwd
