"""Lightning starts the processes. These launchers add seeds, supervision, sweeps and results from spawned ranks."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException
from typing_extensions import override

from lightning_dpx.adapter import tuner
from lightning_dpx.adapter.hooks import call_callbacks
from lightning_dpx.adapter.lightning_types import DDPStrategy, Trainer, _MultiProcessingLauncher
from lightning_dpx.adapter.namespace import find
from lightning_dpx.call_seeds import Call, History, Seeds, begin_call, end_call
from lightning_dpx.errors import RankFailedError
from lightning_dpx.machine import cpus_per_process, end_compute_threads, restore_environment
from lightning_dpx.patching import Patches
from lightning_dpx.plan import Plan
from lightning_dpx.seeding import host_states, set_host_states
from lightning_dpx.supervision import children, job, sweeps
from lightning_dpx.sync.meta import initialize

RunHere = Callable[[Trainer, Callable[[], object]], object]

_HASH_SEED = "PYTHONHASHSEED"


@dataclass
class CallState:
    """What a strategy knows of its calls. It lives in the calling process, which outlives spawned ranks."""

    seed_option: int | None
    history: History = field(default_factory=History)
    call: Call | None = None  # The latest.
    seeds: Seeds | None = None
    plan_from_ranks: Plan | None = None


class Launcher:
    """The launcher that runs the Trainer's call in this process, with the call's seeds."""

    is_interactive_compatible = True

    def __init__(self, calls: CallState, run_here: RunHere) -> None:
        self._calls = calls
        self._run_here = run_here

    def launch(self, function: Callable[..., object], *args: object, trainer: Trainer, **kwargs: object) -> object:
        sweeps.leave_finished_job()
        calls = self._calls
        calls.call = begin_call(calls.seed_option, calls.history)
        calls.seeds = calls.call.seeds()
        generators = host_states()
        is_tuning = False
        try:
            return self._launch(trainer, partial(function, *args, **kwargs))
        except find(trainer, "utilities.exceptions._TunerExitException"):
            is_tuning = True
            raise
        finally:
            if is_tuning:  # As under stock Lightning, the Tuner leaves no trace in later draws.
                set_host_states(generators)
            else:
                end_call(calls.seeds, calls.history)

    def _launch(self, trainer: Trainer, call: partial[object]) -> object:
        return self._run_here(trainer, call)

    def kill(self, signum: int) -> None:
        """Do nothing, since ranks pass a stop on to each other in their exchanges."""


def _hash_seed() -> str:
    """The hash seed of the ranks that this process starts, so that they loop over a set of strings in one order."""
    given = os.environ.get(_HASH_SEED, "")
    return given if given.isdigit() else "0"


def _share_cores(processes: int) -> None:
    """Give each process its share of the cores, as Lightning does, but within the cgroup's quota."""
    if "OMP_NUM_THREADS" not in os.environ and processes > 1:
        os.environ["OMP_NUM_THREADS"] = str(cpus_per_process(processes))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


class ScriptLauncher(Launcher):
    """The launcher that starts the script again for each other rank of the node, unless torchrun or SLURM has."""

    is_interactive_compatible = False

    @override
    def _launch(self, trainer: Trainer, call: partial[object]) -> object:
        strategy = cast(DDPStrategy, trainer.strategy)
        environment = strategy.cluster_environment
        assert environment is not None
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        if children.is_child():
            children.die_with_parent()
        elif strategy.num_processes > 1 and not environment.creates_processes_externally:
            self._start_children(strategy, environment.main_address, environment.main_port, environment.node_rank())
        _share_cores(strategy.num_processes)
        return super()._launch(trainer, call)

    def _start_children(self, strategy: DDPStrategy, address: str, port: int, node: int) -> None:
        processes = strategy.num_processes
        command, folder = sweeps.command_for_rank()
        sweeps.before_starting_ranks()
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK="0", WORLD_SIZE=str(processes * strategy.num_nodes))
        _share_cores(processes)
        started = {}
        for local_rank in range(1, processes):
            variables = {**os.environ, "LOCAL_RANK": str(local_rank), children.PARENT_VARIABLE: str(os.getpid())}
            variables[_HASH_SEED] = _hash_seed()
            started[node * processes + local_rank] = subprocess.Popen(command, env=variables, cwd=folder)
        children.adopt(started, job.disconnect)


