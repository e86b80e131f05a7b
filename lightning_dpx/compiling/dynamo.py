"""All that relies on the private parts of Dynamo.

Within a step, Dynamo takes a sliced tensor for a plain one of the global shape, and its graph goes to ``lower`` in the
place of the backend. What it compiles there is cached apart from what it compiles anywhere else.
"""

import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache, partial, partialmethod
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from lightning_dpx.errors import NeedsSlicesError
from lightning_dpx.patching import Replaced, attributes_set
from lightning_dpx.view.following import current, following
from lightning_dpx.view.layer_inputs import has_weights, row_dims
from lightning_dpx.view.local_map import declaration_of
from lightning_dpx.view.needs_memory import needs_memory
from lightning_dpx.view.pending import Pending
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import Carrier
from lightning_dpx.view_choice import Reason

# By module of torch. They are looked up when a run starts, so that a torch without them can still import this file.
NAMES = {
    "_C._autograd": "_get_data_attr",
    "_dispatch.python": "enable_python_dispatcher",
    "_dynamo": "maybe_mark_dynamic config.assume_static_by_default config.automatic_dynamic_shapes "
    "config.specialize_float",
    "_dynamo.eval_frame": "_maybe_set_eval_frame",
    "_dynamo.guards": "install_guard GuardBuilder.TENSOR_MATCH GuardBuilder.EQUALS_MATCH",
    "_dynamo.output_graph": "OutputGraph.call_user_compiler OutputGraph.create_proxy",
    "_dynamo.source": "AttrSource ConstantSource",
    "_dynamo.trace_rules": "check_file SkipResult",
    "_dynamo.types": "ConvertFrameReturn FrameAction.SKIP FrameExecStrategy",
    "_dynamo.utils": "proxy_args_kwargs",
    "_dynamo.variables": "AutogradFunctionVariable.call_apply SkipFunctionVariable TensorVariable "
    "UnspecializedNNModuleVariable.call_function",
    "_dynamo.variables.builder": "VariableBuilder._wrap VariableBuilder.wrap_tensor VariableBuilder.install_guards "
    "wrap_fx_proxy",
    "_subclasses": "FakeTensorMode",
    "amp.autocast_mode": "_enter_autocast _exit_autocast",
    "autograd.grad_mode": "_enter_inference_mode _exit_inference_mode",
    "fx.experimental.symbolic_shapes": "DimDynamic.DYNAMIC ShapeEnv.create_symbol ShapeEnv.create_symintnode "
    "ShapeEnv.produce_guards_expression ShapeEnv.evaluate_guards_expression",
}
_BACKEND_LINKS = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")  # The second is that of torch 2.8.
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_HOLDS_ROWS = "dpx_holds_rows"
# The beginnings of modules' names. The compiler asks for its rank, and one part does so for the user's code.
COMPILER = ("torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch._logging.", "torch._utils_internal")
FOLDS_CONSTANTS = "torch._dynamo.variables."
CHECKPOINT = "tag_activation_checkpoint"
CUSTOM_FUNCTION = "autograd_function_apply"
COMPILED_NODE = "CompiledFunctionBackward"  # In autograd's graph.

_thread = threading.local()


class Compiler(NamedTuple):
    """The user's backend, and what was asked of ``torch.compile``."""

    backend: Callable[..., Any]
    identity: object  # Equal for backends that compile alike.
    is_static: bool


Lower = Callable[[fx.GraphModule, Compiler], Callable[..., Any] | None]


@cache
def _private() -> tuple[Any, tuple[str, ...]]:
    """A namespace with the first part of each name, and the names that this torch lacks."""
    found, missing = SimpleNamespace(), []
    for module, names in NAMES.items():
        for name in names.split():
            try:
                owner = importlib.import_module(f"torch.{module}")
                attrgetter(name)(owner)
            except (ImportError, AttributeError):
                missing.append(f"torch.{module}.{name}")
            else:
                first = name.partition(".")[0]
                vars(found).update({first: getattr(owner, first), module.rpartition(".")[2]: owner})
    return found, tuple(missing)


def missing_names() -> Sequence[str]:
    return _private()[1]


