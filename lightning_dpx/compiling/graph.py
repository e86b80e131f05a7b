"""Run a graph of Dynamo's under the view: a compiled segment, a call that needs other ranks, the next segment."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from lightning_dpx.compiling import dynamo
from lightning_dpx.compiling.program import Program, Values
from lightning_dpx.compiling.segment import Plan, Segment
from lightning_dpx.compiling.signature import Signature, exact_kind
from lightning_dpx.compiling.tracing import Trace
from lightning_dpx.errors import NeedsSlicesError
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.following import current
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.view import View

_MOST_PLANS = 4096
_MOST_TRACES = 64  # From one call on. With more kinds of input than this, the rest of a graph runs uncompiled.
# Shares of the model's gradients, from its first layer on. A segment ends at each, so that the later layers' buckets
# leave while the backward is still at the earlier ones.
_OVERLAP_AT = (1 / 6, 1 / 2)


def lower(module: fx.GraphModule, compiler: dynamo.Compiler) -> Callable[..., Any] | None:
    """Return what runs a graph within a step, or None if the user's backend can take it as it is."""
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    for each in graphs:
        _drop_traced_functions(each)
    nodes = [node for each in graphs for node in each.graph.nodes]
    if collective := next((node for node in nodes if "c10d" in str(node.target) and node.op == "call_function"), None):
        remedy = "Every rank has all rows, so leave it out, or call it only `if world_size > 1`."
        raise NeedsSlicesError(f"compiled code calls the collective {str(collective.target).split('.')[1]}", remedy)
    needs_view = any(dynamo.holds_rows(node) or type(node.target) is dynamo.CustomFunction for node in nodes)
    foreign = next(filter(None, map(_foreign_part, nodes)), None)
    if foreign is None and (needs_view or any(node.target is dynamo.layer_input for node in nodes)):
        return ViewGraph(module, compiler).__call__
    if needs_view:
        remedy = "Declare how it maps rows, with lightning_dpx.local_map."
        raise NeedsSlicesError(f"compiled code uses {foreign}, which has no rule", remedy)
    for each in graphs:
        for node in each.graph.find_nodes(op="call_function", target=dynamo.layer_input):
            node.replace_all_uses_with(node.args[0])
            each.graph.erase_node(node)
        each.recompile()
    return None


def _drop_traced_functions(module: fx.GraphModule) -> None:
    """Remove Dynamo's own form of custom functions, in whose place the graph calls the functions themselves."""
    for node in [node for node in module.graph.nodes if dynamo.operator_name(node) == dynamo.CUSTOM_FUNCTION]:
        unused = [node]
        for each in unused:
            unused += [user for user in each.users if user not in unused]
        if all(each.op != "output" and each.target is not dynamo.layer_input for each in unused):
            subgraphs = [each for each in node.all_input_nodes if each.op == "get_attr"]
            for each in (*reversed(unused), *subgraphs):
                module.graph.erase_node(each)


def _foreign_part(node: fx.Node) -> str | None:
    """The name of what a node does, if that passes the rules by."""
    name = dynamo.operator_name(node)
    if "functorch" in str(getattr(node.target, "__module__", "")) and name is None:
        return "torch.func"
    return f"the module {node.target}" if node.op == "call_module" else None if name == dynamo.CHECKPOINT else name


