"""Start a rank inside a Hydra job.

Given the parent's command line, a rank would run a whole --multirun again. It gets this one job in its place.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_dpx.errors import ConfigurationError, warn
from lightning_dpx.machine import restore_environment
from lightning_dpx.supervision import children, job

_FLAGS_WITH_VALUE = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd", "--package", "-p")
_SET_HERE = ("hydra.mode", "hydra.run.dir", "hydra.job.name", "hydra.job.num", "hydra.job.id", "hydra.output_subdir")
_SWEEP_ONLY = ("hydra/sweeper", "hydra/launcher", "hydra.sweeper", "hydra.launcher")
_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
_LAUNCHERS_WORKERS = ("joblib.", "loky.", "submitit.", "ray.", "rq.")


class Command(NamedTuple):
    """How this program was started."""

    module: str | None  # For `python -m`.
    script: str
    arguments: list[str]

    @classmethod
    def of_this_process(cls) -> "Command":
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        return cls(None if spec is None else spec.name, sys.argv[0], sys.argv[1:])

    @property
    def is_launcher_worker(self) -> bool:
        return (self.module or "").startswith(_LAUNCHERS_WORKERS)


def travel_with_hydra_jobs() -> None:
    """Put the command that the user typed among Hydra's singletons.

    Launchers such as joblib and submitit send those to a job's new process, which so imports this package too.
    """
    if not (command := Command.of_this_process()).is_launcher_worker:
        _singletons().setdefault(Command, command)


def _singletons() -> dict[type, Any]:
    from hydra.core.singleton import Singleton

    return Singleton._instances


def _hydra() -> Any:
    """The settings of the Hydra job that this process runs, if it does."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module is not None and module.HydraConfig.initialized() else None


def current_job() -> str | None:
    """Something that tells the jobs of a sweep apart. None outside a sweep."""
    if (hydra := _hydra()) is None or getattr(hydra.mode, "name", None) != "MULTIRUN":
        return None
    return f"{hydra.runtime.output_dir} {hydra.job.num}"


# The sweep's job that this process has started ranks for, with the environment and thread count from before them.
_job_with_ranks: tuple[str, dict[str, str | None], int] | None = None


def before_starting_ranks() -> None:
    global _job_with_ranks
    if (name := current_job()) is not None:
        _job_with_ranks = name, {each: os.environ.get(each) for each in _LAUNCH_VARIABLES}, torch.get_num_threads()


def leave_finished_job() -> None:
    """Once the sweep has moved on, let the last job's ranks end, and undo what starting them has set."""
    global _job_with_ranks
    if _job_with_ranks is None or _job_with_ranks[0] == current_job():
        return
    _, environment, threads = _job_with_ranks
    _job_with_ranks = None
    job.disconnect()
    failure = children.release(3 if children.has_failed() else 3600)
    if failure and not children.has_failed():
        warn(f"In the sweep's previous job, {failure}.")
    children.set_outcome(None)
    restore_environment(environment)
    torch.set_num_threads(threads)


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


def command_for_rank() -> tuple[list[str], str | None]:
    """The command and working folder of a rank."""
    command = Command.of_this_process()
    if (hydra := _hydra()) is not None and command.is_launcher_worker:
        if Command not in _singletons():
            raise ConfigurationError(
                "dpx_ddp starts the script again for each rank, and this process is Hydra's launcher "
                f"({command.module}), which does not know the script. Put `import lightning_dpx` at the top of the "
                "script, or use dpx_ddp_spawn."
            )
        command = _singletons()[Command]
    folder = None if hydra is None else hydra.runtime.cwd  # Hydra may have changed the working folder.
    script = os.path.abspath(os.path.join(folder or "", command.script))
    program = [sys.executable, script] if command.module is None else [sys.executable, "-m", command.module]
    if hydra is None:
        return [*program, *command.arguments], None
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
    return [*program, *_without_overrides(command.arguments), *overrides], folder
