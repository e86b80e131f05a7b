"""Work out why two recordings differ."""

import math
from dataclasses import replace

import torch

from lightning_dpx.diagnostics import causes
from lightning_dpx.diagnostics.causes import Cause
from lightning_dpx.diagnostics.comparison import Difference, compare, faults
from lightning_dpx.diagnostics.observations import LOGS, Moment, Recording, Sketch
from lightning_dpx.diagnostics.pairs import Pair
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.sync.batch_norm import batch_norm_layers


def explain(pair: Pair, first: Difference) -> Cause:
    notes = pair.many.notes
    if first.kind == "samples":
        return _of_samples(pair, first)
    if pair.many.dataset_state:
        return causes.dataset_state(pair.many.dataset_state)
    if first.kind == "validation values" and any(topic.startswith("sharded val") for topic in notes):
        return causes.SAMPLES
    if "outside parameters" in notes and first.kind == "gradients":
        return causes.OUTSIDE_PARAMETERS
    if notes.keys() & {"compression", "hook"} and first.kind == "gradients":
        return causes.COMPRESSION
    if first.kind == "learning rate":
        return causes.SCHEDULE
    view = pair.many.evaluation_view if first.kind == "validation values" else pair.many.view
    if view != "slice":
        return causes.READS_THE_WORLD
    return _on_slices(pair, first)


def _of_samples(pair: Pair, first: Difference) -> Cause:
    if first.name != "size":
        return causes.SAMPLES
    size, other = (run.observations[first.moment].values["size"] for run in (pair.one, pair.many))
    assert not isinstance(size, Sketch) and not isinstance(other, Sketch)
    return causes.BATCH_DIVIDED_TWICE if other < size else causes.BATCH_GROWS


def _on_slices(pair: Pair, first: Difference) -> Cause:
    notes = pair.many.notes
    in_step = first.kind in ("loss", "gradients")
    has_micro_batches = isinstance(pair.trial.options.get("micro_batch_size"), int)
    if in_step and "draws in training_step" in notes:
        return causes.DRAWS_ALONE if _differs_only_by_dropout(pair) else causes.DRAWS
    if first.kind == "validation values" and "draws in validation_step" in notes:
        return causes.DRAWS
    if "batch norm" in notes and (first.kind == "buffers" or (in_step and not has_micro_batches)):
        return causes.MICRO_BATCH_NORM if has_micro_batches else causes.BATCH_NORM
    energies = (run.energy.get(first.moment.batch, 0) for run in (pair.one, pair.many))
    if in_step and not math.isclose(*energies, rel_tol=1e-6):
        return causes.COLLATION if pair.many.has_own_collation else causes.SAMPLES
    if in_step and "different denominators" in notes:
        return causes.DENOMINATORS
    if pair.trial.strategy == "dpx_dp" and _agrees_on_processes(pair):
        return causes.REPLICA_STATE
    if first.kind in LOGS:
        return causes.LOGGED
    return _of_loss(pair) if in_step else causes.STATE


def _agrees_on_processes(pair: Pair) -> bool:
    trial = replace(pair.trial.with_options(strategy="dpx_ddp", view="slice"), purpose="to find the cause")
    many = record(trial, pair.leash)
    return many.error is None and not faults(compare(pair.one, many, pair.tolerance, pair.ignored))


def _probe(pair: Pair) -> Pair | None:
    """Only processes show each slice's gradient."""
    probed = pair.with_options("to find the cause", {"strategy": "dpx_ddp", "view": "slice"}, probes=True)
    return None if probed.one.error or probed.many.error else probed


def _differs_only_by_dropout(pair: Pair) -> bool:
    if batch_norm_layers(pair.trial.model):
        return False
    probed = _probe(pair)
    return probed is not None and probed.agrees()


def _of_loss(pair: Pair) -> Cause:
    if (probed := _probe(pair)) is None or probed.agrees():
        return causes.UNKNOWN
    moments = probed.one.of_kind("gradients")
    if all(_is_reweighable(probed.one, probed.many, moment, pair.tolerance) for moment in moments):
        return causes.DENOMINATOR
    return causes.COMPARES_SAMPLES


def _is_reweighable(one: Recording, many: Recording, moment: Moment, tolerance: float) -> bool:
    """Whether some weights for the slices' gradients add up to the one-device gradient."""
    gradients = {name: each.bins for name, each in one.observations[moment].values.items() if isinstance(each, Sketch)}
    if not gradients or not many.parts.get(moment):
        return False
    target = torch.cat(list(gradients.values())).nan_to_num(0, 0, 0)
    columns = [
        torch.cat([part[name].bins if name in part else torch.zeros_like(own) for name, own in gradients.items()])
        for part in many.parts[moment]
    ]
    parts = torch.stack(columns, dim=1).nan_to_num(0, 0, 0)
    nearest = parts @ (torch.linalg.pinv(parts) @ target)
    return bool((nearest - target).norm() <= tolerance * target.norm())
