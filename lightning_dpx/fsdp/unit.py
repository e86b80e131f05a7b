"""A unit: the weights that are gathered together, and whose gradients are reduced together."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.peers import PEERS, Turn
from lightning_dpx.fsdp.rows import Shard
from lightning_dpx.fsdp.tensor import Sharded, plainly, users_attributes
from lightning_dpx.fsdp.torchs import Bucket
from lightning_dpx.view.following import current

Gathering = list[Callable[[bool], list[Tensor]]]  # For each bucket.


class Owner(Protocol):
    """The model, as its units need it."""

    def bring(self, unit: "Unit") -> None:
        """Gather a unit, and let go of those that are not in use."""

    def gradient_route(self) -> str:
        """What becomes of the gradients of the running backward: see ``ShardedModel``."""

    def wait_for_gradients(self) -> None: ...


@dataclass(eq=False)
class Weight:
    """A parameter's place in its unit."""

    parameter: Sharded
    unit: "Unit"
    place: int

    def __post_init__(self) -> None:
        # Memory that on one device would be its own, for as long as somebody holds that: its gathers, and whatever
        # has been assigned to its `.data`. Each has an offset and strides.
        self._aliases: list[tuple[weakref.ref[Any], int, tuple[int, ...]]] = []

    def values(self) -> Tensor:
        return self.unit.values()[self.place]

    def tracked(self) -> Tensor:
        return self.unit.tracked()[self.place]

    def before_write(self) -> None:
        if self.unit.forwards:
            raise ConfigurationError(
                f"A weight of {self.unit.name} is changed within that unit's forward, through a reference from outside "
                "it. Under dpx_fsdp, write to the module's own attribute there, or write before the forward."
            )
        self.unit.release()

    def add_alias(self, alias: Tensor) -> None:
        memory = alias.dpx_shard if type(alias) is Sharded else alias.untyped_storage()
        self._aliases = [each for each in self._aliases if each[0]() is not None]
        self._aliases.append((weakref.ref(memory), int(alias.storage_offset()), alias.stride()))

    def replace_aliases(self, alias: Tensor) -> None:
        self._aliases = []
        if type(alias) in (Tensor, nn.Parameter, Sharded):
            self.add_alias(alias)

    def update_aliases(self) -> None:
        """Call after an optimizer's step."""
        shard = self.parameter.dpx_shard
        for reference, offset, strides in list(self._aliases):
            if isinstance(memory := reference(), Shard):
                alias: Tensor = Sharded(memory).as_strided(shard.shape, strides, offset)
            elif memory is not None:
                alias = shard.rows.new_empty(0).set_(memory, offset, shard.shape, strides)
            else:
                continue
            alias.copy_(Sharded(shard))


def weight_behind(tensor: Tensor) -> Weight | None:
    """The parameter whose gathered memory a plain tensor lies in."""
    return getattr(tensor.untyped_storage(), "dpx_weight", None)


