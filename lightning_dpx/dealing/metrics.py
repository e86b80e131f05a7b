"""torchmetrics in a batch that runs ahead: a blank copy of each metric takes the call, and the metric waits."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from lightning_dpx.dealing.guards import Write, needs_order
from lightning_dpx.errors import package_of
from lightning_dpx.patching import attributes_set
from lightning_dpx.seeding import random_state
from lightning_dpx.sync.metrics import Metrics

_OF_A_CALL = {"_update_count", "_computed", "_forward_cache"}
_NOT_COPIED = ("forward", "reset", "_computed", "_forward_cache")


class _StateGuard(Tensor):
    """Stands in the place of a metric's states. It is a tensor, since a metric's hash would iterate anything else."""

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: object = (), kwargs: object = None) -> Any:
        needs_order("uses the state of a metric")
        return NotImplemented

    def __deepcopy__(self, memo: object) -> "_StateGuard":
        return self


_GUARD = _StateGuard()


def _parts(metric: Metric) -> list[Metric]:
    return [each for each in metric.modules() if isinstance(each, Metric)]


def _adds_up(metric: Metric) -> bool:
    """Whether the state that a call leaves on a blank copy can be added to the running one."""
    is_declared = package_of(type(metric).update) == "torchmetrics" or metric.full_state_update is False
    has_sums = all(
        isinstance(metric._defaults[name], list) or reduction in (dim_zero_sum, dim_zero_min, dim_zero_max)
        for name, reduction in metric._reductions.items()
    )
    return is_declared and has_sums and len(_parts(metric)) == 1


class WaitingMetrics:
    """Notes the calls of a run's metrics, and plays them back.

    Where states add up, only a call's state travels. Otherwise its arguments do, and every rank makes the call.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._copies: dict[tuple[str, torch.device], Metric] = {}

    @property
    def objects(self) -> list[nn.Module]:
        return [*self._metrics.by_name.values(), *self._metrics.collections]

    @contextmanager
    def noting(self, writes: list[Write], device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            for name, metric in self._metrics.by_name.items():
                values: dict[str, object] = dict.fromkeys(metric._defaults, _GUARD)
                values |= {each: partial(self._note, name, each, writes, device) for each in ("update", "forward")}
                values |= dict.fromkeys(("compute", "reset"), partial(needs_order, f"computes or resets {name}"))
                stack.enter_context(attributes_set(metric, values | {key: vars(metric)[key] for key in _OF_A_CALL}))
            yield

    def _note(
        self, name: str, method: str, writes: list[Write], device: torch.device, *args: Any, **kwargs: Any
    ) -> Any:
        metric = self._metrics.by_name[name]
        blank = self._blank_copy(name, device)
        attributes = {key: value for key, value in vars(blank).items() if key not in {*_OF_A_CALL, *blank._defaults}}
        drawn = None if _adds_up(metric) else random_state(device)
        result = getattr(blank, method)(*args, **kwargs)
        if drawn is not None and drawn != random_state(device):
            needs_order(f"calls the metric {name}, which draws")
        is_new = len(vars(blank)) != len(attributes) + len(_OF_A_CALL) + len(blank._defaults)
        if drawn is not None or is_new or any(vars(blank)[key] is not value for key, value in attributes.items()):
            self._copies.pop((name, device))
            writes.append(Write(name, "call", (method, *_with_copies((args, kwargs)))))
        else:
            writes.append(Write(name, "add", (method, blank.metric_state, result)))
        if method == "forward":
            metric._forward_cache = result  # For self.log.
        return result

    def _blank_copy(self, name: str, device: torch.device) -> Metric:
        if (name, device) not in self._copies:
            metric = self._metrics.by_name[name]
            stays = metric.device == device
            networks = [each for each in metric.modules() if stays and not isinstance(each, Metric | MetricCollection)]
            memo: dict[int, Any] = {id(each): each for each in networks if not _has_metrics(each)}
            memo |= {id(vars(part)[key]): None for part in _parts(metric) for key in _NOT_COPIED if key in vars(part)}
            blank = copy.deepcopy(metric, memo)
            for part in _parts(blank):
                vars(part).pop("forward", None)
                vars(part).pop("reset", None)
                part.dist_sync_on_step = False
            self._copies[name, device] = _blanked(blank).to(device) if not stays else blank
        return _blanked(self._copies[name, device])

    def forget_copies(self) -> None:
        """Call when the user's code may have changed the metrics' settings."""
        self._copies.clear()

    def play(self, write: Write) -> None:
        metric = self._metrics.by_name[write.path]
        method, *values = write.args
        if write.method == "call":
            getattr(metric, method)(*values[0], **values[1])
        else:
            _add(metric, values[0])
            if method == "forward":
                metric._forward_cache = values[1]
        if method == "update":
            self._update_group_of(metric)

    def _update_group_of(self, metric: Metric) -> None:
        """A collection updates only the first of the metrics that have equal states, and points the others to it."""
        for collection in self._metrics.collections:
            groups = collection._groups.values() if collection._groups_checked else ()
            for first, *others in ([getattr(collection, name) for name in group] for group in groups):
                for other in others if first is metric else ():
                    vars(other).update(metric.metric_state, _update_count=metric._update_count, _computed=None)


def _has_metrics(module: nn.Module) -> bool:
    return any(isinstance(each, Metric) for each in module.modules())


def _with_copies(arguments: Any) -> Any:
    """The step may go on to write to them."""
    return apply_to_collection(arguments, Tensor, lambda tensor: tensor.detach().clone())


def _blanked(metric: Metric) -> Metric:
    for part in _parts(metric):
        blank: Any = {name: [] if isinstance(each, list) else each.clone() for name, each in part._defaults.items()}
        vars(part).update(blank, _update_count=0, _computed=None)
    return metric


def _add(metric: Metric, state: dict[str, Any]) -> None:
    for name, value in state.items():
        running = getattr(metric, name)
        reduction = metric._reductions[name]
        if isinstance(value, list) or reduction is dim_zero_sum:
            setattr(metric, name, running + value)
        else:
            setattr(metric, name, (torch.maximum if reduction is dim_zero_max else torch.minimum)(running, value))
    metric._update_count += 1
    metric._computed = None
