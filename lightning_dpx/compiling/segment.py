"""Run a traced segment on real tensors, and give the view all that its rules would have."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from lightning_dpx.comm.group import VIEW
from lightning_dpx.compiling import dynamo, unused
from lightning_dpx.compiling.local_code import LocalCode
from lightning_dpx.compiling.program import Values, rebuilt
from lightning_dpx.compiling.traced_view import PolicyCall, later_sum
from lightning_dpx.compiling.tracing import Trace, local_tensors
from lightning_dpx.devices import to_device
from lightning_dpx.view import rng
from lightning_dpx.view.aliases import share_memory
from lightning_dpx.view.cut_policy import CutPolicy
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import Parts
from lightning_dpx.view.recorder import SYMBOLIC
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View

_Number = Callable[[Any], Any]  # Gives the present value of a number that may be symbolic.


class _Run(NamedTuple):
    """One run of a segment."""

    live: Sequence[Any]
    results: Sequence[Tensor]
    view: View
    origin: int


_Make = Callable[[_Run], Any]


@dataclass(frozen=True)
class _Output:
    """A value that later nodes use. It may stand at several places, and is made once."""

    place: int


class Segment:
    """Some calls of a graph, as compiled code for any sizes that meet the conditions of their trace."""

    def __init__(self, trace: Trace, compiler: dynamo.Compiler) -> None:
        self.end = trace.end
        program = trace.program
        self._trace = trace
        self._results: list[Tensor] = []
        self._values: dict[int, tuple[Any, int]] = {}  # By `id`, with the origin that it gets.
        self.outputs: dict[fx.Node, Any] = {}
        for call in program.calls[trace.start : trace.end]:
            if program.last_use.get(call.node, -1) >= trace.end:
                value = trace.values[call.node]
                self.outputs[call.node] = rebuilt(value, lambda each: self._output(each, call.origin))  # noqa: B023
        self.code = LocalCode(trace, self._results, compiler)
        self.holds_for = trace.symbols.check()
        self.weights = trace.weights
        self.work = trace.work
        self.keys = trace.view.keys
        written = [local_tensors(each)[0] for each in trace.view.recorder.written]
        rows = {place: local_tensors(each)[0] for place, each in enumerate(trace.given) if type(each) is Sliced}
        self.written = [place for place, local in rows.items() if any(share_memory(local, each) for each in written)]
        tensors = [trace.values[node] for node in trace.weights]
        tensors += [tensor for place in self.code.inputs for tensor in local_tensors(trace.given[place])]
        anchors = {
            id(trace.anchors[id(each)]): place for place, each in enumerate(tensors) if id(each) in trace.anchors
        }
        self.reaches = [unused.reach_of(result, anchors) for result in self._results]
        self.may_leave_unused = len(set(filter(None, self.reaches))) > 1
        trace.values.clear()

    def _output(self, value: Any, origin: int) -> _Output:
        if id(value) not in self._values:
            self._values[id(value)] = value, origin
            if not any(value is each for each in self._trace.given):
                call = later_sum(value)
                for each in [value] if call is None else call.args:
                    self._results += [x for x in local_tensors(each) if not any(x is known for known in self._results)]
        return _Output(list(self._values).index(id(value)))

    def plan(self, numbers: Sequence[int], device: torch.device) -> "Plan":
        """Work out all that depends on the sizes."""
        known = dict(zip(self._trace.symbols.names, map(sympy.Integer, numbers)))
        found: dict[Any, Any] = {}

        def number(value: Any) -> Any:
            if not isinstance(value, SYMBOLIC):
                return value
            if (expression := dynamo.expression_of(value)) not in found:
                kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
                found[expression] = kind(expression.xreplace(known))
            return found[expression]

        view = self._trace.view
        calls = [call._replace(args=rebuilt(call.args, number)) for call in view.policy.calls]
        makers = [self._maker(value, origin, number) for value, origin in self._values.values()]
        with torch.inference_mode(False):
            extras = list(map(number, self.code.numbers))
            extras = [torch.empty(each, 0, device=device) if type(each) is int else each for each in extras]
            firsts = torch.tensor(list(map(number, view.firsts)), dtype=torch.int64, device="cpu")
        return Plan(self, _without_repeats(calls), makers, extras, firsts)

    def _maker(self, value: Any, origin: int, number: _Number) -> _Make:
        if not isinstance(value, Tensor) and later_sum(value) is None:
            constant = number(value)
            return lambda run: constant
        for place, given in enumerate(self._trace.given):
            if value is given:
                return lambda run: run.live[place]
        if call := later_sum(value):
            args = [self._maker(each, origin, number) for each in call.args]

            def add_up(run: _Run) -> Tensor:
                run.view.sums.origin = run.origin + call.origin
                return getattr(run.view.sums, call.method)(*[each(run) for each in args], lambda: f"{VIEW} sum")

            return add_up
        places = [next(place for place, each in enumerate(self._results) if each is x) for x in local_tensors(value)]
        if type(value) is not Sliced:
            return lambda run: run.results[places[0]]
        return self._sliced_maker(value, places, origin, number)

    def _sliced_maker(self, fake: Sliced, places: Sequence[int], origin: int, number: _Number) -> _Make:
        dim, traced, outer, inner = fake.split_
        rows = Rows(list(map(number, traced.sizes)), traced.rank, traced.devices)
        rows.are_thin |= bool(traced.are_thin)
        split = Split(dim, rows, number(outer), number(inner))
        layout = None if fake.layout_ is None else Layout(*rebuilt(tuple(fake.layout_), number))
        is_read_only = self._trace.view.aliases.is_read_only(fake.local)

        def make(run: _Run) -> Sliced:
            parts = [run.results[place] for place in places]
            sliced = Sliced(Parts(parts, rows.devices) if rows.devices else parts[0], split, run.view)
            sliced.layout_ = layout
            sliced.origin = run.origin + origin
            if is_read_only:
                run.view.aliases.forbid_writes(sliced.local)
            return sliced

        return make


def _without_repeats(calls: Sequence[PolicyCall]) -> list[PolicyCall]:
    """Between two questions, only the last of equal notes counts."""
    kept: list[PolicyCall] = []
    since = 0
    for call in calls:
        if call.answer is not None:
            since = len(kept) + 1
        elif call in kept[since:]:
            del kept[kept.index(call, since)]
        kept.append(call)
    return kept


class Plan:
    """A segment at one set of sizes."""

    def __init__(
        self, segment: Segment, calls: Sequence[PolicyCall], makers: Sequence[_Make], numbers: list[Any], firsts: Tensor
    ) -> None:
        self.segment = segment
        self._policy_calls = calls
        self._asks = any(call.answer is not None for call in calls)
        self._makers = makers
        self._numbers = numbers
        self._firsts = firsts
        self._has_run = False

    def fits(self, policy: CutPolicy) -> bool:
        """Whether the policy would cut the layers' inputs as it did in the trace."""
        return not self._asks or self._tell(policy.copy())

    def _tell(self, policy: CutPolicy) -> bool:
        return all(getattr(policy, method)(*args) == answer for method, args, answer in self._policy_calls)

    def run(self, values: Values, live: Sequence[Any], view: View, origin: int) -> None:
        """Add the segment's outputs to ``values``."""
        segment = self.segment
        self._tell(view.policy)
        if view.aliases.in_use:
            view.aliases.catch_up([each.local for each in live if type(each) is Sliced])
        for place in segment.written:
            view.aliases.before_writing(live[place].local)
        inputs = [tensor for place in segment.code.inputs for tensor in local_tensors(live[place])]
        weights = [values[node] for node in segment.weights]
        edges = unused.edges_of([*weights, *inputs]) if segment.may_leave_unused else None
        view.sums.origin = origin + segment.end
        results = self._call(weights, inputs, view.rank.device)
        if edges is not None:
            unused.drop_unreached(results, segment.reaches, edges)
        run = _Run(live, results, view, origin)
        made = [make(run) for make in self._makers]
        for node, output in segment.outputs.items():
            values[node] = rebuilt(output, lambda each: made[each.place])

    def _call(self, weights: list[Tensor], inputs: list[Tensor], device: torch.device) -> Sequence[Tensor]:
        code = self.segment.code
        draws = None
        if len(self._firsts):
            draws = self._firsts.repeat(2, 1)
            draws[0, : self.segment.keys] = rng.draw_keys(self.segment.keys)
            draws = to_device(draws, device)
        dims = [] if self._has_run else [(inputs[place], dim) for place, dim in code.dynamic_dims]
        dims += [] if self._has_run else [(each, 0) for each in self._numbers if isinstance(each, Tensor)]
        self._has_run = True
        with dynamo.marked_dynamic(dims) if dims else nullcontext(), dynamo.outside_the_view():
            return code.run(*weights, *inputs, draws, *self._numbers)