def why_unsupported() -> Reason:
    cause = f"the step runs compiled code, and torch {torch.__version__} lacks {missing_names()[0]}"
    return Reason(cause, "Leave torch.compile out, or use a torch that this version of lightning-dpx lists.")


# Entering and leaving compiled code


@contextmanager
def watching_dynamo(lower: Lower) -> Iterator[None]:
    private = _private()[0]
    in_step = lru_cache(256)(partial(_InStep, lower))
    switch = partial(_switch, private._maybe_set_eval_frame, in_step)
    with attributes_set(private.eval_frame, {"_maybe_set_eval_frame": switch}):
        yield


def _hiding_eager_parts() -> ExitStack:
    stack = ExitStack()
    view = current()
    for hide in () if view is None else view.eager_only:
        stack.enter_context(hide())
    return stack


@contextmanager
def outside_the_view() -> Iterator[None]:
    """For code on a rank's own rows, and for compiling it."""
    view = current()
    assert view is not None
    with nullcontext() if view.meter is None else view.meter.paused(), attributes_set(view, {"is_local": True}):
        yield


def hides_the_view() -> bool:
    """Whether the running code is within a compiled call, where the view does not see a layer's input."""
    return getattr(_thread, "hidden", None) is not None


def _switch(set_callback: Callable[[Any], Any], in_step: Callable[[Any], "_InStep"], callback: Any) -> Any:
    """Turn Dynamo on or off. While it is on, it must see the model as it would without the view."""
    hidden: ExitStack | None = getattr(_thread, "hidden", None)
    if callback is None or callback is False:
        if hidden is not None:
            _thread.hidden = None
            hidden.close()
    elif (view := current()) is not None and not view.is_closed and view.owns_this_thread:
        callback = callback if type(callback) is _InStep else in_step(callback)
        if hidden is None:
            _thread.hidden = _hiding_eager_parts()
    return set_callback(callback)


@dataclass(frozen=True)
class _OfSteps:
    """Dynamo takes a cached graph only for an equal backend."""

    backend: object


_backends: list[
    _OfSteps
] = []  # They are kept for good, since the cache of torch 2.8 points to them without a reference.


def _innermost(backend: Any) -> object:
    inner = next((vars(backend)[link] for link in _BACKEND_LINKS if link in getattr(backend, "__dict__", ())), None)
    return backend if inner is None else _innermost(inner)


class _InStep:
    """Dynamo's callback for a frame that it has no graph for, within a step."""

    def __init__(self, lower: Lower, callback: Any) -> None:
        self._lower = lower
        self._callback = callback
        if (backend := _OfSteps(_innermost(callback))) not in _backends:
            _backends.append(backend)
        vars(self).update(dict.fromkeys(_BACKEND_LINKS, _backends[_backends.index(backend)]))

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> object:
        private = _private()[0]
        if frame.f_code.co_filename.startswith(_PACKAGE):
            with_callees = private.FrameExecStrategy(private.FrameAction.SKIP, private.FrameAction.SKIP)
            return private.ConvertFrameReturn(frame_exec_strategy=with_callees)
        with _tracing(private, self._lower):
            return self._callback(frame, *args, **kwargs)


# While Dynamo traces


@contextmanager
def _tracing(private: Any, lower: Lower) -> Iterator[None]:
    stand_ins: list[Tensor] = []  # Dynamo refers to them weakly.
    methods = (
        (private.VariableBuilder, "_wrap", partial(_wrap, stand_ins)),
        (private.UnspecializedNNModuleVariable, "call_function", _call_module),
        (private.AutogradFunctionVariable, "call_apply", _call_apply),
        (private.OutputGraph, "call_user_compiler", partial(_call_compiler, lower)),
    )
    with ExitStack() as stack:
        for owner, name, replacement in methods:
            method = partialmethod(_with_original, replacement, getattr(owner, name))
            stack.enter_context(Replaced({(owner, name): method}))
        for kind in (Sliced, Pending):  # Guards ask for strides, which must not gather.
            stack.enter_context(Replaced({(kind, "__torch_function__"): torch._C._disabled_torch_function_impl}))
        check_file = partial(_check_file, private.check_file)
        stack.enter_context(attributes_set(private.trace_rules, {"check_file": check_file}))
        stack.enter_context(following(lambda: None))
        stack.enter_context(attributes_set(_thread, {"hidden": None}))  # Dynamo turns itself off while it traces.
        if not private.config.assume_static_by_default:  # Otherwise each epsilon would be an input.
            stack.enter_context(private.config.patch(specialize_float=True))
        yield


