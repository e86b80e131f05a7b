"""Plan a run for hardware that need not be here: set it up on the CPU as its rank 0 would, and stop before a step."""

import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from lightning_dpx.options import Options
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.crew import Crew
from lightning_dpx.strategies.factory import make_strategy, namespace_of
from lightning_dpx.strategies.seams import host
from lightning_dpx.supervision import job
from lightning_dpx.sync.group import Group

BARE_TRAINER = {
    "accelerator": "cpu",
    "num_nodes": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class _MirrorGroup(Group):
    """Ranks that are not there, and that would all say what this one says."""

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, tag: str, value: Any = None) -> Callable[[], list[Any]]:
        return lambda: [value] * self.size


class _PlannedError(Exception):
    pass


def plan_run(
    model: Any,
    data: Any,
    options: Options,
    *,
    name: str,
    accelerator: str,
    devices: int,
    nodes: int,
    settings: dict[str, Any],
) -> tuple[Plan, Any]:
    """The plan for ``devices`` on each of ``nodes``, and the training loader. ``settings`` are the Trainer's."""
    namespace, cpu = namespace_of(model), torch.device("cpu")
    processes = 1 if name == "dpx_dp" else devices * nodes

    class DryRun(type(make_strategy("dpx_dp", namespace))):  # type: ignore[misc]
        tunes_workers = False
        world_size = processes

        def run_here(self, trainer: Any, call: Callable[[], Any]) -> Any:
            crew = Crew(self.options, cpu, _MirrorGroup(processes))
            crew.layout.devices = devices * nodes
            run = self._begin_run(trainer, crew, name)
            run.accelerator, run.nodes = accelerator, nodes
            with run.active():
                return call()

        def on_train_start(self) -> None:
            raise _PlannedError

    strategy = DryRun(cluster_environment=host.find(namespace, "plugins.environments.LightningEnvironment")())
    strategy.options = options
    settings = {**settings, **BARE_TRAINER, "callbacks": None, "devices": 1, "strategy": strategy}
    trainer = importlib.import_module(namespace).Trainer(**settings)
    connected = job.connect("gloo", 0, 1, cpu, timedelta(minutes=1))  # For a DistributedSampler that asks for one.
    try:
        trainer.fit(model, data)
    except _PlannedError:
        pass
    finally:
        if connected:
            job.disconnect()
    feeds = strategy.run.loaders.training
    if any("DistributedSampler" in feed.reason for feed in feeds):
        strategy.run.notes.add("planned shards", "A DistributedSampler that asks torch for the world size got 1 here.")
    return strategy.plan, feeds[0].loader if feeds else None