class Unit:
    """Some parameters, and their full values while those are here."""

    def __init__(self, name: str, parameters: Sequence[Sharded], buckets: Sequence[Bucket], owner: Owner) -> None:
        """``parameters`` are in the order of the buckets."""
        self.name = name
        self.weights = [Weight(parameter, self, place) for place, parameter in enumerate(parameters)]
        self.forwards = 0  # Of its modules, that are running.
        self.number = PEERS.add(self)
        self._buckets = buckets
        self._owner = owner
        self._gathering: Gathering | None = None
        self._values: list[Tensor] | None = None
        self._tracked: tuple[list[bool], list[Tensor]] | None = None  # With which of them take gradients.
        self._origins: Any = {}

    @property
    def state(self) -> object:
        return sum(weight.parameter.dpx_shard.writes for weight in self.weights)

    # Weights

    def start_gather(self) -> None:
        if self._values is None and self._gathering is None:
            self._gathering = PEERS.ask(_start_gather, [self])

    def finish_gather(self) -> None:
        self.start_gather()
        gathering, self._gathering = self._gathering or [], None
        with torch.inference_mode(False), torch.no_grad():
            self._values = [values for finish in gathering for values in finish(True)]
        for weight, values in zip(self.weights, self._values):
            storage: Any = values.untyped_storage()
            storage.dpx_weight = weight
            weight.add_alias(values)

    def values(self) -> list[Tensor]:
        if self._values is None:
            self._owner.bring(self)
        assert self._values is not None
        return self._values

    def tracked(self) -> list[Tensor]:
        """The full weights as a forward gets them. Their gradients are reduced once all have arrived."""
        parameters = [weight.parameter for weight in self.weights]
        with plainly():
            takes_gradient = [torch.is_grad_enabled() and each.requires_grad for each in parameters]
        if self._tracked is None or self._tracked[0] != takes_gradient:
            self.cut_graph()
            values = self.values()
            trained = [place for place, takes in enumerate(takes_gradient) if takes]
            linked = iter(Link.apply(self, trained, *(parameters[place] for place in trained)) if trained else ())
            with torch.inference_mode(False):
                weights = [next(linked) if takes else each.data for takes, each in zip(takes_gradient, values)]
            view = current()
            self._origins = {} if view is None or view.names is None else view.names
            for parameter, weight in zip(parameters, weights):
                weight.__class__ = nn.Parameter
                vars(weight).update(users_attributes(parameter))
                self._origins[id(weight)] = self._origins.get(id(parameter), 0)
            self._tracked = takes_gradient, weights
        return self._tracked[1]

    def cut_graph(self) -> None:
        """The next use gets a reduction of its own."""
        for weight in () if self._tracked is None else self._tracked[1]:
            self._origins.pop(id(weight), None)
        self._tracked = None

    def release(self) -> None:
        """Let go of the full weights. Their memory is freed with the last alias."""
        gathering, self._gathering = self._gathering or [], None
        self.cut_graph()
        self._values = None
        for finish in () if PEERS.group.broken else gathering:
            finish(False)

    # Gradients

    def reduce(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        """Turn this rank's gradients of the full weights into what autograd gives the parameters."""
        route = self._owner.gradient_route()
        if route == "replicated":
            return gradients
        if torch.is_grad_enabled():
            raise ConfigurationError(
                f"A backward with create_graph=True reaches the weights of {self.name}. dpx_fsdp cannot differentiate "
                "through the gradients of weights. Use dpx_ddp, with shard_optimizer=True if memory is short."
            )
        has_gradient = tuple(each is not None for each in gradients)
        all_ask = PEERS.ask(_reduce, [self], has_gradient, own=gradients, can_wait=True)
        if all_ask and route != "dealt":
            return self.take_gradients(has_gradient)
        if route == "own" or any(weight.parameter._backward_hooks for weight in self.weights):
            raise ConfigurationError(
                f"The ranks have used the weights of {self.name} differently, so dpx_fsdp cannot give their gradients "
                "to a hook, or to a backward of the step's own. Run the same layers on all ranks."
            )
        return [None] * len(gradients)

    def take_gradients(self, wanted: Sequence[bool] | None = None) -> list[Tensor | None]:
        """The sharded gradients that have been reduced so far. All ranks call this."""
        flags = iter(wanted or [True] * len(self.weights))
        found = chain.from_iterable(each.take_gradients(list(islice(flags, len(each)))) for each in self._buckets)
        gradients: list[Tensor | None] = []
        for weight, rows in zip(self.weights, found):
            gradient = None if rows is None else Sharded(Shard(rows, weight.parameter.dpx_shard.shape))
            if gradient is not None:
                gradient.dpx_shard.arrive = self._owner.wait_for_gradients
            gradients.append(gradient)
        return gradients


def _start_gather(units: Sequence[Unit], turn: Turn) -> Gathering:
    for weight in units[0].weights:
        weight.parameter.dpx_shard.take_back_exposed()
    gathering = [bucket.start_gather() for bucket in units[0]._buckets]
    for finish in () if turn.is_asking else gathering:
        finish(False)
    return gathering


def _reduce(units: Sequence[Unit], turn: Turn, has_gradient: Sequence[bool]) -> bool:
    (unit,) = units
    shards = [weight.parameter.dpx_shard for weight in unit.weights]
    zeros = (each.rows.new_zeros(each.shape) if has else None for each, has in zip(shards, has_gradient))
    gradients = iter(turn.own if turn.is_asking else zeros)
    for bucket in unit._buckets:
        bucket.reduce(
            [None if each is None else each.to_dense().contiguous() for each in islice(gradients, len(bucket))]
        )
    return turn.all_ask


class Link(torch.autograd.Function):
    """Leads from a unit's sharded parameters to their full values.

    So autograd itself knows when all of a unit's gradients are there, and adds the reduced ones to ``.grad``.
    """

    @staticmethod
    def forward(ctx: Any, unit: Unit, places: list[int], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dpx_weights = [unit.weights[place] for place in places]
        return tuple(unit.values()[place].data for place in places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        unit = ctx.dpx_weights[0].unit
        unit.cut_graph()
        by_place = {weight.place: gradient for weight, gradient in zip(ctx.dpx_weights, gradients)}
        reduced = unit.reduce([by_place.get(place) for place in range(len(unit.weights))])
        return None, None, *(reduced[place] for place in by_place)
