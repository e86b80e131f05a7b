"""Sums over the batch wait until a value is needed, and then all take one exchange.

Until then, small operations on them are only written down. So an ordinary step's loss and logs need no exchange of
their own: their sums are sent along with the step's report.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW, Group
from lightning_dpx.errors import ViewError
from lightning_dpx.view.aliases import AliasTracker, share_memory
from lightning_dpx.view.arguments import leaves, mapped
from lightning_dpx.view.collectives import as_complete, as_partial, known_total, sum_over_ranks
from lightning_dpx.view.subclasses import inside
from lightning_dpx.view.wrapper import LiveTensors, WrapperTensor, new_wrapper

_SMALL = 32  # Elements of a tensor that may wait.
_EXACT_TYPES = (torch.float32, torch.float64, torch.int64, torch.bool)  # Autocast leaves operations on them alone.
_HALF = 2**32  # An int64 travels as two halves, whose sums a float64 holds exactly.
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_DETACHING = (torch.detach, Tensor.detach)
TAG = f"{VIEW} sums"


class Pending(WrapperTensor):
    """A sum over the batch that has not been exchanged yet, or a small value that is computed from such sums.

    ``local`` is a placeholder with the right shape and type: the same operations, done on sums of 1.
    """

    sums: "Sums"
    number: int  # Its place among the step's pending tensors.
    is_tracked: bool  # By autograd.
    value: Tensor | None = None  # Once the sums are known.
    plain: Tensor | None = None  # Once code outside has got it. From then on this counts, since it may be changed.
    node: object = None  # While this is the `grad_fn` of `plain`, all of its gradient reaches `value`.
    has_views = False  # Other pending tensors are views of it, or it is one of them.

    def known(self) -> Tensor:
        """Return its value, to be read. That exchanges all pending sums if it has to."""
        if self.value is None:
            self.sums.resolve()
        assert self.value is not None
        return self.value if self.plain is None else self.plain

    def as_plain(self) -> Tensor:
        """Return its value as a plain tensor, which the user's code may go on to change."""
        if self.plain is None:
            with torch.enable_grad():
                self.plain = as_partial(self.known(), self.sums.group, f"{TAG}, value {self.number}")
            self.node = self.plain.grad_fn
            if self.node is not None and self._has_other_readers():
                self.sums.aliases.freeze(self.plain, "A sum over the batch")
        return self.plain

    def as_subclass(self, cls: Any) -> Any:
        return self.as_plain().as_subclass(cls)

    def _has_other_readers(self) -> bool:
        """Whether a write to ``plain`` would have to change the graph of a view, or a retained gradient."""
        value = self.value
        assert value is not None
        others = [each.value for each in self.sums.live.alive() if each is not self] if self.has_views else []
        return value.retains_grad or any(
            other is not None and other.requires_grad and share_memory(other, value) for other in others
        )

    def with_complete_gradient(self) -> Tensor | None:
        """The tensor at which every rank gets all of this one's gradient, unless ``plain`` has taken its place."""
        known = self.known()
        if self.plain is None:
            return known if known.requires_grad else None
        return self.value if self.node is not None and self.plain.grad_fn is self.node else None

    def retained_gradient(self) -> Tensor | None:
        tensor = self.with_complete_gradient()
        if tensor is None:
            tensor = self.known()
        return tensor.grad if tensor.retains_grad or tensor.is_leaf else None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        """Run an operation that has passed Python and autograd by, as for a size or in ``torch.as_tensor``."""
        is_read = func is torch.ops.aten._local_scalar_dense.default
        with torch.overrides.enable_reentrant_dispatch():
            if not is_read and any(map(_is_tracked, args[1:])) and any(map(_is_tracked, filter(is_pending, args))):
                raise ViewError(
                    f"{func} got a sum over the batch past Python, as from TorchScript, and would cut its graph."
                )
            return func(*with_plain(args), **(kwargs or {}))


def _pending(stand_in: Tensor, sums: "Sums", is_tracked: bool) -> Pending:
    pending = new_wrapper(Pending, stand_in.shape, stand_in, sums.live)
    pending.sums = sums
    pending.number = sums.count = sums.count + 1
    pending.is_tracked = is_tracked
    return pending


def is_pending(value: object) -> bool:
    return type(value) is Pending


def _is_tracked(value: object) -> bool:
    if type(value) is Pending and value.value is None:
        return value.is_tracked and torch.is_grad_enabled()
    return isinstance(value, Tensor) and torch.is_grad_enabled() and value.requires_grad


def with_plain(values: Any) -> Any:
    """The values, with pending sums as plain tensors, and carriers unwrapped."""
    return mapped(values, lambda each: each.as_plain() if type(each) is Pending else inside(each))


