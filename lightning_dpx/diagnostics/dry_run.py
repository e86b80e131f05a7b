"""Plan a run for hardware that need not be here: set it up on the CPU as its rank 0 would, and stop before a step."""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.comm.group import Group
from lightning_dpx.errors import Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.factory import make_strategy
from lightning_dpx.strategies.planning import Topology
from lightning_dpx.supervision import job

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

BARE_TRAINER = {
    "accelerator": "cpu",
    "num_nodes": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}

T = TypeVar("T")


class _MirrorGroup(Group):
    """Ranks that are not there, and that would all say what this one says."""

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        return lambda: [value] * self.size


class _PlannedError(Exception):
    pass


def silent_logger(namespace: str, folder: str) -> object:
    """A logger that takes whatever a model's hooks send to ``self.logger``, and whose folder is ``folder``."""
    dummy = find(namespace, "loggers.logger.DummyLogger")
    return type("SilentLogger", (dummy,), dict.fromkeys(("log_dir", "save_dir", "root_dir"), folder))()


def plan_run(
    model: object,
    data: object,
    options: Options,
    *,
    name: str,
    accelerator: str,
    devices: int,
    nodes: int,
    settings: dict[str, Any],
) -> tuple[Plan, Any]:
    """The plan for ``devices`` on each of ``nodes``, and the training loader. ``settings`` are the Trainer's."""
    namespace = namespace_of(model)
    cpu = torch.device("cpu")
    processes = 1 if name == "dpx_dp" else devices * nodes

    class DryRun(type(make_strategy("dpx_dp", namespace))):  # type: ignore[misc]
        tunes_workers = False
        world_size = processes

        def run_here(self, trainer: "Trainer", call: Callable[[], object]) -> object:
            group = _MirrorGroup(processes)

            def parallelize(module: torch.nn.Module, notes: Notes) -> Parallelism:
                parallelism = Parallelism(module, options, cpu, group, notes)
                parallelism.layout.devices = devices * nodes
                return parallelism

            topology = Topology(strategy=name, accelerator=accelerator, nodes=nodes)
            return self.run_with_parts(trainer, call, group, topology, parallelize)

        def on_train_start(self) -> None:
            raise _PlannedError

    strategy = DryRun(cluster_environment=find(namespace, "plugins.environments.LightningEnvironment")())
    strategy.options = options
    strategy.calls.seed_option = options.seed
    settings = {**settings, **BARE_TRAINER, "callbacks": None, "devices": 1, "strategy": strategy}
    with tempfile.TemporaryDirectory(prefix="dpx-") as scratch:
        logger = False if settings.get("barebones") else silent_logger(namespace, scratch)
        settings |= {"logger": logger, "default_root_dir": scratch}
        trainer = importlib.import_module(namespace).Trainer(**settings)
        with job.connected_alone("gloo"), suppress(_PlannedError):  # A DistributedSampler asks for a group.
            trainer.fit(model, data)
    sliced_loaders = strategy.parts.loaders.training
    if any("DistributedSampler" in sliced.reason for sliced in sliced_loaders):
        strategy.parts.parallelism.notes.add(
            "planned shards", "A DistributedSampler that asks torch for the world size got 1 here."
        )
    return strategy.plan, sliced_loaders[0].loader if sliced_loaders else None
