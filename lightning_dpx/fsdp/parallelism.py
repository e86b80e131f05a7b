"""One process a device, each with a shard of the parameters, their gradients and the optimizers' state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp import operations  # noqa: F401  # It gives sharded tensors their operators.
from lightning_dpx.fsdp.choosing import choose_units, wanted_units
from lightning_dpx.fsdp.model import ShardedModel
from lightning_dpx.fsdp.peers import PEERS
from lightning_dpx.fsdp.rows import Shard, own_range
from lightning_dpx.fsdp.tensor import Sharded, make_sharded
from lightning_dpx.fsdp.torchs import with_foreach_kernels
from lightning_dpx.optim.sharding import is_sharded
from lightning_dpx.parallel.gradients import Gradients, LocalGradients
from lightning_dpx.parallel.processes import ProcessParallelism
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.shards import copy_to_host, is_shard
from lightning_dpx.sync.meta import allocate_in_full, initialize
from lightning_dpx.sync.module_state import require_alike
from lightning_dpx.sync.report import Correction


class ShardedGradients(Gradients):
    """The gradients of sharded parameters arrive reduced. Those of the others are all-reduced after the backward."""

    def __init__(self, model: ShardedModel, replicated: Gradients) -> None:
        copies: list[Sequence[nn.Parameter]] = [[each.parameter] for unit in model.units for each in unit.weights]  # type: ignore[list-item]
        self._model = model
        self._parts = LocalGradients(lambda: copies), replicated

    @override
    def begin(self, *, sync: bool) -> None:
        self._model.is_in_backward = True
        for part in self._parts:
            part.begin(sync=True)

    @override
    def discard(self) -> None:
        self._model.is_in_backward = False
        PEERS.count_alike()
        self._model.collect_gradients()
        for part in self._parts:
            part.discard()

    @override
    def finish(self, corrections: Sequence[Correction], *, some_are_late: bool = False) -> None:
        self._model.is_in_backward = False
        self._model.collect_gradients()
        for part in self._parts:
            part.finish(corrections)


@dataclass(eq=False)
class ShardedParallelism(ProcessParallelism):
    """One rank of a ``dpx_fsdp`` job."""

    shards_weights = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._model: ShardedModel | None = None
        self._optimizers: list[Optimizer] = []
        PEERS.use(self.group)
        PEERS.count_alike()

    @override
    def place_weights(self, seed: int, patches: Patches) -> None:
        module = self.module
        given, sharded = wanted_units(module, self.options.shard_units, self.configured_units)

        def allocate(tensor: Tensor) -> None:
            if tensor not in sharded:
                return allocate_in_full(tensor)
            own = own_range(len(tensor))
            rows = torch.empty(own.stop - own.start, *tensor.shape[1:], dtype=tensor.dtype, device="cpu")
            return make_sharded(tensor, Shard(rows, tensor.shape))

        self.from_meta = initialize(module, seed, allocate)
        choices = choose_units(module, sharded, given)
        require_alike(self.group, [each for unit in choices for each in unit.parameters])
        patches.enter_context(with_foreach_kernels(Sharded))
        self._model = ShardedModel(choices, self.device)

    @override
    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        assert self._model is not None
        super().set_up(patches, training=training, manual_optimization=manual_optimization)
        if training:
            self.gradients = ShardedGradients(self._model, self.gradients)

    @override
    def around_step(self) -> AbstractContextManager[object]:
        assert self._model is not None
        return self._model.around_step()

    @override
    @contextmanager
    def dealing(self) -> Iterator[None]:
        assert self._model is not None
        with ExitStack() as stack:
            stack.enter_context(attributes_set(self._model, {"is_dealing": True}))
            stack.callback(self._model.collect_gradients)
            yield

    # Optimizers

    @override
    def adopt(self, optimizer: Optimizer, patches: Patches) -> None:
        if is_sharded(optimizer):
            raise ConfigurationError(
                f"{type(optimizer).__name__} shards the optimizer's state, which dpx_fsdp does already. Return the "
                "plain optimizer from configure_optimizers."
            )
        self._optimizers.append(optimizer)
        _map_state(
            optimizer,
            lambda parameter, value: parameter.cut_alike(value) if _is_full_state(parameter, value) else value,
        )
        patches.enter_context(optimizer.register_step_pre_hook(lambda *_: self.before_update()))
        patches.enter_context(optimizer.register_step_post_hook(lambda *_: self._after_update()))

    @override
    def outside_update(self) -> None:
        PEERS.in_step = False

    @override
    def before_update(self) -> None:
        self.meet_before_write()
        PEERS.in_step = True

    @override
    def meet_before_write(self) -> None:
        self.group.barrier("changing sharded weights or gradients")

    def _after_update(self) -> None:
        PEERS.in_step = False
        if self._model is not None:
            self._model.after_update()

    @override
    def release_weights(self, *, has_failed: bool, keeps_gradients: bool = True) -> None:
        PEERS.in_step = False
        model, self._model = self._model, None
        if model is None:
            return
        if not has_failed:
            self.meet_before_write()
        for optimizer in self._optimizers:  # Lightning would move the state to the host, and so gather it.
            _map_state(
                optimizer, lambda _, value: copy_to_host(value) if is_shard(value) and not value.is_cpu else value
            )
        if not keeps_gradients:  # They have been used, and the full weights need their room.
            self.module.zero_grad()
        with torch.inference_mode(False):
            model.close(gathers=not has_failed)


def _is_full_state(parameter: Tensor, value: object) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided
    return is_shard(parameter) and is_plain and (value.shape, value.dtype) == (parameter.shape, parameter.dtype)  # type: ignore[attr-defined]


def _map_state(optimizer: Optimizer, change: Callable[..., object]) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(state, dict):
            state.update({name: change(parameter, value) for name, value in state.items()})
