"""What DP and DDP share, for either Lightning namespace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from lightning_dpx.call_seeds import Call, History, Seeds
from lightning_dpx.checkpoint.entry import TENSORS_KEY, Entry
from lightning_dpx.checkpoint.pruning import pruned_names, with_plain_keys
from lightning_dpx.options import Options
from lightning_dpx.plan import Plan
from lightning_dpx.strategies import saving
from lightning_dpx.strategies.crew import Crew
from lightning_dpx.strategies.planning import make_plan
from lightning_dpx.strategies.run import Run
from lightning_dpx.strategies.seams import callbacks, host, tuner
from lightning_dpx.sync.gather import all_gather_even
from lightning_dpx.sync.group import Group, SoloGroup
from lightning_dpx.sync.seat import current_seat

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy as _Strategy
else:
    _Strategy = object  # The binding of a namespace supplies its own.


class SameRun(_Strategy):
    """Mixed in before a Lightning strategy."""

    namespace: str
    tunes_workers = True
    _atomic_io: type

    def __init__(
        self,
        *args: Any,
        batch_size_is: Literal["global", "per_device"] = "global",
        lr_scaling: Literal["none", "linear", "sqrt"] = "none",
        base_batch_size: int | None = None,
        lr_warmup_steps: int = 0,
        micro_batch_size: int | Literal["auto"] | None = None,
        loss_weight: Literal["sum"] | Callable[[Any], Any] | None = None,
        batch_norm: Literal["global", "per_device"] = "global",
        seed: int | None = None,
        stream_is: Literal["auto", "whole", "sharded"] = "auto",
        num_workers: int | Literal["auto"] | None = None,
        pin_memory: bool | None = None,
        fuse_optimizer: bool = True,
        shard_optimizer: bool = False,
        grad_compression: Literal["bf16", "fp16"] | None = None,
        stall_timeout: float = 1800,
        on_nonfinite: Literal["warn", "skip", "error"] = "warn",
        deal_batches: bool = False,
        **kwargs: Any,
    ) -> None:
        # Spelled out, and not **options, so that editors and LightningCLI see them.
        given = locals()
        self.options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
        self._check_arguments(kwargs)
        super().__init__(*args, **kwargs)
        self.history = History()
        self.call: Call | None = None  # The Trainer call under way, and its seeds.
        self.seeds: Seeds | None = None
        self._run: Run | None = None
        self._plan: Plan | None = None

    def _check_arguments(self, kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    @property
    def plan(self) -> Plan | None:
        """What the strategy decided for the latest fit, validate, test or predict. None before the first."""
        return self._plan if self._run is None or self.lightning_module is None else make_plan(self._run)

    @property
    def last_seed(self) -> int | None:
        return None if self.seeds is None else self.seeds.base

    @property
    def run(self) -> Run:
        assert self._run is not None, "The Trainer has not started."
        return self._run

    @property
    def group(self) -> Group:
        return SoloGroup() if self._run is None else self._run.crew.home.group

    def _begin_run(self, trainer: Any, crew: Crew, name: str) -> Run:
        self._run = Run(self, trainer, crew, name, fit=self._run and self._run.fit)
        return self._run

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None}

    # Set-up

    def setup_environment(self) -> None:
        super().setup_environment()
        tuner.install(self.run)
        callbacks.mend(self.run.trainer)
        self.run.seed_for_setup()

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.run.set_up()
        if self.run.trains:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        host.optimizers_to_device(self, self.optimizers)
        self.run.optimizers.prepare()

    def process_dataloader(self, dataloader: object) -> object:
        return self.run.loaders.make(dataloader)

    def on_train_start(self) -> None:
        self.run.announce()

    def on_validation_start(self) -> None:
        if not self.run.trains:
            self.run.announce()

    def on_test_start(self) -> None:
        self.run.announce()

    def on_predict_start(self) -> None:
        self.run.announce()

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run.stepper.step("training_step", args, self.run.backward)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run.stepper.step("validation_step", args)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run.stepper.step("test_step", args)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run.stepper.step("predict_step", args)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        return self.run.stepper.manual_backward(closure_loss, optimizer, args, kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        run = self.run
        outer, run.accumulating = run.accumulating, True
        try:
            yield
        finally:
            run.accumulating = outer

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def completed() -> Any:
            loss = closure()
            self.run.crew.before_optimizer_step()
            return loss

        return self.run.optimizers.step(
            optimizer, partial(super().optimizer_step, optimizer, completed, model, **kwargs)
        )

    # Collectives, which go through the run's group so that a rank out of step gets an error.

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        self.group.exchange("a barrier")
        if name == "pre_setup":  # prepare_data has drawn on some ranks only.
            self.run.seed_for_setup()
        elif name == "post_setup":
            self.run.seed_after_setup()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self.group.broken else self.group.broadcast("a broadcast", obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self.group.exchange("a joint decision", bool(decision))
        return False not in decisions if all else True in decisions

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        seat = current_seat() or (None if self._run is None else self._run.crew.home)
        if seat is None or not host.is_whole_world(group):
            return super().all_gather(tensor, group, sync_grads)
        return all_gather_even(seat, tensor, sync_grads=sync_grads)

    # Checkpoints

    @property
    def checkpoint_io(self) -> Any:
        """Supplied lazily: an own plugin set at construction would collide with the user's."""
        holder: Any = self
        while hasattr(holder._checkpoint_io, "_checkpoint_io"):  # A wrapper, such as AsyncCheckpointIO.
            holder = holder._checkpoint_io
        lightnings = host.find(self.namespace, "plugins.TorchCheckpointIO")
        if holder._checkpoint_io is None or type(holder._checkpoint_io) is lightnings:
            holder._checkpoint_io = self._atomic_io()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._run is None or self._run.fit is None:
            return super().optimizer_state(optimizer)
        return self._run.fit.optimizers.state(optimizer, self.group)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        # Lightning converts the module only later, so float64 weights would be rounded to float32 on the way in.
        self.precision_plugin.convert_module(self.lightning_module)
        if self._run is not None and self._run.trains:
            pruned = checkpoint.get(TENSORS_KEY, {}).get("pruning", {}).keys() - pruned_names(self.lightning_module)
            checkpoint = {**checkpoint, "state_dict": with_plain_keys(checkpoint["state_dict"], pruned)}
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.run.optimizers.load(checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._run is not None:
            saving.save(self._run, checkpoint, filepath, storage_options)
        else:  # In the parent of spawned ranks, which has the weights and nothing else.
            Entry.of_weights(self.seeds).write(checkpoint)
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._run is None:
            super().remove_checkpoint(filepath)
        else:
            saving.remove(self._run, str(filepath))