def _cause(folder: Path) -> str:
    """What a failed rank has left in the folder, if anything."""
    return (folder / "cause").read_text() if (folder / "cause").exists() else ""


class SpawnLauncher(Launcher):
    """The launcher that spawns or forks the ranks. Results come back in a file, as Lightning's queue is too small."""

    def __init__(self, calls: CallState, run_here: RunHere, strategy: DDPStrategy, namespace: str) -> None:
        super().__init__(calls, run_here)
        self.is_interactive_compatible = strategy._start_method == "fork"
        self._strategy = strategy
        lightnings = find(namespace, "strategies.launchers._MultiProcessingLauncher")
        self._lightnings: _MultiProcessingLauncher = lightnings(strategy, strategy._start_method)

    @override
    def _launch(self, trainer: Trainer, call: partial[object]) -> object:
        trainer.precision_plugin.convert_module(trainer.lightning_module)  # So that weights come back unrounded.
        with tempfile.TemporaryDirectory(prefix="dpx-") as name, ExitStack() as undo:
            self._prepare_parent(undo)
            folder = Path(name)
            arguments = (trainer, folder, call.func, *call.args)  # Lightning's launcher looks for the module in these.
            undo.enter_context(patches := Patches())
            patches.wrap(self._lightnings, "_recover_results_in_main_process", self._with_real_weights)
            if self.is_interactive_compatible:
                end_compute_threads()
            try:
                self._lightnings.launch(self._in_rank, *arguments, trainer=trainer, **call.keywords)
            except ProcessExitedException as error:
                raise self._explain(error, folder) from None
            except ProcessRaisedException as error:
                if _cause(folder) not in str(error):  # Python 3.10 has no notes, which name the rank and the step.
                    error.args = (f"{error}{_cause(folder)}",)
                raise
            returned = torch.load(folder / "result", "cpu", weights_only=False)
        result, self._calls.plan_from_ranks, self._calls.seeds = returned
        if isinstance(result, tuner.Findings):
            self._lightnings._already_fit = False  # The Tuner leaves no optimizer state behind.
            result.adopt(trainer)
            raise find(trainer, "utilities.exceptions._TunerExitException")
        return result

    def _with_real_weights(self, recover: Callable[..., None], output: object, trainer: Trainer) -> None:
        """The ranks' weights could not be loaded into a model on the meta device."""
        assert self._calls.seeds is not None
        initialize(trainer.lightning_module, self._calls.seeds.call)
        recover(output, trainer)

    def _explain(self, error: ProcessExitedException, folder: Path) -> BaseException:
        if error.exit_code == children.TERMINATED:
            return SystemExit(children.TERMINATED)
        if error.exit_code > 0 and _cause(folder):
            return RankFailedError(_cause(folder))
        rank = self._strategy.node_rank * self._strategy.num_processes + error.error_index
        return RankFailedError(children.describe_exit(rank, error.exit_code))

    def _prepare_parent(self, undo: ExitStack) -> None:
        names = ("MASTER_PORT", "OMP_NUM_THREADS", _HASH_SEED, children.PARENT_VARIABLE)
        undo.callback(restore_environment, {name: os.environ.get(name) for name in names})
        os.environ[children.PARENT_VARIABLE] = str(os.getpid())
        os.environ[_HASH_SEED] = _hash_seed()
        os.environ.setdefault("OMP_NUM_THREADS", str(cpus_per_process(self._strategy.num_processes)))
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, lambda signum, _: self._lightnings.kill(signum))
            if handler is not None:
                undo.callback(signal.signal, signal.SIGTERM, handler)

    def _in_rank(self, trainer: Trainer, folder: Path, run: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank has its parent's handler.
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        children.die_with_parent()
        children.cause_file = folder / "cause"
        try:
            result = self._run_here(trainer, partial(run, *args, **kwargs))
        except find(trainer, "utilities.exceptions._TunerExitException"):
            result = tuner.Findings.of(trainer)
        except Exception as error:  # Lightning calls these hooks only in the parent, which has no trained state.
            children.leave_cause()
            call_callbacks(trainer, "on_exception", error)
            raise
        if self._strategy.local_rank == 0:
            torch.save((result, getattr(self._strategy, "plan", None), self._calls.seeds), folder / "result")
