"""What DP and DDP share, for either Lightning namespace: each of Lightning's calls goes to one of the parts."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from typing_extensions import override

from lightning_dpx.adapter.launch import CallState
from lightning_dpx.adapter.lightning_types import LightningModule, Trainer
from lightning_dpx.adapter.loading import load_early
from lightning_dpx.adapter.patches import start_with
from lightning_dpx.adapter.strategy_base import AdaptedStrategy
from lightning_dpx.checkpoint.entry import KEY, TENSORS_KEY, Checkpoint, Entry, read_entry
from lightning_dpx.checkpoint.files import PathLike
from lightning_dpx.checkpoint.model_changes import pruned_names, with_plain_keys
from lightning_dpx.comm.group import Group, SoloGroup
from lightning_dpx.comm.rank import current_rank
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.machine import with_room_for_frames
from lightning_dpx.options import Options, takes_options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.plan import Plan
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.strategies.assembly import Assembly
from lightning_dpx.strategies.planning import Topology
from lightning_dpx.sync.gather import all_gather_even

T = TypeVar("T")


def is_default_group(group: object) -> bool:
    """Whether a torch process group is the default one, of all ranks."""
    return group is None or group is dist.group.WORLD


class SameRun(AdaptedStrategy):
    """The base of both strategies, which is mixed in before Lightning's class."""

    tunes_workers = True

    @takes_options
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.options = Options(**{name: kwargs.pop(name) for name in Options.names() if name in kwargs})
        self.check_arguments(kwargs)
        self._assembly: Assembly | None = None  # Of the latest call.
        super().__init__(*args, **kwargs)
        self.calls = CallState(self.options.seed)
        self._processes: Group = SoloGroup()
        self._early: Checkpoint | None = None  # Read before `setup`, and kept until Lightning asks for it.

    @abstractmethod
    def check_arguments(self, kwargs: Mapping[str, object]) -> None:
        """Refuse what is no option, and no argument of Lightning's strategy that we can honour."""

    def refuse_shard_units(self) -> None:
        if (units := self.options.shard_units) != "auto":
            raise ConfigurationError(f"shard_units={units!r} needs the strategy dpx_fsdp. Use that, or leave it out.")

    @property
    def plan(self) -> Plan | None:
        """What the strategy decided for the latest fit, validate, test or predict. None before the first."""
        if self._assembly is None or self.lightning_module is None:
            return self.calls.plan_from_ranks
        return self._assembly.plan()

    @property
    def parts(self) -> Assembly:
        assert self._assembly is not None, "The Trainer has not started."
        return self._assembly

    @property
    def group(self) -> Group:
        """The processes that take part in what this one is doing."""
        rank = None if self._assembly is None else self._assembly.parallelism.home
        return rank.group if rank is not None and rank.apart else self._processes

    @property
    @override
    def global_rank(self) -> int:
        return self._as_read("global_rank", super().global_rank)

    @property
    @override
    def local_rank(self) -> int:
        return self._as_read("local_rank", super().local_rank)

    @property
    @override
    def world_size(self) -> int:
        return self._as_read("world_size", super().world_size)

    def _as_read(self, name: str, value: int) -> int:
        return value if self._assembly is None else self._assembly.steps.rank_watch.as_read(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_assembly": None, "_processes": SoloGroup()}

    # Set-up

    def run_with_parts(
        self,
        trainer: Trainer,
        call: Callable[[], object],
        group: Group,
        topology: Topology,
        parallelize: Callable[..., Parallelism],
    ) -> object:
        """Make the Trainer's call. The parts are built once it knows its model and its checkpoint."""
        latest_fit = None if self._assembly is None else self._assembly.latest_fit
        self._processes = group

        def start(run: Callable[..., T], model: LightningModule, ckpt_path: PathLike | None = None, **how: object) -> T:
            self._early = load_early(trainer, group, ckpt_path, how)
            saved = read_entry(self._early) if self._early and KEY in self._early else Entry(None)
            assert self.calls.call is not None
            # Only a fit that goes on from a checkpoint takes the call's seed from it.
            seeds = self.calls.call.seeds(saved.seed, saved.call_seed if trainer.state.fn == "fit" else None)
            self.calls.seeds = group.broadcast("sharing the seed", seeds)
            parallelism = parallelize(model, notes=Notes(speaks=group.rank == 0))
            self._assembly = Assembly(
                trainer, model, parallelism, topology, self.calls.seeds, saved, latest_fit, self.tunes_workers
            )
            with self._assembly.active():
                return run(model, ckpt_path=ckpt_path, **how)

        with Patches() as patches:
            start_with(trainer, start, patches)
            patches.callback(setattr, self, "_early", None)  # Let go of one that a failure has left unused.
            return with_room_for_frames(call)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self.parts.set_up_callbacks()
        self.parts.seeder.seed_for_setup()

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        self.parts.place_weights()
        self.model_to_device()
        self.parts.set_up_module()
        if self.parts.trains:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self.parts.optimizers.prepare()

    @override
    def process_dataloader(self, dataloader: object) -> object:
        return self.parts.loaders.slice(dataloader)

    @override
    def on_train_start(self) -> None:
        self.parts.announce()

    on_test_start = on_predict_start = on_train_start

    @override
    def on_validation_start(self) -> None:
        if not self.parts.trains:
            self.parts.announce()

    @override
    def teardown(self) -> None:
        module = self.lightning_module
        if self._assembly is not None:
            self._assembly.release_weights()
        with Patches() as patches:  # A plan, or a refusal at the start, leaves a model on the meta device.
            if module is not None and any(each.is_meta for each in (*module.parameters(), *module.buffers())):
                patches.mute(module, "cpu")
            super().teardown()

    # Steps. They return whatever the user's do.

    @override
    def training_step(self, *args: object, **kwargs: object) -> Any:
        return self.parts.steps.call(args)

    validation_step = test_step = predict_step = training_step

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        request = BackwardRequest(optimizer=optimizer, args=args, kwargs=kwargs)
        return self.parts.steps.manual_backward(closure_loss, request)

    @override
    def block_backward_sync(self) -> Any:
        return self.parts.steps.without_gradient_sync()

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], T], model: nn.Module | None = None, **kwargs: Any
    ) -> T:
        step = partial(super().optimizer_step, optimizer, model=model, **kwargs)
        return self.parts.optimizers.step(optimizer, closure, step)

    # Collectives, which go through our group so that a rank out of step gets an error.

    @override
    def barrier(self, name: str | None = None, *args: object, **kwargs: object) -> None:
        self.group.barrier("a barrier")
        if name == "pre_setup":  # prepare_data has drawn on some ranks only.
            self.parts.seeder.seed_for_setup()
        elif name == "post_setup":
            self.parts.seeder.seed_after_setup()

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self.group.broken else self.group.broadcast("a broadcast", obj, src)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self.group.exchange("a joint decision", bool(decision))
        return False not in decisions if all else True in decisions

    @override
    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        if self._assembly is None or not is_default_group(group):
            return super().all_gather(tensor, group, sync_grads)
        return all_gather_even(current_rank() or self._assembly.parallelism.home, tensor, sync_grads=sync_grads)

    # Checkpoints

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Checkpoint:
        early, self._early = self._early, None
        return early or self.read_checkpoint(*args, **kwargs)

    def read_checkpoint(self, path: PathLike, *args: Any, **options: Any) -> Checkpoint:
        return super().load_checkpoint(path, *args, **options)  # type: ignore[arg-type]

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        if self._assembly is not None:  # Lightning would round float64 weights to float32 on the way in.
            self._assembly.place_weights()
        if self._assembly is not None and self._assembly.trains:
            pruned = checkpoint.get(TENSORS_KEY, {}).get("pruning", {}).keys() - pruned_names(module)
            checkpoint = {**checkpoint, "state_dict": with_plain_keys(checkpoint["state_dict"], pruned)}
        super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.parts.optimizers.load(checkpoint["optimizer_states"])

    @override
    def optimizer_state(self, optimizer: Optimizer) -> StateDict:
        if self._assembly is None or self._assembly.latest_fit is None:
            return super().optimizer_state(optimizer)
        return self._assembly.latest_fit.progress.optimizers.state(optimizer, self.group)

    @override
    def save_checkpoint(self, checkpoint: Checkpoint, filepath: PathLike, storage_options: object = None) -> None:
        if self._assembly is not None:
            self._assembly.saver.save(checkpoint, filepath, storage_options)
            return
        # In the parent of spawned ranks, which has the weights and nothing else.
        Entry.of_weights(self.calls.seeds).write(checkpoint)
        super().save_checkpoint(checkpoint, str(filepath), storage_options)

    @override
    def remove_checkpoint(self, filepath: PathLike) -> None:
        if self._assembly is None:
            super().remove_checkpoint(str(filepath))
        else:
            self._assembly.saver.remove(str(filepath))
