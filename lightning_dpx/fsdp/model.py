"""A model whose parameters are sharded for the length of a Trainer call: when each unit is gathered, and let go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dpx.comm.rank import current_rank
from lightning_dpx.compiling.dynamo import hides_the_view
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.choosing import Choice
from lightning_dpx.fsdp.peers import PEERS
from lightning_dpx.fsdp.rows import Shard, end_exposures, own_rows_of
from lightning_dpx.fsdp.saved import saving_notes_of_weights
from lightning_dpx.fsdp.tensor import Sharded, make_plain, make_sharded
from lightning_dpx.fsdp.torchs import Sharder
from lightning_dpx.fsdp.unit import Unit, Weight
from lightning_dpx.machine import return_free_memory
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.shards import copy_to_host, is_shard, placed_like
from lightning_dpx.sync.module_state import copy_from_first_rank
from lightning_dpx.view.following import current
from lightning_dpx.view.rules.attributes import DATA

_OUTSIDE_GRAPHS = (
    "dpx_fsdp gathers this layer's weights between two graphs. With fullgraph=True, compile each block on its own, or "
    "name the compiled class in shard_units."
)


class _Hook:
    """A forward hook. In a copy or a pickle of the model, whose weights are plain, it does nothing."""

    def __init__(self, call: Callable[[nn.Module], None] | None = None, *, is_pre_hook: bool = False) -> None:
        self._call = call
        self._is_pre_hook = is_pre_hook

    def __call__(self, module: nn.Module, args: tuple[object, ...] = (), output: object = None) -> Any:
        return None if self._call is None else self._run(self._call, module, args, hides_the_view())

    @torch.compiler.disable(reason=_OUTSIDE_GRAPHS)
    def _run(self, call: Callable[[nn.Module], None], module: nn.Module, args: object, has_broken_graph: bool) -> Any:
        with torch._C.DisableTorchFunction():  # A mode, such as the view's meter, would take this for the step's work.
            call(module)
        # Without this break, a mark in the graph would have cut the layer's input.
        view = current() if has_broken_graph and self._is_pre_hook else None
        return None if view is None or view.layer_inputs is None else view.layer_inputs.before_layer(module, args)

    def __reduce__(self) -> tuple[object, ...]:
        return _Hook, ()


class _Lent(NamedTuple):
    """A full weight that stands in a module during its forward."""

    parameters: dict[str, Any]
    name: str
    weight: Weight
    full: Tensor
    version: int


class ShardedModel:
    """Shards a model's parameters in place, and puts plain ones into a module while its forward runs.

    Apart from those in a running forward, a rank holds the unit that was needed last, and the one expected next.
    """

    def __init__(self, choices: Sequence[Choice], device: torch.device) -> None:
        self.is_dealing = False  # The ranks run batches of their own.
        self.is_in_backward = False  # The step's, at whose end all gradients are collected.
        self._owners = {module: owners for choice in choices for module, owners in choice.entries}
        self._forwards: list[tuple[nn.Module, list[_Lent]]] = []
        self._here: list[Unit] = []
        self._previous: tuple[Unit, bool] | None = None  # With whether a backward needed it.
        self._following: dict[tuple[Unit, bool], Unit] = {}
        self._hooks = Patches()

        choices = [choice for choice in choices if choice.parameters]
        by_type = [_by_type(choice.parameters) for choice in choices]
        shapes = [
            [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in same]
            for own in by_type
            for same in own
        ]
        self._sharder = Sharder(PEERS.group, device, shapes)
        buckets = iter(self._sharder.buckets)
        self.units: list[Unit] = []
        for choice, own in zip(choices, by_type):
            parameters: list[Any] = [each for same in own for each in same]
            own_buckets = list(islice(buckets, len(own)))
            _move_into(parameters, [rows for bucket in own_buckets for rows in bucket.own_rows()])
            self.units.append(Unit(choice.name, parameters, own_buckets, self))
        for weight in self._weights():
            weight.parameter.dpx_shard.weight = weight
        for module in self._owners:
            if module._compiled_call_impl is not None:  # `module.compile()` would compile the hooks too.
                self._hooks.wrap(module, "_compiled_call_impl", partial(self._around, module))
                continue
            self._hooks.enter_context(
                module.register_forward_pre_hook(_Hook(self._enter, is_pre_hook=True), prepend=True)
            )
            self._hooks.enter_context(module.register_forward_hook(_Hook(self._exit), always_call=True))

    def _weights(self) -> list[Weight]:
        return [weight for unit in self.units for weight in unit.weights]

    # Gathering

    def bring(self, unit: Unit) -> None:
        self._release(but=unit)
        self._here.append(unit)
        unit.finish_gather()
        place = unit, torch._C._current_graph_task_id() != -1
        if self._previous is not None:
            self._following[self._previous] = unit
        self._previous = place
        if (expected := self._following.get(place)) is not None and PEERS.group.runs_ahead:
            self._here.append(expected)
            expected.start_gather()  # It travels while the device computes.

    def _release(self, but: Unit | None = None) -> None:
        for unit in self._here:
            if not unit.forwards and unit is not but:
                unit.release()
        self._here = [unit for unit in self._here if unit.forwards and unit is not but]

    def _around(self, module: nn.Module, call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            _Hook(self._enter)(module)
            return call(*args, **kwargs)
        finally:
            _Hook(self._exit)(module)

    def _enter(self, module: nn.Module) -> None:
        lent: list[_Lent] = []
        self._forwards.append((module, lent))
        tracked: dict[Unit, list[Tensor]] = {}
        for owner in self._owners[module]:
            for name, parameter in owner._parameters.items():
                weight: Any = parameter.dpx_shard.weight if isinstance(parameter, Sharded) else None
                if weight is not None and weight.parameter is parameter:
                    if weight.unit not in tracked:
                        tracked[weight.unit] = weight.unit.tracked()
                    full = owner._parameters[name] = tracked[weight.unit][weight.place]
                    weight.unit.forwards += 1
                    lent.append(_Lent(owner._parameters, name, weight, full, full._version))

    def _exit(self, module: nn.Module) -> None:
        if not self._forwards or self._forwards[-1][0] is not module:  # An earlier hook has raised.
            return
        _, lent = self._forwards.pop()
        for each in lent:
            each.weight.unit.forwards -= 1
            if each.parameters.get(each.name) is each.full:
                each.parameters[each.name] = each.weight.parameter
        if lent:
            _keep_writes(lent)

    @contextmanager
    def around_step(self) -> Iterator[None]:
        self._previous = None
        for unit in self._here:
            unit.cut_graph()
        end_exposures()
        with saving_notes_of_weights():
            yield

    # Gradients

    def gradient_route(self) -> str:
        """What becomes of the gradients of the running backward.

        "replicated": outside a step all ranks compute the same, so they stay as they are.
        "step" and "own": they are reduced, for the strategy's backward or for one that the user's step runs.
        "dealt": they are reduced, and collected when all ranks have run their batches.
        """
        view, rank = current(), current_rank()
        if view is not None and not view.is_closed:
            if self.is_dealing and view.is_in_forward:
                raise ConfigurationError("it runs a backward of its own through sharded weights")
            return "dealt" if self.is_dealing else "step" if self.is_in_backward else "own"
        if rank is not None and rank.forward.rows is not None and not rank.has_global_view:
            raise ConfigurationError(
                "A step on slices, as in prediction, takes the gradients of weights, and under dpx_fsdp each device's "
                "would be mixed with the others'. Freeze the weights, take torch.autograd.grad of the inputs, or use "
                "dpx_ddp."
            )
        return "replicated"

    def wait_for_gradients(self) -> None:
        self._sharder.wait_for_gradients()

    def collect_gradients(self) -> None:
        """Wait for the ranks that are still in a backward, and add what was reduced for them to ``.grad``."""
        with attributes_set(PEERS.group, {"before_next_exchange": None}):
            PEERS.group.barrier("the end of a backward through sharded weights")
        self._release()
        self.wait_for_gradients()
        for unit in self.units:
            for weight, gradient in zip(unit.weights, unit.take_gradients()):
                if gradient is not None:
                    held = weight.parameter.grad
                    weight.parameter.grad = gradient if held is None else held.add_(gradient)

    def after_update(self) -> None:
        end_exposures()
        self._release()
        with torch.no_grad():
            for weight in self._weights():
                weight.update_aliases()

    # The end of the call

    def close(self, *, gathers: bool) -> None:
        """Move the model to the host: in full, or after a failure as the shards that this rank has."""
        while self._forwards:
            self._exit(self._forwards[-1][0])
        self._hooks.close()
        end_exposures()
        self._release()
        self._following.clear()
        parameters = [weight.parameter for weight in self._weights()]
        self.units = []
        self._sharder.close()
        for parameter in parameters:
            return_free_memory()  # A full weight does not fit where a shard has been.
            shard, gradient = parameter.dpx_shard, parameter.grad
            shard.weight = None
            if gathers:
                make_plain(parameter, shard.gathered().cpu())
            else:
                make_sharded(parameter, Shard(shard.rows.cpu(), shard.shape))
            if gradient is not None:
                parameter.grad = gradient if gradient.is_cpu else copy_to_host(gradient)


def _by_type(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    def type_of(tensor: Tensor) -> str:
        return str(tensor.dtype)

    return [list(same) for _, same in groupby(sorted(parameters, key=type_of), type_of)]


def _move_into(parameters: Sequence[Tensor], memory: Sequence[Tensor]) -> None:
    """Make parameters sharded ones in FSDP's memory. Plain ones take rank 0's values, as under dpx_ddp."""
    for parameter, rows in zip(parameters, memory):
        if is_shard(parameter):
            own = parameter.own_rows
        else:
            full = parameter.detach().to(rows.device, copy=not rows.is_cpu).contiguous()
            copy_from_first_rank(PEERS.group, [full])
            own = own_rows_of(full)
        gradient = parameter.grad
        make_sharded(parameter, Shard(rows.copy_(own.reshape(rows.shape)), parameter.shape))
        if is_shard(gradient):
            parameter.grad = gradient.with_rows(gradient.own_rows.to(rows.device))
        elif gradient is not None:
            parameter.grad = placed_like(parameter, gradient)


def _keep_writes(lent: Sequence[_Lent]) -> None:
    """Copy this rank's rows back, since the forward may have written to a weight, even unseen through ``.data``."""
    shards = [each.weight.parameter.dpx_shard for each in lent]
    torch._foreach_copy_([each.rows for each in shards], [own_rows_of(each.full.detach()) for each in lent])
    watched = {id(owner) for owner, alias in DATA.aliases or () if not alias.is_inference() and alias._version}
    for each, shard in zip(lent, shards):
        is_replaced = getattr(each.full.untyped_storage(), "dpx_weight", None) is not each.weight
        shard.writes += is_replaced or each.full._version != each.version or id(each.full) in watched
        if is_replaced:
            each.weight.values().copy_(each.full.detach())
