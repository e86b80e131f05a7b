"""Plan a run for hardware that need not be here: set it up on the CPU as its rank 0 would, and stop before a step."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.comm.group import Group
from lightning_dpx.errors import Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.factory import make_strategy
from lightning_dpx.strategies.fsdp import configuring
from lightning_dpx.strategies.planning import Topology
from lightning_dpx.supervision import job

BARE_TRAINER = {
    "accelerator": "cpu",
    "num_nodes": 1,
    "barebones": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class _MirrorGroup(Group):
    """A group of ranks that are not there, and that would all say what this one says."""

    def __init__(self, size: int) -> None:
        self.size = size

    def start(self, tag: str, value: Any) -> Callable[[], list[Any]]:
        return lambda: [value] * self.size


class _Planned(Parallelism):
    def place_weights(self, seed: int, patches: Patches) -> None:
        """A model on the meta device stays there, so that one of any size can be planned."""


class _PlannedError(Exception):
    """Ends the dry run where its first step would begin."""


@contextmanager
def bare_trainer(namespace: str, *, on_metrics: Callable = lambda _: None, **settings: Any) -> Iterator[Any]:
    """A Trainer on the CPU that shows nothing and leaves no file.

    Its logger takes whatever a model's hooks send to ``self.logger``, and hands logged numbers to ``on_metrics``.
    """
    with tempfile.TemporaryDirectory(prefix="dpx-") as folder:

        class SilentLogger(find(namespace, "loggers.logger.DummyLogger")):  # type: ignore[misc]
            log_dir = save_dir = root_dir = folder

            def log_metrics(self, metrics: object, step: int | None = None) -> None:
                on_metrics(metrics)

        logger = settings.get("logger") is not False and SilentLogger()
        settings |= {**BARE_TRAINER, "logger": logger, "default_root_dir": folder}
        yield importlib.import_module(namespace).Trainer(**settings)


def plan_run(
    model: object, data: object, options: Options, topology: Topology, devices: int, settings: dict[str, Any]
) -> tuple[Plan, Any]:
    """The plan for ``devices`` on each node, and the training loader. ``settings`` are the Trainer's."""
    namespace = namespace_of(model)
    processes = 1 if topology.strategy == "dpx_dp" else devices * topology.nodes

    class DryRun(type(make_strategy("dpx_dp", namespace))):  # type: ignore[misc]
        tunes_workers = False
        world_size = processes

        def run_here(self, trainer: Trainer, call: Callable[[], object]) -> object:
            group = _MirrorGroup(processes)

            def parallelize(module: torch.nn.Module, notes: Notes) -> Parallelism:
                parallelism = _Planned(module, options, torch.device("cpu"), group, notes)
                parallelism.layout.devices = devices * topology.nodes
                return parallelism

            return self.run_with_parts(trainer, call, group, topology, parallelize)

        def model_to_device(self) -> None:
            """The model stays where it is, which may be the meta device."""

        def model_sharded_context(self) -> AbstractContextManager[None]:
            return configuring(self) if topology.strategy == "dpx_fsdp" else nullcontext()

        def on_train_start(self) -> None:
            raise _PlannedError

    strategy = DryRun(cluster_environment=find(namespace, "plugins.environments.LightningEnvironment")())
    strategy.options = options
    strategy.calls.seed_option = options.seed
    settings = {**settings, "callbacks": None, "logger": True, "devices": 1, "strategy": strategy}
    # A DistributedSampler asks for a process group.
    with bare_trainer(namespace, **settings) as trainer, job.connected_alone("gloo"), suppress(_PlannedError):
        trainer.fit(model, data)
    sliced_loaders = strategy.parts.loaders.training
    if any("DistributedSampler" in sliced.reason for sliced in sliced_loaders):
        strategy.parts.parallelism.notes.add(
            "planned shards", "A DistributedSampler that asks torch for the world size got 1 here."
        )
    return strategy.plan, sliced_loaders[0].loader if sliced_loaders else None