class ViewGraph:
    """A graph with the global shapes. Running its calls one by one is the eager view, and segments stand for that."""

    def __init__(self, module: fx.GraphModule, compiler: dynamo.Compiler) -> None:
        self._compiler = compiler
        self._program = program = Program(module, lambda subgraph: ViewGraph(subgraph, compiler).__call__)
        weights = set(program.weights)
        self._activations = [node for node in program.inputs if node not in weights]
        self._examples: dict[int, list[Any]] = {}
        self._segments: dict[object, list[Segment]] = {}
        self._traces = [0] * len(program.calls)
        self._plans: dict[object, list[Plan]] = {}

    def __call__(self, *args: Any) -> Any:
        program = self._program
        values: Values = dict(zip(program.inputs, args)) | program.constants
        view = current()
        origin = 0 if view is None else self._enter(values, view)
        compiled_in = None if view is None or view.is_closed else view
        index = 0
        while index < len(program.calls):
            call = program.calls[index]
            end = self._run_segment(index, values, compiled_in, origin) if compiled_in and call.is_traceable else index
            if end is None:
                compiled_in = None
            if end is None or end == index:
                end = index + 1
                values[call.node] = result = call.run(values)
                for each in leaves([result]):
                    if type(each) is Sliced:
                        each.origin = origin + call.origin
            if end < len(program.calls):
                values = {node: values[node] for node in (*program.weights, *program.live_at(end))}
            index = end
        if program.last_grad_mode is not None:
            torch.set_grad_enabled(program.last_grad_mode)
        return fx.node.map_arg(program.output.args[0], values.__getitem__)

    def _enter(self, values: Values, view: View) -> int:
        """Do for the inputs what any operation does, and return their origin."""
        if view.is_replicated and not view.backwards:
            view.parted_graphs.add(self)
        if view.has_replicas:
            for node in self._activations:
                if type(value := values[node]) is Sliced and value.stands_for_replica():
                    values[node] = value.replica
        if view.names is None:
            return 0
        activations = [values[node] for node in self._activations]
        weight = [view.names.get(id(values[node]), 0) for node in self._program.weights[:1]]
        origin = hash((*weight, *(each.origin for each in activations if type(each) is Sliced)))
        if view.operands is not None:
            view.operands.note(activations, origin)
        return origin

    def _run_segment(self, start: int, values: Values, view: View, origin: int) -> int | None:
        """Returns where the segment has ended, which may be at its start. None if no more are to be traced."""
        live = leaves([values[node] for node in self._program.live_at(start)])
        owners = {each.view_ for each in live if type(each) is Sliced}
        owner = next(iter(owners), view)
        if len(owners) > 1 or owner.is_closed:
            return start
        is_in_step = view.layer_inputs is not None or bool(view.backwards)
        may_cut = is_in_step and owner is view and view.may_cut and self not in view.parted_graphs
        layout = owner.group.rank, owner.group.size, owner.devices, owner.bucket_bytes
        setting = start, may_cut, layout, *owner.repeated.items()
        examples = self._examples_at(start, live)
        key = setting, *owner.policy.batch_sizes, tuple(map(exact_kind, live, examples))
        plan = next((each for each in self._plans.get(key, ()) if each.fits(owner.policy)), None)
        if plan is None:
            signature = Signature(live, examples, owner, is_static=self._compiler.is_static)
            plan = self._new_plan(start, setting, signature, values, owner, may_cut=may_cut)
            if plan is None:
                return None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans.setdefault(key, []).append(plan)
        if plan.segment.end > start:
            plan.run(values, live, owner, origin)
            for (name, is_shared), work in () if view.meter is None else plan.segment.work.items():
                view.meter.add(name, work, None if is_shared and owner is view else "replicated")
        return plan.segment.end

    def _examples_at(self, start: int, live: Sequence[Any]) -> list[Any]:
        """Dynamo's example for each leaf of the live values."""
        if start not in self._examples:
            examples = leaves(list(map(dynamo.example_of, self._program.live_at(start))))
            self._examples[start] = examples if len(examples) == len(live) else [None] * len(live)
        return self._examples[start]

    def _new_plan(
        self, start: int, setting: object, signature: Signature, values: Values, view: View, *, may_cut: bool
    ) -> Plan | None:
        segments = self._segments.setdefault((setting, signature.values, signature.batch_sizes), [])
        for segment in segments:
            if segment.holds_for(signature.numbers):
                plan = segment.plan(signature.numbers, view.rank.device)
                if plan.fits(view.policy):
                    return plan
        self._traces[start] += 1
        if self._traces[start] > _MOST_TRACES:
            return None
        with dynamo.outside_the_view():
            trace = self._trace(start, self._stop_after(start, values, view), signature, values, view, may_cut)
            if trace.is_spoiled:
                trace = self._trace(start, trace.end, signature, values, view, may_cut)
            segments.append(Segment(trace, self._compiler))
        return segments[-1].plan(signature.numbers, view.rank.device)

    def _trace(self, start: int, stop: int, signature: Signature, values: Values, view: View, may_cut: bool) -> Trace:
        calls = self._program.calls

        def may_trace(index: int, fakes: Values) -> bool:
            call = calls[index]
            is_cut = call.is_layer_input and type(fakes.get(call.node.all_input_nodes[0])) is not Sliced
            return index < stop and (may_cut or not is_cut)

        trace = Trace(self._program, start, signature, view)
        trace.run(values, may_trace)
        return trace

    def _stop_after(self, start: int, values: Values, view: View) -> int:
        """Where a segment ends at the latest, for the sake of the gradients' exchange."""
        calls = self._program.calls
        if view.bucket_bytes is None or not torch.is_grad_enabled():
            return len(calls)
        waiting = {node for node in self._program.weights if values[node].requires_grad}
        sizes = []
        for call in calls:
            new = waiting.intersection(call.node.all_input_nodes)
            waiting -= new
            sizes.append(sum(_bytes_of(values[node]) for node in new))
        before = [0, *accumulate(sizes)]
        of_model = sum(_bytes_of(each) for each in view.rank.module.parameters() if each.requires_grad)
        stop = 0
        for share in _OVERLAP_AT:
            least = max(share * of_model, before[stop] + view.bucket_bytes)
            stop = next((index for index, size in enumerate(sizes) if size and before[index] >= least), len(calls))
            if stop > start:
                return stop if before[-1] - before[stop] >= view.bucket_bytes else len(calls)
        return len(calls)


def _bytes_of(tensor: Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()