class _Operation(NamedTuple):
    func: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Pending
    has_graph: bool
    default_dtype: torch.dtype


class _Total:
    """A sum that the user's code never sees, and that so needs no tensor to stand for it."""

    value: Tensor

    def __init__(self, number: int) -> None:
        self.number = number


class _Term(NamedTuple):
    """This rank's part of a sum."""

    value: Tensor
    total: Pending | _Total
    origin: int


def _ratio(total: _Total, count: _Total | int, dtype: torch.dtype) -> Tensor:
    return (total.value / (count.value if isinstance(count, _Total) else count)).to(dtype)


def own_saving() -> torch.autograd.graph.saved_tensors_hooks:
    """Keep what these operations save out of an activation checkpoint, outside which they may run."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class Sums:
    """The pending sums of one step, and the operations that wait for them."""

    def __init__(self, group: Group, tracker: AliasTracker) -> None:
        self.group = group
        self.aliases = tracker
        self.origin = 0  # Of the operation under way, and so of its results and terms. See origins.py.
        self.count = 0  # Of the pending tensors so far.
        self.live: LiveTensors[Pending] = LiveTensors()
        self._terms: list[_Term] = []
        self._operations: list[_Operation] = []

    def add(self, term: Tensor, tag: Callable[[], str]) -> Tensor:
        """The sum of the ranks' terms."""
        if not self._can_be_sent_along(term):
            return sum_over_ranks(term, self.group, f"{tag()}, by {self.origin % _HALF:x}")
        total = _pending(torch.ones_like(term), self, term.requires_grad)
        self._terms.append(_Term(term, total, self.origin))
        return total

    def mean(self, term: Tensor, count: Tensor | int, dtype: torch.dtype, tag: Callable[[], str]) -> Tensor:
        """The sum of the terms over ``count``, which is the global one, or else a tensor with this rank's part."""
        if not (self._can_be_sent_along(term) and dtype in _EXACT_TYPES):
            total = self.add(term, tag)
            return (total / (self.add(count, tag) if isinstance(count, Tensor) else count)).to(dtype)
        result = _pending(torch.ones_like(term, dtype=dtype), self, term.requires_grad)
        args = self._total(term, result), self._total(count, result) if isinstance(count, Tensor) else count, dtype
        self._operations.append(_Operation(_ratio, args, {}, result, term.requires_grad, torch.get_default_dtype()))
        return result

    def _total(self, term: Tensor, result: Pending) -> _Total:
        total = _Total(result.number)
        self._terms.append(_Term(term, total, self.origin))
        return total

    def _can_be_sent_along(self, term: Tensor) -> bool:
        return self.group.size > 1 and term.numel() <= _SMALL and term.dtype in _EXACT_TYPES

    # Writing down

    def defer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], *, in_place: bool) -> Pending | None:
        """The result of an operation that cannot fail on any values, or None if it has to run now."""
        operands = [each for each in leaves(args) if isinstance(each, Tensor)]
        if any(map(torch.is_tensor, kwargs.values())) or not all(map(self._may_wait, operands)):
            return None
        if in_place and type(args[0]) is not Pending:
            return None
        if in_place:  # Others may share its stand-in.
            args[0].local = args[0].local.clone()
        stand_in = func(*mapped(args, _stand_in), **kwargs)
        if stand_in is NotImplemented or stand_in.dtype not in _EXACT_TYPES or stand_in.numel() > _SMALL:
            return None

        has_graph = any(map(_is_tracked, operands)) and func not in _DETACHING
        is_tracked = has_graph and stand_in.is_floating_point()
        if in_place:
            result = args[0]
            result.is_tracked |= is_tracked
        else:
            result = _pending(stand_in, self, is_tracked)
            if is_tracked and type(args[0]) is Pending and share_memory(stand_in, args[0].local):
                result.has_views = args[0].has_views = True
        operation = _Operation(
            func, mapped(args, self._as_of_now), kwargs, result, has_graph, torch.get_default_dtype()
        )
        self._operations.append(operation)
        return result

    def detached_copy(self, pending: Pending) -> Pending:
        """Defer the copy that ``self.log`` takes, as a single operation."""
        result = _pending(pending.local, self, False)
        self._operations.append(_Operation(Tensor.clone, (pending,), {}, result, False, torch.get_default_dtype()))
        return result

    def _may_wait(self, operand: Tensor) -> bool:
        if type(operand) is Pending:
            return operand.sums is self and operand.value is None
        return not isinstance(operand, WrapperTensor) and operand.numel() <= _SMALL and operand.layout == torch.strided

    def _as_of_now(self, operand: object) -> object:
        """Copy a plain operand, which may be changed before the operation runs."""
        if type(operand) is Pending or not isinstance(operand, Tensor):
            return operand
        with own_saving():
            return as_complete(operand.clone(), self.group, f"{TAG}, operand {len(self._operations)}")

    # Catching up

    @property
    def are_on_host(self) -> bool:
        return all(term.is_cpu for term, *_ in self._terms)

    def _sort_terms(self) -> int:
        """Put them in an order that is alike on all ranks, and return a checksum of their origins."""
        self._terms.sort(key=attrgetter("origin"))
        return hash(tuple(term.origin for term in self._terms)) % _HALF

    def numbers(self) -> list[float]:
        """This rank's terms, for whoever adds them up and then calls ``finish``."""
        numbers: list[float] = [self._sort_terms()] if self._terms else []
        for term, *_ in self._terms:
            numbers += [term.item()] if _is_one_float(term) else _packed(term).tolist()
        return numbers

    def finish(self, totals: Sequence[float]) -> None:
        """Take the totals of ``numbers``, and run the deferred operations."""
        if totals[0] != self._sort_terms() * self.group.size and not self.group.broken:
            raise ViewError(
                "The ranks have computed a sum over the batch from different tensors or numbers, as when they join "
                "tensors in the order of a set of strings. Loop over sorted(...), or set PYTHONHASHSEED=0."
            )
        start = 1
        for term, pending, _ in self._terms:
            if _is_one_float(term):
                total = torch.full_like(term, _as_type(totals[start], term.dtype))
            else:
                own = torch.tensor(totals[start : start + _width(term)], dtype=torch.float64, device="cpu")
                total = _unpacked(own, term)
            self._take(term, pending, total)
            start += _width(term)
        self._catch_up()

    def resolve(self) -> None:
        """Exchange all pending sums now, and run the deferred operations."""
        if not self._terms:
            return
        checksum = self._sort_terms()
        for device in dict.fromkeys(term.device for term, *_ in self._terms):
            own = [(term, total) for term, total, _ in self._terms if term.device == device]
            packed = torch.cat([_packed(term) for term, _ in own])
            tag = f"{TAG}, {len(packed)} numbers of origin {checksum:x}"
            totals = self.group.start_all_reduce(tag, packed)().split([_width(term) for term, _ in own])
            for (term, pending), total in zip(own, totals):
                self._take(term, pending, _unpacked(total, term))
        self._catch_up()

    def _take(self, term: Tensor, pending: Pending | _Total, total: Tensor) -> None:
        pending.value = total
        if term.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():  # Whatever the code that needs the value is in.
                pending.value = known_total(term, total, self.group, f"{TAG}, value {pending.number}")

    def _catch_up(self) -> None:
        operations = self._operations
        self._terms = []
        self._operations = []
        default_dtype = torch.get_default_dtype()
        is_inference = torch.is_inference_mode_enabled() and not any(each.has_graph for each in operations)
        with torch.inference_mode(is_inference), torch.no_grad(), own_saving():
            for func, args, kwargs, result, has_graph, own_dtype in operations:
                if own_dtype != torch.get_default_dtype():
                    torch.set_default_dtype(own_dtype)
                if has_graph != torch.is_grad_enabled():
                    torch.set_grad_enabled(has_graph)
                result.value = func(*mapped(args, _value), **kwargs)
        torch.set_default_dtype(default_dtype)

    def close(self) -> None:
        """Turn every pending tensor that outlives the step into a plain one."""
        self.resolve()
        survivors = self.live.alive()
        self.live.forget()
        for tensor in survivors:
            plain = tensor.as_plain()
            tensor.become(plain, tensor.retained_gradient(), is_leaf=plain.is_leaf)


def _stand_in(operand: object) -> object:
    if type(operand) is Pending:
        return operand.local
    return operand.detach() if isinstance(operand, Tensor) else operand


def _value(operand: Any) -> Any:
    return operand.value if type(operand) is Pending else operand


def _is_one_float(term: Tensor) -> bool:
    return term.ndim == 0 and term.is_floating_point()


def _as_type(number: float, dtype: torch.dtype) -> float:
    """Overflow to infinity as ``dtype`` would. torch refuses to fill a float32 with a number that is too large."""
    return number * math.inf if dtype == torch.float32 and abs(number) > _LARGEST_FLOAT32 else number


def _width(term: Tensor) -> int:
    return term.numel() * (1 if term.is_floating_point() else 2)


def _packed(term: Tensor) -> Tensor:
    flat = term.detach().reshape(-1)
    return flat.double() if flat.is_floating_point() else torch.cat([flat // _HALF, flat % _HALF]).double()


def _unpacked(total: Tensor, term: Tensor) -> Tensor:
    if term.is_floating_point():
        return total.view(term.shape).to(term.dtype, copy=True)
    high, low = total.long().view(2, *term.shape)
    return high * _HALF + low
