"""What a slice's loss was averaged over, and its backward on its share of the global batch's loss."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.sliced_loader import MicroBatch
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.options import Options
from lightning_dpx.slices.denominator import Term, is_plain_cross_entropy, read_terms
from lightning_dpx.slices.report import SliceReport
from lightning_dpx.step.backward import Backward


def terms_of(
    loss: Tensor | None, output: object, micro_batch: MicroBatch, options: Options, *, is_unsliced: bool
) -> list[Term]:
    """What the loss was averaged over: the option, else the step's key, else the graph, else the samples."""
    if loss is None or not micro_batch.rows:
        return []
    if options.loss_weight == "sum":
        return [Term("sum", 1)]
    if callable(options.loss_weight):
        weight = options.loss_weight(micro_batch.batch)
    elif isinstance(output, Mapping) and "loss_weight" in output:
        weight = output["loss_weight"]
    elif is_unsliced:  # The global batch has nothing to be weighed against.
        return [Term("rows", micro_batch.rows)]
    elif loss.numel() == 1:
        return read_terms(loss, micro_batch.rows)
    else:
        return [Term("unknown", micro_batch.rows)]
    if isinstance(weight, str) or not hasattr(weight, "__float__") or math.prod(getattr(weight, "shape", ())) != 1:
        raise ConfigurationError(f"loss_weight must be one number, the loss's denominator, and got {weight!r}.")
    return [Term("given", weight if isinstance(weight, Tensor) else float(weight))]


def run_backward(
    backward: Backward, report: SliceReport, loss: Tensor | None, *, is_last: bool, is_reported: bool
) -> None:
    """Run the latest micro-batch's backward, on its share of the loss as far as that is known.

    ``is_reported``: the report is on its way, so gradients can be corrected, and leave, during this backward.
    """
    rank = report.rank
    coupled = rank.forward.coupled
    backward.begin(rank)
    if rank.group.runs_ahead and is_reported and (backward.can_overlap or coupled):
        report.weigh_on_gpu()
    scale = report.scale_of_latest(is_last=is_last)
    # A loss of 0 / 0 would send NaN to other ranks or micro-batches, so a GPU is asked whether this is one.
    may_be_nan = isinstance(scale, Tensor) and report.latest_may_lack_weight
    if may_be_nan and loss is not None and not is_plain_cross_entropy(loss) and not scale:
        loss, scale = (backward_without_loss(rank, loss), 1.0) if coupled else (loss, 0.0)
    is_zero = not isinstance(scale, Tensor) and not scale
    # A GPU's loss is not read. There a stand-in's NaN is stopped where it would leave the rank.
    if coupled and is_zero and (loss is None or not (rank.group.runs_ahead or loss.isfinite().all())):
        loss = backward_without_loss(rank, loss)
        scale = 1.0
    if loss is not None:
        loss = backward.scaled(rank, loss)
        if isinstance(scale, Tensor):
            loss = loss * scale.to(loss.dtype)
        elif scale != 1:
            loss = loss * scale
        # A loss without a graph comes from a slice on which no parameter was used.
        is_part = len(rank.forward.rows or ()) != rank.forward.size
        if (is_zero and not coupled) or (is_part and not loss.requires_grad):
            loss = None
    backward.run(rank, loss, report.early_correction if is_reported else None)


def backward_without_loss(rank: Rank, loss: Tensor | None) -> Tensor | None:
    """A zero whose backward meets the other ranks in the exchanges that ``loss`` would have reached.

    A slice with no loss, or a NaN one of weight 0, still owes the others the gradients that pass through its rows.
    """
    anchors = rank.forward.anchors
    if loss is not None:
        reached = set()
        todo = [loss.grad_fn]
        while todo:
            if (node := todo.pop()) is not None and node not in reached:
                reached.add(node)
                todo += [child for child, _ in node.next_functions]
        anchors = [anchor for anchor in anchors if anchor.grad_fn in reached]
    return torch.stack([anchor.sum().float() for anchor in anchors]).sum() * 0 if anchors else None
