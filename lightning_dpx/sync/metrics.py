"""torchmetrics over slices: each process keeps its own state, and states are joined when a value is needed."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import _squeeze_if_scalar, dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from lightning_dpx.comm.group import Group, SoloGroup
from lightning_dpx.comm.rank import current_rank
from lightning_dpx.devices import to_device
from lightning_dpx.errors import Notes
from lightning_dpx.patching import Override, Patches, attributes_set

State = dict[str, Any]
_CPU = torch.device("cpu")
_REPLICATED_AT = "_dpx_whole_at"


def is_replicated(metric: Metric) -> bool:
    """Whether a call under the global view has left it with the state of all ranks, and nothing was added since."""
    return vars(metric).get(_REPLICATED_AT) == metric._update_count


def _state(metric: Metric) -> State:
    return {name: list(value) if isinstance(value, list) else value for name, value in metric.metric_state.items()}


def _cloned(state: State) -> State:
    return {name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in state.items()}


def _load(metric: Metric, state: State) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None


def last_forward_value(metric: Metric) -> Tensor | None:
    """What the metric's latest call returned, if that is one number."""
    value = metric._forward_cache
    return value if isinstance(value, Tensor) and value.numel() == 1 else None


def set_last_forward_value(metric: Metric, value: Tensor | None) -> None:
    metric._forward_cache = value  # type: ignore[assignment]


def _holds_only_states(metric: Metric) -> bool:
    """Whether it has no other tensors, which would be on its device."""
    known = (*metric._defaults, "_forward_cache", "_computed")
    attributes = [value for name, value in vars(metric).items() if name not in known]
    held = (*attributes, *metric.buffers(), *metric.parameters(), *metric.children())
    return not any(isinstance(each, Tensor | nn.Module) for each in held)


def _blank_state(metric: Metric) -> State:
    return to_device(metric._defaults, _CPU)


def _is_blank(state: State, blank: State) -> bool:
    return all(
        not value if isinstance(value, list) else torch.equal(value.cpu(), blank[name].to(value.dtype))
        for name, value in state.items()
    )


def _join(metric: Metric, states: Sequence[State], blank: State | None = None) -> State:
    """What torchmetrics' own synchronisation gives, but without the ranks that saw nothing, and in batch order."""
    blank = blank or _blank_state(metric)
    states = [state for state in states if not _is_blank(state, blank)] or states[:1]
    joined = {}
    for name, reduction in metric._reductions.items():
        values: Any = to_device([state[name] for state in states], metric.device)
        if isinstance(values[0], list):
            values = [item for batch in zip_longest(*values) for item in batch if item is not None]
        elif reduction is not dim_zero_cat:
            values = torch.stack(torch.broadcast_tensors(*values))  # One sample can leave a state without its axis.
        joined[name] = reduction(values) if callable(reduction) and len(values) else values
    for axis in "xy" if "max_abs_dev_x" in joined else ():
        # Pearson's scales, which cancel, are each rank's spread. That is 0 for one sample, and would give NaN.
        means = joined[f"mean_{axis}"]
        joined[f"max_abs_dev_{axis}"] = joined[f"max_abs_dev_{axis}"].maximum((means - means.mean(0)).abs())
    return joined


