"""The view in which the rules are traced. It has no other rank to reach, and notes what a real one has to do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank
from lightning_dpx.compiling.batch_norm import batch_norm
from lightning_dpx.compiling.dynamo import example_number
from lightning_dpx.compiling.fake_recorder import FakeRecorder, UntraceableError
from lightning_dpx.compiling.signature import SymbolicRows
from lightning_dpx.errors import Notes
from lightning_dpx.view import rng
from lightning_dpx.view.aliases import share_memory
from lightning_dpx.view.cut_policy import CutPolicy
from lightning_dpx.view.layer_inputs import LayerInputs
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.pending import Sums
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View


class _Unreachable(Group):
    def __init__(self, real: Group) -> None:
        self.rank, self.size = real.rank, real.size

    @override
    def start(self, tag: str, value: Any) -> Any:
        raise UntraceableError


class LaterSum(NamedTuple):
    """A call of ``Sums.add`` or ``Sums.mean``, to be made once its segment has run."""

    method: str
    args: tuple[Any, ...]
    origin: int


class _Sum:
    """Stands for a pending sum. A rule can do nothing with it but return it."""

    def __init__(self, call: LaterSum) -> None:
        self.call = call


class _Sums(Sums):
    @override
    def add(self, term: Tensor, tag: Callable[[], str]) -> Any:
        if self.group.size == 1:
            return super().add(term, lambda: "")
        if not self._can_be_sent_along(term):
            raise UntraceableError
        return _Sum(LaterSum("add", (term,), self.origin))

    @override
    def mean(self, term: Tensor, count: Tensor | int, dtype: torch.dtype, tag: Callable[[], str]) -> Any:
        if self.group.size == 1 or not self._can_be_sent_along(term):
            return super().mean(term, count, dtype, tag)
        return _Sum(LaterSum("mean", (term, count, dtype), self.origin))


def later_sum(value: object) -> LaterSum | None:
    return value.call if type(value) is _Sum else None


class PolicyCall(NamedTuple):
    """A call of a method of ``CutPolicy``, and what that has answered."""

    method: str
    args: tuple[Any, ...]
    answer: bool | None


class _Policy:
    """Passes calls on to a copy of the real policy, with this trace's sizes, and notes them."""

    def __init__(self, real: CutPolicy) -> None:
        self.batch_sizes: Sequence[int] = ()
        self.calls: list[PolicyCall] = []
        self._copy = real.copy()

    def __getattr__(self, method: str) -> Callable[..., bool | None]:
        def call(*args: Any) -> bool | None:
            args = tuple(tuple(each) if isinstance(each, torch.Size) else each for each in args)
            examples = (
                tuple(map(example_number, each)) if type(each) is tuple else example_number(each) for each in args
            )
            self.calls.append(PolicyCall(method, args, getattr(self._copy, method)(*examples)))
            return self.calls[-1].answer

        return call


class _LayerInputs(LayerInputs):
    @override
    def _view_for(self, layer: object, x: Tensor, dim: int) -> View | None:
        return self._view if self._view.policy.should_cut(layer, x.shape, dim) else None


class TracedView(View):
    """Stands for a real view while fakes go through the rules."""

    is_traced = True
    policy: Any
    recorder: FakeRecorder

    def __init__(self, real: View, draws: Tensor) -> None:
        """``draws`` is a fake with a row of keys, and one of ``firsts``."""
        group = _Unreachable(real.group)
        super().__init__(Rank(group, real.rank.device, real.rank.module), Notes(speaks=False), real.devices)
        self.names = None
        self.sums = _Sums(group, self.aliases)
        self.policy = _Policy(real.policy)
        self.repeated = dict(real.repeated)
        self.layer_inputs = _LayerInputs(self)
        self.recorder = FakeRecorder(real.rank.device)
        self.keys = 0  # One for each draw.
        self.firsts: list[Any] = []  # Where in a key's sequence each device's rows begin.
        self.draws = draws
        self.recorder.name(draws, "draws")
        self._token: Tensor | None = None

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Forget what a node has done if it cannot be traced to its end."""
        lists: list[Any] = [self.recorder.lines, self.policy.calls, self.firsts, self.recorder.written]
        lengths, keys = list(map(len, lists)), self.keys
        try:
            yield
        except BaseException:
            for items, length in zip(lists, lengths):
                del items[length:]
            self.keys = keys
            raise

    @override
    def rows_of(self, length: int) -> Rows:
        count = len(self.devices) or self.group.size
        sizes = [(length + count - 1 - index) // count for index in range(count)]
        rows = SymbolicRows(sizes, self.group.rank, self.devices)
        rows.total = length
        return rows

    @override
    def is_arange(self, x: Tensor) -> bool:
        is_in_order = x.stride(0) == 1 and x.storage_offset() == 0
        return is_in_order and any(share_memory(x, each) for each in self.recorder.aranges)

    @override
    def start_draw(self) -> rng.Draw:
        self.keys += 1
        return partial(self._draw, self.keys - 1)

    def _draw(self, key: int, first: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Keys and positions come as data, so that the same code serves every step and every rank."""
        self.firsts.append(first)
        return self.record(_draw, self.draws, key, len(self.firsts) - 1, tuple(shape), dtype, device)

    @override
    def batch_norm(self, x: Sliced, *running: Any, **arguments: Any) -> list[Tensor]:
        if self._token is None and self.group.size > 1:
            self._token = self.record(torch.zeros, 1, dtype=torch.float64, device=x.device)
        count = x.numel() // x.shape[1]
        results: list[Tensor] = self.record(
            batch_norm, list(parts_of(x.local)), self._token, count, *running, **arguments
        )
        if self._token is not None:
            self._token = results.pop()
        return results


def _draw(
    draws: Tensor, key: int, first: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return rng.draw_in_graph(draws[0, key].to(device), draws[1, first].to(device), shape, dtype)