def _with_original(self: object, replacement: Any, original: Any, /, *args: Any, **kwargs: Any) -> object:
    return replacement(partial(original, self), self, *args, **kwargs)


def _check_file(check: Callable[..., object], filename: str | None, *args: Any, **kwargs: Any) -> object:
    """Our own code runs between graphs, since it tells sliced tensors from plain ones."""
    if filename is not None and filename.startswith(_PACKAGE):
        return _private()[0].SkipResult(True, "as it is lightning_dpx's, and may exchange with the other ranks")
    return check(filename, *args, **kwargs)


def _wrap(stand_ins: list[Tensor], wrap: Callable[[object], Any], builder: Any, value: Any) -> object:
    """Show Dynamo a plain tensor of the global shape, and have its guards check the real one."""
    if issubclass(type(value), Carrier):
        name = value.carried_class.__name__
        raise NeedsSlicesError(f"compiled code gets a {name}", "Pass it on as_subclass(torch.Tensor).")
    if type(value) not in (Sliced, Pending):
        return wrap(value)
    private = _private()[0]
    with torch.enable_grad():
        leaf = torch.empty((), dtype=value.dtype, device=value.device, requires_grad=value.is_tracked)
        stand_in = leaf.expand(value.shape).clone(memory_format=torch.contiguous_format)
    vars(stand_in).update({name: mark for name, mark in vars(value).items() if name.startswith("_dynamo")})
    stand_ins.append(stand_in)
    with attributes_set(builder, {"install_guards": lambda *_: None}):
        variable = builder.wrap_tensor(stand_in)
    builder.install_guards(private.GuardBuilder.TENSOR_MATCH)
    private.install_guard(
        private.AttrSource(builder.source, "is_tracked").make_guard(private.GuardBuilder.EQUALS_MATCH)
    )
    variable.as_proxy().node.meta[_HOLDS_ROWS] = True
    return variable


def layer_input(x: Tensor, dims: Sequence[int]) -> Tensor:
    """In a graph, this marks where a tensor enters a layer with weights, and along which dimensions it may be cut."""
    return x


