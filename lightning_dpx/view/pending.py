"""Sums over the batch wait until a value is needed, and then all take one exchange.

Until then, small operations on them are only written down. So an ordinary step's loss and logs need no exchange of
their own: their sums ride in the step's report.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW, Group
from lightning_dpx.errors import ViewError
from lightning_dpx.view.base import Census, Facade, new_facade
from lightning_dpx.view.collectives import known_total, plain_as_whole, sum_over_ranks, whole_as_plain

_SMALL = 32  # Elements of a tensor that may wait.
_EXACT_TYPES = (torch.float32, torch.float64, torch.int64, torch.bool)  # Autocast leaves operations on them alone.
_HALF = 2**32  # An int64 travels as two halves, whose sums a float64 holds exactly.
TAG = f"{VIEW} sums"


class Pending(Facade):
    """``local`` is a stand-in with the right shape and type: the same operations, done on sums of 1."""

    sums: "Sums"
    is_tracked: bool  # By autograd.
    value: Tensor | None  # Once the sums are known.
    plain: Tensor | None  # Once code outside has got it. From then on this counts, since it may be changed.

    @staticmethod
    def __new__(cls, stand_in: Tensor, sums: "Sums", is_tracked: bool) -> "Pending":
        self = new_facade(cls, stand_in.shape, stand_in)
        self.sums = sums
        self.is_tracked = is_tracked
        self.value = None
        self.plain = None
        self.number = sums.census.add(self)
        return self

    def __init__(self, stand_in: Tensor, sums: "Sums", is_tracked: bool) -> None:
        """All is done in ``__new__``."""

    def known(self) -> Tensor:
        """Its value, to be read."""
        if self.value is None:
            self.sums.resolve()
        assert self.value is not None
        return self.value if self.plain is None else self.plain

    def as_plain(self) -> Tensor:
        if self.plain is None:
            with torch.enable_grad():
                self.plain = whole_as_plain(self.known(), self.sums.group, f"{TAG}, value {self.number}")
        return self.plain

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        """As for a size, or in ``torch.as_tensor``. Autograd has been passed by."""
        is_read = func is torch.ops.aten._local_scalar_dense.default
        with torch.overrides.enable_reentrant_dispatch():
            if not is_read and any(map(_is_tracked, args[1:])) and any(map(_is_tracked, filter(is_pending, args))):
                raise ViewError(
                    f"{func} got a sum over the batch past Python, as from TorchScript, and would cut its graph."
                )
            return func(*with_plain(args), **(kwargs or {}))


def is_pending(value: object) -> bool:
    return type(value) is Pending


def _is_tracked(value: object) -> bool:
    if type(value) is Pending and value.value is None:
        return value.is_tracked and torch.is_grad_enabled()
    return isinstance(value, Tensor) and torch.is_grad_enabled() and value.requires_grad


def _mapped(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(values, Tensor):
        return change(values)
    if type(values) is dict:
        return {name: _mapped(each, change) for name, each in values.items()}
    return type(values)([_mapped(each, change) for each in values]) if type(values) in (list, tuple) else values


def with_plain(values: Any) -> Any:
    return _mapped(values, lambda each: each.as_plain() if type(each) is Pending else each)


class _Operation(NamedTuple):
    func: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Pending
    has_graph: bool
    default_dtype: torch.dtype


def _own_saving() -> torch.autograd.graph.saved_tensors_hooks:
    """Activation checkpointing counts what is saved within its function, and these operations may run outside it."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class Sums:
    """The pending sums of one step, and the operations that wait for them."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.census: Census[Pending] = Census()
        self._terms: list[tuple[Tensor, Pending]] = []
        self._operations: list[_Operation] = []

    def add(self, term: Tensor, tag: str) -> Tensor:
        """The sum of the ranks' terms."""
        if self.group.size == 1 or term.numel() > _SMALL or term.dtype not in _EXACT_TYPES:
            return sum_over_ranks(term, self.group, tag)
        total = Pending(torch.ones_like(term), self, term.requires_grad)
        self._terms.append((term, total))
        return total

    # Writing down

    def defer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], *, in_place: bool) -> Pending | None:
        """The result of an operation that cannot fail on any values, or None if it has to run now."""
        operands: list[Tensor] = []
        _mapped((args, kwargs), lambda each: operands.append(each) or each)  # type: ignore[func-returns-value]
        if not all(map(self._may_wait, operands)) or (in_place and not is_pending(args[0])):
            return None
        own_args, own_kwargs = _mapped((args, kwargs), _stand_in)
        stand_in = func(*own_args, **own_kwargs)
        if not isinstance(stand_in, Tensor) or stand_in.dtype not in _EXACT_TYPES or stand_in.numel() > _SMALL:
            return None

        is_tracked = stand_in.is_floating_point() and func.__name__ != "detach" and any(map(_is_tracked, operands))
        if in_place:
            result = args[0]
            result.is_tracked |= is_tracked
        else:
            result = Pending(stand_in, self, is_tracked)
        args, kwargs = _mapped((args, kwargs), self._as_of_now)
        operation = _Operation(func, args, kwargs, result, torch.is_grad_enabled(), torch.get_default_dtype())
        self._operations.append(operation)
        return result

    def _may_wait(self, operand: Tensor) -> bool:
        if type(operand) is Pending:
            return operand.sums is self and operand.value is None
        return not isinstance(operand, Facade) and operand.numel() <= _SMALL and operand.layout == torch.strided

    def _as_of_now(self, operand: Tensor) -> Tensor:
        """A plain operand may be changed before the operation runs."""
        if type(operand) is Pending:
            return operand
        with _own_saving():
            return plain_as_whole(operand.clone(), self.group, f"{TAG}, operand {len(self._operations)}")

    # Catching up

    @property
    def are_on_host(self) -> bool:
        return all(term.is_cpu for term, _ in self._terms)

    def numbers(self) -> list[float]:
        """This rank's terms, for whoever adds them up and then calls ``finish``."""
        return [number for term, _ in self._terms for number in _packed(term).tolist()]

    def finish(self, totals: Sequence[float]) -> None:
        self._take(self._terms, torch.tensor(totals, dtype=torch.float64, device="cpu"))
        self._catch_up()

    def resolve(self) -> None:
        for device in dict.fromkeys(term.device for term, _ in self._terms):
            own = [pair for pair in self._terms if pair[0].device == device]
            packed = torch.cat([_packed(term) for term, _ in own])
            tag = f"{TAG}, {len(packed)} numbers up to value {own[-1][1].number}"
            self._take(own, self.group.start_all_reduce(tag, packed)())
        self._catch_up()

    def _take(self, terms: list[tuple[Tensor, Pending]], totals: Tensor) -> None:
        widths = [term.numel() * (1 if term.is_floating_point() else 2) for term, _ in terms]
        for (term, pending), total in zip(terms, totals.split(widths)):
            with torch.inference_mode(term.is_inference()), torch.enable_grad():
                tag = f"{TAG}, value {pending.number}"
                pending.value = known_total(term, _unpacked(total, term), self.group, tag)

    def _catch_up(self) -> None:
        operations = self._operations
        self._terms = []
        self._operations = []
        default_dtype = torch.get_default_dtype()
        with _own_saving():
            for func, args, kwargs, result, has_graph, own_dtype in operations:
                args, kwargs = _mapped((args, kwargs), lambda each: each.value if type(each) is Pending else each)  # type: ignore[arg-type, return-value]
                torch.set_default_dtype(own_dtype)
                with torch.inference_mode(result.local.is_inference()), torch.set_grad_enabled(has_graph):
                    result.value = func(*args, **kwargs)
        torch.set_default_dtype(default_dtype)

    def close(self) -> None:
        """Whatever outlives the step becomes a plain tensor."""
        self.resolve()
        survivors = self.census.alive()
        self.census.forget()
        for tensor in survivors:
            tensor.become(tensor.as_plain())


def _stand_in(operand: Tensor) -> Tensor:
    return operand.local if type(operand) is Pending else operand.detach()


def _packed(term: Tensor) -> Tensor:
    flat = term.detach().reshape(-1)
    return flat.double() if flat.is_floating_point() else torch.cat([flat // _HALF, flat % _HALF]).double()


def _unpacked(total: Tensor, term: Tensor) -> Tensor:
    if term.is_floating_point():
        return total.view(term.shape).to(term.dtype, copy=True)
    high, low = total.long().view(2, *term.shape)
    return high * _HALF + low