class Metrics:
    """The torchmetrics of a module and its callbacks, by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, Metric] = {}
        self.collections: list[MetricCollection] = []
        self._batch_states: dict[int, State] = {}
        self._blank_states: dict[int, State] = {}
        self.are_replicated: bool | None = None  # All ranks have the state of all rows. None until `regroup` has run.
        self._patches = Patches()

    def install(self, module: nn.Module, callbacks: Sequence[Any], group: Group, patches: Patches) -> None:
        self._patches = patches
        holders = {"": module}
        for callback in callbacks:
            for name, value in vars(callback).items():
                if isinstance(value, Metric | MetricCollection):
                    holders[f"{callback.state_key}.{name}"] = value
        for prefix, holder in holders.items():
            for name, each in holder.named_modules(prefix=prefix):
                if isinstance(each, Metric) and not any(each is known for known in self.by_name.values()):
                    self.by_name[name] = each
                elif isinstance(each, MetricCollection):
                    self.collections.append(each)
        self.watch(holders.values())
        for name, metric in self.by_name.items():
            syncs_itself = type(metric)._sync_dist is not Metric._sync_dist or metric.dist_sync_fn
            if not (syncs_itself or metric.process_group) and group.size > 1 and metric._defaults:
                patches.replace(metric, "_sync_dist", partial(self._sync, group, name, metric))
        if group.size > 1:
            patches.callback(self._mark)

    def watch(self, holders: Iterable[nn.Module]) -> None:
        """Note the batch states of the metrics in some modules, such as the module's copies in other threads."""
        for metric in (each for holder in holders for each in holder.modules() if isinstance(each, Metric)):
            if not isinstance(vars(metric).get("sync"), Override):
                self._patches.wrap(metric, "sync", partial(self._note_batch_state, metric))

    def regroup(self, group: Group, notes: Notes, *, alike: bool) -> None:
        """Move the states for a change of view: replicated under the global view, and in parts on slices."""
        were_replicated = self.are_replicated
        self.are_replicated = alike
        if group.size == 1 or not self.by_name:
            return
        own = {}
        for name, state in Snapshot(self).states().items():
            was_replicated = is_replicated(self.by_name[name]) if were_replicated is None else were_replicated
            if was_replicated != alike and (group.rank == 0 or not was_replicated):
                own[name] = state
        by_rank = group.exchange("regrouping the metrics' states", own)
        names = [name for name in self.by_name if any(name in theirs for theirs in by_rank)]
        saved = {name: [theirs[name] for theirs in by_rank if name in theirs] for name in names}
        self.resume(saved, group, notes)

    def _mark(self) -> None:
        """Mark the replicated states, for whoever computes them after the call."""
        for metric in self.by_name.values():
            vars(metric).pop(_REPLICATED_AT, None)
            if self.are_replicated and metric._update_count:
                vars(metric)[_REPLICATED_AT] = metric._update_count

    def _note_batch_state(self, metric: Metric, sync: Callable[..., None], *args: object, **kwargs: object) -> None:
        if not metric._should_unsync:  # Only within forward(), while the state is that of the batch alone.
            self._batch_states[id(metric)] = _state(metric)
        sync(*args, **kwargs)

    def _sync(self, group: Group, name: str, metric: Metric, *_: object, **__: object) -> None:
        if self.are_replicated:
            group = SoloGroup()
        elif (rank := current_rank()) is not None and rank.apart:
            group = rank.group
        _load(metric, _join(metric, group.exchange(f"computing the metric '{name}'", to_device(_state(metric), _CPU))))

    def batch_state(self, metric: Metric) -> State | None:
        return self._batch_states.get(id(metric)) or None

    def value_of(self, metric: Metric, states: Sequence[State]) -> Any:
        """The metric over some micro-batches, leaving its running state alone."""
        if id(metric) not in self._blank_states:  # Kept, since reading it waits for a GPU.
            self._blank_states[id(metric)] = _blank_state(metric)
        device = metric.device
        running = _state(metric)
        computed = metric._computed
        # The states have come to the host, and there `compute` waits for no GPU.
        with attributes_set(metric, {"_device": _CPU} if _holds_only_states(metric) else {}):
            _load(metric, _join(metric, states, self._blank_states[id(metric)]))
            try:
                return to_device(_squeeze_if_scalar(type(metric).compute(metric)), device)
            finally:
                _load(metric, running)
                metric._computed = computed

    def resume(self, saved: dict[str, list[State]], group: Group, notes: Notes) -> None:
        """Deal the saved states of any number of ranks to this run's ranks."""
        group = SoloGroup() if self.are_replicated else group
        for name, states in saved.items():
            if (metric := self.by_name.get(name)) is None:
                continue
            metric.reset()  # A persistent state has come back with the weights, as rank 0 had it.
            own = to_device(states[group.rank :: group.size], metric.device)
            if len(states) > group.size and not _can_continue_joined(metric):
                notes.warn(
                    f"metric {name}",
                    f"The state of the metric '{name}' from {len(states)} ranks cannot be joined and then updated. "
                    "Its value for this epoch covers only the batches after the resume.",
                )
            elif own:
                state = own[0] if len(own) == 1 else _join(metric, own)
                lists = {key for key, default in metric._defaults.items() if isinstance(default, list)}
                state = state | {key: [state[key]] for key in lists if isinstance(state[key], Tensor)}
                _load(metric, _cloned(state))
                metric._update_count = max(1, metric._update_count)


def _can_continue_joined(metric: Metric) -> bool:
    return all(
        isinstance(metric._defaults[name], list) or reduction in (dim_zero_sum, dim_zero_min, dim_zero_max)
        for name, reduction in metric._reductions.items()
    )


class Snapshot:
    """The metrics' states at one moment, to undo a stand-in or a step that is run again."""

    def __init__(self, owner: Metrics) -> None:
        self.are_replicated = bool(owner.are_replicated)
        self._metrics = metrics = owner.by_name
        self._states = {name: (_cloned(_state(metric)), metric._update_count) for name, metric in metrics.items()}
        # A collection groups metrics whose first update gave equal states, which one row says little about.
        unchecked = (each for each in owner.collections if not each._groups_checked)
        self._unchecked = [(each, copy.deepcopy(each._groups)) for each in unchecked]

    def restore(self) -> None:
        for name, (state, updates) in self._states.items():
            _load(self._metrics[name], _cloned(state))
            self._metrics[name]._update_count = updates
        for collection, groups in self._unchecked:
            collection._groups = copy.deepcopy(groups)
            collection._groups_checked = False

    def states(self) -> dict[str, State]:
        """The states that hold anything, on the CPU."""
        states = {name: to_device(state, _CPU) for name, (state, _) in self._states.items()}
        return {name: own for name, own in states.items() if not _is_blank(own, _blank_state(self._metrics[name]))}
