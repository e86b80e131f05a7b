"""A graph of Dynamo's, as a list of calls that can run one by one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from lightning_dpx.compiling import dynamo
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.following import current
from lightning_dpx.view.recorder import SYMBOLIC
from lightning_dpx.view.sliced import Sliced

Values = dict[fx.Node, Any]
_ORIGINS_OF_A_CALL = 2**16


class Call(NamedTuple):
    """A node that computes something, and the contexts in which it does."""

    node: fx.Node
    function: Callable[..., Any]
    contexts: tuple[Callable[[], Any], ...]
    origin: int  # Of its results, counted from that of the graph's inputs. See view/origins.py.
    is_traceable: bool  # As far as the graph shows.

    @property
    def is_layer_input(self) -> bool:
        return self.node.target is dynamo.layer_input

    def run(self, values: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = fx.node.map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        with ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.function(*args, **kwargs)


def _enter_layer(node: fx.Node, x: Tensor, dims: Sequence[int]) -> Tensor:
    view = current()
    is_cut = view is not None and view.layer_inputs is not None
    is_cut = is_cut and (type(x) in (Tensor, Sliced) or view.is_traced)  # type: ignore[union-attr]
    sliced = view.layer_inputs.enter(node, x, lambda: dims) if is_cut else None  # type: ignore[union-attr]
    return x if sliced is None else sliced


def _checkpointed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def _function_of(node: fx.Node) -> Callable[..., Any]:
    if node.target is dynamo.layer_input:
        return partial(_enter_layer, node)
    return _checkpointed if dynamo.operator_name(node) == dynamo.CHECKPOINT else dynamo.callable_of(node)


def _is_traceable(node: fx.Node) -> bool:
    """A node without a result is there for an effect on the process, which a trace would miss."""
    has_result = any(isinstance(each, (Tensor, int, *SYMBOLIC)) for each in leaves([dynamo.example_of(node)]))
    is_assignment = getattr(node.target, "__name__", node.target) in ("setitem", "__setitem__", "_assert_async")
    is_scalar_work = getattr(node.target, "__module__", None) == "_operator"
    return (has_result or is_assignment or is_scalar_work) and dynamo.operator_name(node) is None


def _is_float_input(node: fx.Node) -> bool:
    """Dynamo passes a float that changes as a tensor, and reads that."""
    source: Any = node.args[0] if node.target == "item" else None
    return source is not None and source.op == "placeholder" and len(source.users) == 1


class Program:
    """The calls of a graph, and how long each value is needed."""

    def __init__(self, module: fx.GraphModule, of_subgraph: Callable[[fx.GraphModule], object]) -> None:
        nodes = list(module.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.weights = [node for node in self.inputs if isinstance(dynamo.example_of(node), nn.Parameter)]
        self.output = nodes[-1]
        self.last_grad_mode: bool | None = None
        self.calls = list(self._calls(sorted(nodes, key=lambda node: not _is_float_input(node))))
        constants = {node: attrgetter(str(node.target))(module) for node in nodes if node.op == "get_attr"}
        self.constants = {
            node: of_subgraph(value) if isinstance(value, fx.GraphModule) else value
            for node, value in constants.items()
        }
        users = [*(call.node for call in self.calls), self.output]
        self.last_use = {each: index for index, node in enumerate(users) for each in node.all_input_nodes}
        self._live: dict[int, list[fx.Node]] = {}

    def _calls(self, nodes: Sequence[fx.Node]) -> Iterator[Call]:
        contexts: list[Callable[[], Any]] = []
        for number, node in enumerate(each for each in nodes if each.op.startswith("call")):
            if context := dynamo.context_entered(node):
                contexts.append(context)
            elif dynamo.leaves_context(node):
                contexts.pop()
            elif (mode := dynamo.grad_mode_set(node)) is not None:
                self.last_grad_mode = mode
            elif not dynamo.is_telemetry(node):
                mode = self.last_grad_mode
                own: Any = (*contexts, *([] if mode is None else [partial(torch.set_grad_enabled, mode)]))
                yield Call(node, _function_of(node), own, (number + 1) * _ORIGINS_OF_A_CALL, _is_traceable(node))

    def live_at(self, index: int) -> list[fx.Node]:
        """The nodes whose values exist before a call, and are needed from there on. Weights are left out."""
        if index not in self._live:
            weights = set(self.weights)
            earlier = [*self.inputs, *self.constants, *(call.node for call in self.calls[:index])]
            self._live[index] = [
                node for node in earlier if self.last_use.get(node, -1) >= index and node not in weights
            ]
        return self._live[index]


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists and tuples, with each other item changed. It goes in the order of ``leaves``."""
    return type(value)([rebuilt(each, change) for each in value]) if isinstance(value, list | tuple) else change(value)
