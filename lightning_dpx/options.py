"""The strategies' options, checked once at construction."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeVar

from lightning_dpx.errors import ConfigurationError, UnknownOptionError

F = TypeVar("F", bound=Callable[..., None])

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "view": ("auto", "global", "slice"),
    "batch_size_is": ("global", "per_device"),
    "lr_scaling": ("none", "linear", "sqrt"),
    "batch_norm": ("global", "per_device"),
    "stream_is": ("auto", "whole", "sharded"),
    "grad_compression": (None, "bf16", "fp16"),
    "on_nonfinite": ("warn", "skip", "error"),
}
# Option name: its smallest value, and what else it may be.
_COUNTS: dict[str, tuple[int, tuple[str | None, ...]]] = {
    "base_batch_size": (1, (None,)),
    "lr_warmup_steps": (0, ()),
    "micro_batch_size": (1, (None, "auto")),
    "seed": (0, (None,)),
    "num_workers": (0, (None, "auto")),
}
MAX_WORKERS = 1024
_FOR_SLICES = ("batch_size_is", "micro_batch_size", "batch_norm", "deal_batches")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that a user can set. docs/reference.md gives the meaning of each field."""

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
    grad_compression: Literal["bf16", "fp16"] | None = None
    stall_timeout: float = 1800
    on_nonfinite: Literal["warn", "skip", "error"] = "warn"
    deal_batches: bool = False
    view: Literal["auto", "global", "slice"] = "auto"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        for name, (least, others) in _COUNTS.items():
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
            wanted = " or ".join([f"a whole number of at least {least}", *map(repr, others)])
            self._require(name, is_count or value in others, wanted)
            if is_count:  # NumPy's integers would not survive a checkpoint loaded with weights_only=True.
                object.__setattr__(self, name, int(value))
        for name in ("fuse_optimizer", "shard_optimizer", "deal_batches"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("pin_memory", isinstance(self.pin_memory, bool | None), "True, False or None")
        self._require("seed", self.seed is None or self.seed < 2**32, "a number below 2**32")
        has_few_workers = not isinstance(self.num_workers, int) or self.num_workers <= MAX_WORKERS
        self._require("num_workers", has_few_workers, f"at most {MAX_WORKERS}")
        self._require(
            "loss_weight",
            callable(self.loss_weight) or self.loss_weight in (None, "sum"),
            "a function from a batch to its loss's denominator, 'sum' or None",
        )
        is_number = isinstance(self.stall_timeout, Real) and not isinstance(self.stall_timeout, bool)
        self._require("stall_timeout", is_number and 0 < self.stall_timeout < math.inf, "a number of seconds above 0")
        self._require("stall_timeout", self.stall_timeout <= 10**9, "at most 10**9 seconds")
        self._check_scaling()
        self._check_view()

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls)]

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigurationError(f"{name}={getattr(self, name)!r} is not valid. Pass {wanted}.")

    def _check_scaling(self) -> None:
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

    def for_slices(self) -> dict[str, object]:
        """The options that are set, and that rule out the global view."""
        return {name: value for name in _FOR_SLICES if (value := getattr(self, name)) != getattr(Options, name)}

    def _check_view(self) -> None:
        for name, value in self.for_slices().items() if self.view == "global" else ():
            raise ConfigurationError(
                f'view="global" shows the step one whole global batch, and {name}={value!r} rules that out. Leave one '
                "of them out."
            )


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
    known = [*Options.names(), *also_known]
    for name in given:
        if name not in known:
            guess = nearest(name, known)
            options = ", ".join(Options.names())
            raise UnknownOptionError(f"The strategy has no option {name!r}.{guess} Its options are: {options}.")
