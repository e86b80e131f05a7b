"""The strategies' options, checked once at construction."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from lightning_dpx.errors import ConfigurationError, UnknownOptionError

F = TypeVar("F", bound=Callable[..., None])

# The smallest value of each option that may be an integer.
_LEAST = {"base_batch_size": 1, "lr_warmup_steps": 0, "micro_batch_size": 1, "seed": 0, "num_workers": 0}
_MOST_WORKERS = 1024
_FOR_SLICES = ("batch_size_is", "micro_batch_size", "batch_norm")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that a user can set.

    Args:
        view: What a step sees. "global" is the global batch, as on one device, and "slice" is each device's own rows.
            "auto" takes the first, unless there is a reason for slices, which the plan then gives.
        batch_size_is: "global" takes the loader's size for the global batch. "per_device" multiplies it by the device
            count, as stock DDP does.
        lr_scaling: "linear" multiplies every rate by k, and "sqrt" by its root, where k is the global batch times
            accumulate_grad_batches over base_batch_size. "none" keeps the rates.
        base_batch_size: The batch that the rate was tuned for. A scaling rule needs it.
        lr_warmup_steps: The optimizer steps over which the scaling's factor moves from 1 to its full value.
        micro_batch_size: Run each batch in pieces of this size, on slices. "auto" halves them when memory runs out.
        loss_weight: On slices, a function from a batch to its loss's denominator, or "sum" for a summed loss. None
            reads the denominator from the loss's graph.
        batch_norm: "global" takes statistics over the global batch, at two collectives a layer. "per_device" is
            faster, and not the same run.
        seed: Decides the order of the samples and all draws. None takes it from seed_everything, or else draws one.
            A checkpoint's seed comes first.
        stream_is: Whether each rank's iterable dataset gives all samples ("whole") or only its own ("sharded").
            "auto" finds out.
        num_workers: The loader workers of each process. None keeps the loader's, and "auto" measures.
        pin_memory: Whether loaders pin their batches, on CUDA. None keeps the loader's setting.
        fuse_optimizer: Use the fused kernel of Adam and AdamW, where neither fused nor foreach is set.
        shard_optimizer: Split the optimizer's state over the ranks. It needs dpx_ddp.
        shard_units: Under dpx_fsdp, the layers whose weights are gathered together: "auto", some classes or their
            names, or "configured" for just those that configure_model has given to fully_shard.
        grad_compression: Round gradients to "bf16" or "fp16" for the exchange, which is lossy. It needs dpx_ddp.
        stall_timeout: The seconds that ranks wait for a stuck one before the job ends.
        on_nonfinite: What a NaN or infinite loss does: "warn", "skip" the step on all ranks, or "error".
        deal_batches: Give each device whole batches where they have fewer rows than there are devices. "auto" does so
            within an accumulation window, in validation and in test, wherever the run stays the same. True also makes
            validation and test take slices, and deal there whatever their steps keep.
    """

    batch_size_is: Literal["global", "per_device"] = "global"
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    base_batch_size: int | None = None
    lr_warmup_steps: int = 0
    micro_batch_size: int | Literal["auto"] | None = None
    loss_weight: Callable[[Any], Any] | Literal["sum"] | None = None
    batch_norm: Literal["global", "per_device"] = "global"
    seed: int | None = None
    stream_is: Literal["auto", "whole", "sharded"] = "auto"
    num_workers: int | Literal["auto"] | None = None
    pin_memory: bool | None = None
    fuse_optimizer: bool = True
    shard_optimizer: bool = False
    shard_units: str | Sequence[str | type] = "auto"
    grad_compression: Literal["bf16", "fp16"] | None = None
    stall_timeout: float = 1800
    on_nonfinite: Literal["warn", "skip", "error"] = "warn"
    deal_batches: bool | Literal["auto"] = "auto"
    view: Literal["auto", "global", "slice"] = "auto"

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.name not in ("loss_weight", "stall_timeout", "shard_units"):
                self._check_type(option.name, _constants(option.type))
        self._check_units()
        self._require("seed", self.seed is None or self.seed < 2**32, "a number below 2**32")
        has_few_workers = not isinstance(self.num_workers, int) or self.num_workers <= _MOST_WORKERS
        self._require("num_workers", has_few_workers, f"at most {_MOST_WORKERS}")
        self._require(
            "loss_weight",
            callable(self.loss_weight) or self.loss_weight in (None, "sum"),
            "a function from a batch to its loss's denominator, 'sum' or None",
        )
        is_number = isinstance(self.stall_timeout, Real) and not isinstance(self.stall_timeout, bool)
        self._require("stall_timeout", is_number and 0 < self.stall_timeout < math.inf, "a number of seconds above 0")
        self._require("stall_timeout", self.stall_timeout <= 10**9, "at most 10**9 seconds")
        if self.lr_scaling != "none" and self.base_batch_size is None:
            raise ConfigurationError(
                f'lr_scaling="{self.lr_scaling}" needs base_batch_size, the batch that your learning rate was tuned '
                "for. Pass base_batch_size=..., or leave lr_scaling out to keep the rate."
            )
        if self.lr_scaling == "none" and self.lr_warmup_steps:
            raise ConfigurationError(
                f"lr_warmup_steps={self.lr_warmup_steps} ramps up to a scaled rate, and no rate is scaled. Pass "
                'lr_scaling="linear" or "sqrt" with base_batch_size, or warm up in your own scheduler.'
            )
        for name, value in self.for_slices().items() if self.view == "global" else ():
            raise ConfigurationError(
                f'view="global" shows the step the global batch at once, and {name}={value!r} rules that out. Leave '
                "one of them out."
            )

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls)]

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigurationError(f"{name}={getattr(self, name)!r} is not valid. Pass {wanted}.")

    def _check_type(self, name: str, constants: tuple[object, ...]) -> None:
        value = getattr(self, name)
        wanted = list(map(repr, constants))
        if name in _LEAST:
            wanted.insert(0, f"a whole number of at least {_LEAST[name]}")
            if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= _LEAST[name]:
                object.__setattr__(self, name, int(value))  # A checkpoint with NumPy's would not load weights_only.
                return
        is_listed = any(isinstance(value, type(each)) and value == each for each in constants)
        self._require(name, is_listed, " or ".join(wanted))

    def _check_units(self) -> None:
        """Keep classes as a tuple, also a single one, or those in a set as Lightning's FSDPStrategy takes them."""
        given: object = self.shard_units
        if given in ("auto", "configured"):
            return
        classes = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | type) else (given,)
        are_classes = bool(classes) and all(isinstance(each, str | type) for each in classes)
        self._require("shard_units", are_classes, "'auto', 'configured', or classes of layers or their names")
        object.__setattr__(self, "shard_units", classes)

    def for_slices(self) -> dict[str, object]:
        """The options that are set, and that rule out the global view."""
        changed = {name: value for name in _FOR_SLICES if (value := getattr(self, name)) != getattr(Options, name)}
        return changed | ({"deal_batches": True} if self.deal_batches is True else {})


