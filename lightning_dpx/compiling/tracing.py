"""Trace a segment: run a graph's calls through the view's rules on fakes, for as long as they need no other rank."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from lightning_dpx.compiling import dynamo
from lightning_dpx.compiling.fake_recorder import RefusingDraws, UntraceableError
from lightning_dpx.compiling.program import Call, Program, Values, rebuilt
from lightning_dpx.compiling.signature import Fakes, Opaque, Signature, SymbolicRows, TensorKind
from lightning_dpx.compiling.traced_view import TracedView, later_sum
from lightning_dpx.errors import view_errors
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.following import following
from lightning_dpx.view.meter import work_of
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.pending import own_saving
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View

_MOST_DRAWS = 2**20


def _pins_a_size(condition: Any) -> bool:
    """Whether a condition holds for one size only, as after ``int(size)``. 0 and 1 are special to any compiler."""
    return isinstance(condition, sympy.Eq) and any(side.is_Integer and side > 1 for side in condition.args)


class Trace:
    """The calls from ``start`` to ``end``, as they have run on fakes.

    A call that holds for one size only is left out too, so that the segment serves all others.
    """

    def __init__(self, program: Program, start: int, signature: Signature, real: View) -> None:
        self.program = program
        self.start = self.end = start
        self.symbols = dynamo.Symbols(signature.numbers)
        with self.symbols.fakes:
            draws = torch.empty(2, _MOST_DRAWS, dtype=torch.int64, device=real.rank.device)
        self.view = TracedView(real, draws)
        self.values: Values = {}
        self.given: list[Any] = []  # The fakes of the live values' leaves.
        self.weights: list[fx.Node] = []  # Those that it has used.
        self.anchors: dict[int, Tensor] = {}  # By the `id` of an input, the leaf at which its gradient would arrive.
        self.work: Counter[tuple[str, bool]] = Counter()  # By the operation's name, and whether it is shared.
        self.is_spoiled = False  # By a condition of the call at `end`.
        self._signature = signature

    def run(self, real: Values, may_trace: Callable[[int, Values], bool]) -> None:
        view = self.view
        with ExitStack() as stack:
            stack.callback(view_errors.reset, view_errors.set([]))
            for context in (following(lambda: view), own_saving(), self.symbols.faking()):
                stack.enter_context(context)
            self._make_inputs(real)
            for call in self.program.calls[self.start :]:
                if not (may_trace(self.end, self.values) and self._run_call(call, real)):
                    break
                self.end += 1

    def _make_inputs(self, real: Values) -> None:
        fakes = Fakes(self.symbols.symbols, self.view, self._new_tensor)
        with torch.enable_grad():
            self.given = list(map(fakes.value, self._signature.values))
        self.view.policy.batch_sizes = list(map(fakes.number, self._signature.batch_sizes))
        remaining = iter(self.given)
        for node in self.program.live_at(self.start):
            self.values[node] = rebuilt(real[node], lambda _: next(remaining))
        for place, value in enumerate(self.given):
            for number, tensor in enumerate(local_tensors(value)):
                self.view.recorder.name(tensor, f"x{place}_{number}")

    def _new_tensor(self, kind: TensorKind, shape: Sequence[Any], strides: Sequence[Any] | None) -> Tensor:
        """One that takes a gradient is no leaf, so that it may be written to."""
        how: Any = {"dtype": kind.dtype, "device": kind.device}
        tensor = torch.empty(shape, **how) if strides is None else torch.empty_strided(shape, strides, **how)
        if kind.requires_grad and 0 in (kind.strides or ()):
            self.anchors[id(tensor)] = tensor.requires_grad_()
        elif kind.requires_grad:
            self.anchors[id(tensor)] = torch.empty((), **how, requires_grad=True)
            tensor.copy_(self.anchors[id(tensor)])
        return tensor

    def _add_weight(self, node: fx.Node, real: Tensor) -> None:
        fake = self.values[node] = self.symbols.fakes.from_tensor(real, static_shapes=True)
        self.anchors[id(fake)] = fake
        self.view.recorder.name(fake, f"w{len(self.weights)}")
        self.weights.append(node)

    def _run_call(self, call: Call, real: Values) -> bool:
        operands = leaves([self.values[node] for node in call.node.all_input_nodes if node in self.values])
        if not call.is_traceable or any(each is Opaque or later_sum(each) for each in operands):
            return False
        view = self.view
        view.sums.origin = call.origin
        known = len(self.symbols.conditions)
        try:
            with view.undone_on_failure():
                for node in call.node.all_input_nodes:
                    if node not in self.values:
                        self._add_weight(node, real[node])
                with RefusingDraws(), view.recorder:
                    result = call.run(self.values)
                self._check(result, known)
        except (Exception, UntraceableError):  # If the error is the user's, it comes again on the real tensors.
            self.is_spoiled = len(self.symbols.conditions) > known
            return False
        self.values[call.node] = result
        self._count_work(call, result)
        return True

    def _check(self, result: object, known: int) -> None:
        strides = {self.symbols.names[place] for place in self._signature.strides}
        if any(_pins_a_size(each) and not each.free_symbols <= strides for each in self.symbols.conditions[known:]):
            raise UntraceableError
        for value in leaves([result]):
            if type(value) is Sliced and type(value.split_.rows) not in (Rows, SymbolicRows):
                raise UntraceableError
            for tensor in local_tensors(value):
                self.view.recorder.text(tensor)  # It raises for one that has passed the recorder by.

    def _count_work(self, call: Call, result: object) -> None:
        operands = [
            each for each in leaves([self.values[node] for node in call.node.all_input_nodes]) if torch.is_tensor(each)
        ]
        name = str(getattr(call.node.target, "__name__", call.node.target))
        work = 0 if call.is_layer_input else work_of(name, operands, result, as_int=dynamo.example_number)
        self.work[name, Sliced in map(type, operands)] += round(work)


def local_tensors(value: object) -> Sequence[Tensor]:
    """The tensors that compiled code gets for a value."""
    if type(value) is Sliced:
        return parts_of(value.local)
    return [value] if isinstance(value, Tensor) else []
