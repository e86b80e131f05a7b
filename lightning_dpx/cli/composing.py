"""Hand a command line to Hydra, with the user's config folder ahead of the built-in one."""

import os
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig
from typing_extensions import override

from lightning_dpx.cli.config_files import MAX_DEPTH, UserFolder
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.supervision.sweeps import quoted

MAX_JOBS = 100_000
# Hydra would write its record of a run before the run is checked, so `dpx train` writes that itself.
_OUTPUT = ["hydra/output=dpx", "hydra.output_subdir=null"]


class KeepSweepRecord(Callback):
    """A Hydra callback that puts back a folder's earlier ``multirun.yaml`` if a job of the new sweep is refused."""

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._earlier = {path: path.read_bytes() for path in Path(config.hydra.sweep.dir).glob("multirun.yaml")}

    @override
    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        for path, content in self._earlier.items() if job_return.status == JobStatus.FAILED else ():
            path.write_bytes(content)


def _checked(override: str) -> str:
    """An override as Hydra can take it. Its grammar needs quotes around some values, such as a path in Chinese."""
    key, equals, value = override.partition("=")
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except HydraException:
        if not equals:
            raise ConfigurationError(f"{override!r} is not an override. Write it as KEY=VALUE.") from None
        return f"{key}={quoted(value)}"
    # Hydra's basic sweeper lists all jobs before it starts one.
    if parsed.is_range_sweep() and list(islice(parsed.sweep_iterator(), MAX_JOBS, MAX_JOBS + 1)):
        raise ConfigurationError(f"{override} is past the limit of {MAX_JOBS:,} jobs. Shorten it.")
    return override


def run_with_hydra(
    task: Callable[[DictConfig], None], flags: list[str], overrides: list[str], folder: Path | None
) -> None:
    """Compose the config of each job that the command line asks for, and call ``task`` with it."""
    typed = sys.argv

    class UsersFolderFirst(SearchPathPlugin):
        @override
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            if folder is not None:
                search_path.append("command-line", f"{UserFolder.scheme()}://{folder.absolute()}")
            search_path.append("main", "pkg://lightning_dpx.conf")

    def job(config: DictConfig) -> None:
        sys.argv = typed  # Ranks are started with the command line as it was typed.
        started.append(config)
        task(config)

    started: list[DictConfig] = []
    # As `python -m` would, and so that a _target_ can name a module beside its YAML file.
    sys.path += [os.getcwd(), *([str(folder.absolute())] if folder else [])]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the command words the error and picks the status.
    if folder is not None and not folder.is_dir():
        raise ConfigurationError(f"--config-dir {folder} is not a folder.")
    Plugins.instance().register(UserFolder)
    Plugins.instance().register(UsersFolderFirst)
    keeper = [f"+hydra.callbacks.dpx._target_={__name__}.KeepSweepRecord"] * ("--multirun" in flags)
    try:
        sys.argv = [typed[0], *flags, *_OUTPUT, *keeper, *map(_checked, overrides)]
        hydra.main(None, "config", version_base="1.3")(job)()
    except RecursionError:
        if started:
            raise
        raise ConfigurationError(
            f"A defaults list includes itself, or an override or alias is nested deeper than {MAX_DEPTH} levels. "
            "A file of yours replaces the built-in one of its name, so to extend that one, give yours another name."
        ) from None
    except (OSError, ValueError) as error:  # Such as an output folder that cannot be made.
        if started or isinstance(error, HydraException | ConfigurationError):
            raise
        raise ConfigurationError(str(error)) from error
    finally:
        sys.argv = typed
