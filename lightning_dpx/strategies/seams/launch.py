"""Lightning starts the processes. These launchers add supervision, Hydra sweeps and results from spawned ranks."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_dpx.call_seeds import begin_call, end_call
from lightning_dpx.errors import RankFailedError, warn
from lightning_dpx.machine import cpus_per_process
from lightning_dpx.strategies.seams import host, tuner
from lightning_dpx.supervision import children, job, sweeps

_LAUNCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
# The sweep job that this process's children belong to, with the environment and thread count from before them.
_sweep_job: tuple[str, dict[str, str | None], int] | None = None


def _restore_environment(saved: dict[str, str | None]) -> None:
    for name, value in saved.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _leave_finished_sweep_job() -> None:
    global _sweep_job
    if _sweep_job is None or _sweep_job[0] == sweeps.current_job():
        return
    (_, environment, threads), _sweep_job = _sweep_job, None
    job.start_anew()
    if (failure := children.release(3 if children.has_failed() else 3600)) and not children.has_failed():
        warn(f"In the sweep's previous job, {failure}.")
    children.set_outcome(None)
    _restore_environment(environment)
    torch.set_num_threads(threads)


def _share_cores(processes: int) -> None:
    """Like Lightning, but mindful of the cgroup's quota."""
    if "OMP_NUM_THREADS" not in os.environ and processes > 1:
        os.environ["OMP_NUM_THREADS"] = str(cpus_per_process(processes))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


class Launcher:
    """Runs the Trainer's call in this process."""

    is_interactive_compatible = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        _leave_finished_sweep_job()
        strategy = self._strategy
        # Counted here, in the calling process, which outlives spawned ranks.
        strategy.call = begin_call(strategy.options.seed, strategy.history)
        strategy.seeds = strategy.call.seeds()
        try:
            return self._launch(trainer, function, args, kwargs)
        finally:
            end_call(strategy.seeds, strategy.history)

    def _launch(self, trainer: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._strategy.run_here(trainer, partial(function, *args, **kwargs))

    def kill(self, signum: int) -> None:
        """Ranks pass a stop on to each other in their exchanges."""


class ScriptLauncher(Launcher):
    """Starts the script again for each other rank of the node, unless torchrun or SLURM has."""

    is_interactive_compatible = False

    def _launch(self, trainer: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        if children.is_child():
            children.die_with_parent()
        elif strategy.num_processes > 1 and not environment.creates_processes_externally:
            self._start_children()
        _share_cores(strategy.num_processes)
        return super()._launch(trainer, function, args, kwargs)

    def _start_children(self) -> None:
        global _sweep_job
        strategy, environment = self._strategy, self._strategy.cluster_environment
        if (name := sweeps.current_job()) is not None:
            _sweep_job = name, {name: os.environ.get(name) for name in _LAUNCH_VARIABLES}, torch.get_num_threads()
        os.environ.update(
            MASTER_ADDR=environment.main_address,
            MASTER_PORT=str(environment.main_port),
            NODE_RANK=str(environment.node_rank()),
            LOCAL_RANK="0",
            WORLD_SIZE=str(strategy.num_processes * strategy.num_nodes),
        )
        _share_cores(strategy.num_processes)
        command, folder = sweeps.command_for_rank()
        started = {}
        for local_rank in range(1, strategy.num_processes):
            variables = {**os.environ, "LOCAL_RANK": str(local_rank), children.PARENT_VARIABLE: str(os.getpid())}
            rank = environment.node_rank() * strategy.num_processes + local_rank
            started[rank] = subprocess.Popen(command, env=variables, cwd=folder)
        children.adopt(started, job.disconnect)


class _Tuned(NamedTuple):
    """The result of a call that Lightning's Tuner has ended."""

    findings: list[Any]


class SpawnLauncher(Launcher):
    """Lightning's multiprocessing launcher, whose queue cannot carry large results: they come back in a file."""

    def __init__(self, strategy: Any, start_method: str) -> None:
        super().__init__(strategy)
        self.is_interactive_compatible = start_method == "fork"
        self._lightnings = host.find(strategy.namespace, "strategies.launchers._MultiProcessingLauncher")(
            strategy, start_method
        )

    def _launch(self, trainer: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        strategy = self._strategy
        strategy.precision_plugin.convert_module(strategy.lightning_module)  # So that weights come back unrounded.
        with tempfile.TemporaryDirectory(prefix="dpx-") as name, self._around_ranks():
            folder = Path(name)
            try:
                self._lightnings.launch(self._in_rank, trainer, function, args, kwargs, folder, trainer=trainer)
            except ProcessExitedException as error:
                if error.exit_code == children.TERMINATED:
                    raise SystemExit(children.TERMINATED) from None
                rank = strategy.node_rank * strategy.num_processes + error.error_index
                said = (folder / "cause").read_text() if (folder / "cause").exists() and error.exit_code > 0 else ""
                raise RankFailedError(said or children.describe_exit(rank, error.exit_code)) from None
            result, strategy._plan, strategy.seeds = torch.load(folder / "result", "cpu", weights_only=False)
        if isinstance(result, _Tuned):
            self._lightnings._already_fit = False  # The Tuner leaves no optimizer state behind.
            tuner.adopt_findings(trainer, result.findings)
            raise host.find(strategy.namespace, "utilities.exceptions._TunerExitException")
        return result

    @contextmanager
    def _around_ranks(self) -> Iterator[None]:
        environment = {
            name: os.environ.get(name) for name in ("MASTER_PORT", "OMP_NUM_THREADS", children.PARENT_VARIABLE)
        }
        os.environ[children.PARENT_VARIABLE] = str(os.getpid())
        os.environ.setdefault("OMP_NUM_THREADS", str(cpus_per_process(self._strategy.num_processes)))
        in_main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGTERM, lambda signum, _: self._lightnings.kill(signum)) if in_main else None
        try:
            yield
        finally:
            _restore_environment(environment)
            if handler is not None:
                signal.signal(signal.SIGTERM, handler)

    def _in_rank(
        self, trainer: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], folder: Path
    ) -> None:
        strategy = self._strategy
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank has its parent's handler.
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        children.die_with_parent()
        children.cause_file = folder / "cause"
        try:
            result = strategy.run_here(trainer, partial(function, *args, **kwargs))
        except host.find(strategy.namespace, "utilities.exceptions._TunerExitException"):
            result = _Tuned(tuner.findings(trainer))
        except Exception as error:  # Lightning calls these hooks only in the parent, which has no trained state.
            host.find(strategy.namespace, "trainer.call._call_callback_hooks")(trainer, "on_exception", error)
            raise
        if strategy.local_rank == 0:
            torch.save((result, strategy.plan, strategy.seeds), folder / "result")
