"""Work out why the runs of a pair differ."""

import math
from dataclasses import replace

import torch

from lightning_dpx.diagnostics import causes
from lightning_dpx.diagnostics.causes import Cause
from lightning_dpx.diagnostics.comparison import Difference, Pair
from lightning_dpx.diagnostics.observations import LOGS, Moment
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.sync.batch_norm import batch_norm_layers

_ON_SLICED_PROCESSES = {"strategy": "dpx_ddp", "view": "slice"}


def explain(pair: Pair, first: Difference) -> Cause:
    """The cause of the first difference."""
    notes = pair.many.notes
    if first.kind == "samples":
        if first.name != "size":
            return causes.SAMPLES
        size, other = (run.observations[first.moment]["size"] for run in (pair.one, pair.many))
        return causes.BATCH_DIVIDED_TWICE if other < size else causes.BATCH_GROWS
    if paths := ", ".join(pair.many.dataset_state[:3]):
        return Cause(causes.DATASET_STATE.text.format(paths), causes.DATASET_STATE.advice)
    if first.kind == "validation values" and any(topic.startswith("sharded val") for topic in notes):
        return causes.SAMPLES
    if "outside parameters" in notes and first.kind == "gradients":
        return causes.OUTSIDE_PARAMETERS
    if notes.keys() & {"compression", "hook"} and first.kind == "gradients":
        return causes.COMPRESSION
    if first.kind == "learning rate":
        return causes.SCHEDULE
    view = pair.many.evaluation_view if first.kind == "validation values" else pair.many.view
    return _on_slices(pair, first) if view == "slice" else causes.READS_THE_WORLD


def _on_slices(pair: Pair, first: Difference) -> Cause:
    notes = pair.many.notes
    in_step = first.kind in ("loss", "gradients")
    has_micro_batches = isinstance(pair.fit.options.get("micro_batch_size"), int)
    if in_step and "draws in training_step" in notes:
        probed = None if batch_norm_layers(pair.fit.model) else _probe(pair)
        return causes.DRAWS_ALONE if probed and probed.agrees() else causes.DRAWS
    if first.kind == "validation values" and "draws in validation_step" in notes:
        return causes.DRAWS
    if "batch norm" in notes and (first.kind == "buffers" or (in_step and not has_micro_batches)):
        return causes.MICRO_BATCH_NORM if has_micro_batches else causes.BATCH_NORM
    squares = (run.input_squares.get(first.moment.batch, 0) for run in (pair.one, pair.many))
    if in_step and not math.isclose(*squares, rel_tol=1e-6):
        return causes.COLLATION if pair.many.has_own_collation else causes.SAMPLES
    if in_step and "different denominators" in notes:
        return causes.DENOMINATORS
    if pair.fit.strategy == "dpx_dp":
        on_processes = replace(pair.fit.with_options(**_ON_SLICED_PROCESSES), purpose="to find the cause")
        if replace(pair, many=record(on_processes)).agrees():
            return causes.REPLICA_STATE
    if not in_step:
        return causes.LOGGED if first.kind in LOGS else causes.STATE
    if (probed := _probe(pair)) is None or probed.agrees():
        return causes.UNKNOWN
    is_reweighable = all(_is_reweighable(probed, moment) for moment in probed.one.of_kind("gradients"))
    return causes.DENOMINATOR if is_reweighable else causes.COMPARES_SAMPLES


def _probe(pair: Pair) -> Pair | None:
    """Record both runs again in evaluation mode, on processes, which show each slice's gradient. None if one fails."""
    probed = pair.with_options("to find the cause", _ON_SLICED_PROCESSES, probes=True)
    return None if probed.one.error or probed.many.error else probed


def _is_reweighable(probed: Pair, moment: Moment) -> bool:
    """Whether some weights for the slices' gradients add up to the one-device gradient."""
    gradient = {name: sketch.bins for name, sketch in probed.one.observations[moment].items()}
    if not gradient or not (slices := probed.many.slice_gradients.get(moment)):
        return False
    target = torch.cat(list(gradient.values()))
    columns = [torch.cat([own.get(name, 0 * bins) for name, bins in gradient.items()]) for own in slices]
    matrix = torch.stack(columns, dim=1)
    nearest = matrix @ (torch.linalg.pinv(matrix) @ target)
    return bool((nearest - target).norm() <= probed.tolerance * target.norm())