def _add_node(tracer: Any, function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    proxy = tracer.output.create_proxy("call_function", function, tuple(args), kwargs)
    return _private()[0].wrap_fx_proxy(tracer, proxy)


def _call_module(call: Callable[..., object], variable: Any, tracer: Any, args: Any, kwargs: Any) -> object:
    """Do the job of the view's watch on layers, which Dynamo does not see."""
    x = args[0].realize() if args and has_weights(variable.value) else None
    if type(x) is _private()[0].TensorVariable and not issubclass(x.python_type(), nn.Parameter):  # type: ignore[union-attr]
        assert x is not None
        marked = _add_node(tracer, layer_input, (x.as_proxy(), tuple(row_dims(variable.value, x.ndim))), {})
        args = [marked if each.realize() is x else each for each in args]
    return call(tracer, args, kwargs)


class CustomFunction(partial[Any]):
    """A graph's call of a custom autograd function."""

    __name__ = "custom_function"


def _call_apply(call: Callable[..., object], variable: Any, tracer: Any, args: Any, kwargs: Any) -> object:
    """Leave a custom function to the view, which shows its backward the true gradients.

    Dynamo still traces it first, and so breaks the graph at one that has side effects.
    """
    private = _private()[0]
    function = variable.fn_cls
    if declaration_of(function) or needs_memory(function):
        kernel = private.SkipFunctionVariable(
            function.forward, reason="as it is a kernel, which needs its rows' memory"
        )
        return kernel.call_function(tracer, args, kwargs)
    earlier = len(tracer.output.graph.nodes)
    result = call(tracer, args, kwargs)
    if not any(operator_name(node) == CUSTOM_FUNCTION for node in list(tracer.output.graph.nodes)[earlier:]):
        return result  # It takes no gradient, and its forward is now part of the graph.
    return _add_node(
        tracer, CustomFunction(lambda *a, **k: function.apply(*a, **k)), *private.proxy_args_kwargs(args, kwargs)
    )


def _call_compiler(lower: Lower, call: Callable[..., Any], output: Any, module: fx.GraphModule, inputs: Any) -> Any:
    config = _private()[0].config
    is_static = config.assume_static_by_default and not config.automatic_dynamic_shapes
    return lower(module, Compiler(output.compiler_fn, _innermost(output.compiler_fn), is_static)) or call(
        module, inputs
    )


# Reading a graph


def holds_rows(placeholder: fx.Node) -> bool:
    """Whether an input is a sliced tensor or a pending sum."""
    return _HOLDS_ROWS in placeholder.meta


def example_of(node: fx.Node) -> Any:
    """The fake value that Dynamo has traced a node with. Sizes that may change are symbolic in it."""
    return node.meta.get("example_value")


def operator_name(node: fx.Node) -> str | None:
    """The name of a higher-order operator, which takes other graphs."""
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def context_entered(node: fx.Node) -> Callable[[], Any] | None:
    private = _private()[0]
    kinds: dict[object, Any] = {
        private._enter_autocast: torch.autocast,
        private._enter_inference_mode: torch.inference_mode,
    }
    return partial(kinds[node.target], *node.args) if node.op == "call_function" and node.target in kinds else None


def leaves_context(node: fx.Node) -> bool:
    private = _private()[0]
    return node.target is private._exit_autocast or node.target is private._exit_inference_mode


def is_telemetry(node: fx.Node) -> bool:
    """Making a module, as transformers does for its cache, leaves such a node."""
    return node.target is torch._C._log_api_usage_once


def grad_mode_set(node: fx.Node) -> bool | None:
    return bool(node.args[0]) if node.target is torch._C._set_grad_enabled else None


def callable_of(node: fx.Node) -> Any:
    """What to call for a node, such that a sliced tensor finds its rule."""
    if node.op == "call_method":
        return lambda x, /, *args, **kwargs: getattr(x, str(node.target))(*args, **kwargs)
    return attrgetter("data") if node.target is _private()[0]._get_data_attr else node.target


# For our own traces, and for compiling them


class Symbols:
    """Fake tensors whose sizes may be symbols, and the conditions on those that a trace has relied on."""

    def __init__(self, numbers: Sequence[int]) -> None:
        private = _private()[0]
        self._shapes = shapes = private.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fakes = private.FakeTensorMode(shape_env=shapes, static_shapes=True)
        self.symbols = []
        for place, number in enumerate(numbers):
            symbol = shapes.create_symbol(number, private.ConstantSource(f"n{place}"), private.DimDynamic.DYNAMIC)
            self.symbols.append(shapes.create_symintnode(symbol, hint=number))
        self.names = list(map(expression_of, self.symbols))

    @contextmanager
    def faking(self) -> Iterator[None]:
        """Make all new tensors fakes. A call that fails on them is run for real, so torch need not log that."""
        silenced = attributes_set(logging.getLogger(type(self.fakes).__module__), {"disabled": True})
        with self.fakes, _private()[0].enable_python_dispatcher(), silenced:  # Some kernels in C++ take no symbols.
            yield

    @property
    def conditions(self) -> list[Any]:
        """As sympy has them."""
        return [guard.expr for guard in self._shapes.guards]

    def check(self) -> Callable[[Sequence[int]], bool]:
        """Return a function that tells whether other numbers meet the conditions."""
        code = self._shapes.produce_guards_expression(self.symbols) if self.symbols else None
        return partial(self._shapes.evaluate_guards_expression, code) if code else lambda numbers: True


def expression_of(number: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return number.node.expr


def example_number(number: Any) -> Any:
    """A symbolic number's value in this trace. Asking adds no condition."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


@contextmanager
def marked_dynamic(dims: Sequence[tuple[Tensor, int]]) -> Iterator[None]:
    """If the block compiles, let it be for any size along these dimensions."""
    earlier = [(vars(tensor), dict(vars(tensor))) for tensor, _ in dims]
    for tensor, dim in dims:
        _private()[0].maybe_mark_dynamic(tensor, dim)
    try:
        yield
    finally:
        for attributes, saved in earlier:
            attributes.clear()
            attributes.update(saved)