def _constants(annotation: object) -> tuple[object, ...]:
    """The values that a type annotation lists one by one."""
    if annotation is bool:
        return True, False
    if annotation is NoneType:
        return (None,)
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for member in get_args(annotation) for value in _constants(member))


def with_options(docstring: str | None) -> str:
    """A strategy class's docstring, followed by the description of the options."""
    _, _, arguments = (inspect.getdoc(Options) or "").partition("\n")
    return f"{inspect.cleandoc(docstring or '')}\n{arguments}"


def takes_options(function: F) -> F:
    """Show the options in the signature of a function that takes them as ``**kwargs``, for help() and LightningCLI."""
    signature = inspect.signature(function)
    *positional, rest = signature.parameters.values()
    options = inspect.signature(Options).parameters
    vars(function)["__signature__"] = signature.replace(parameters=[*positional, *options.values(), rest])
    function.__annotations__.update({name: option.annotation for name, option in options.items()})
    return function


def nearest(name: str, known: Iterable[str]) -> str:
    """A question that names the key which ``name`` may misspell, or "". A mapping gives each key's full name."""
    matches = difflib.get_close_matches(name.lower(), list(known), 1, cutoff=0.75)
    return "".join(f" Did you mean {known[match] if isinstance(known, Mapping) else match}?" for match in matches)


def reject_unknown(given: Iterable[str], also_known: Iterable[str]) -> None:
    """Refuse a keyword argument that is no option, and suggest the nearest one."""
    known = [*Options.names(), *also_known]
    for name in given:
        if name not in known:
            guess = nearest(name, known)
            options = ", ".join(Options.names())
            raise UnknownOptionError(f"The strategy has no option {name!r}.{guess} Its options are: {options}.")
