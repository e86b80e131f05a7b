"""A step's forward and backward under the global view."""

from collections.abc import Callable

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.sliced_loader import MicroBatch
from lightning_dpx.exact.step_report import StepReport
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.losses import loss_of
from lightning_dpx.step.views import Views
from lightning_dpx.step.whole_report import WholeReport
from lightning_dpx.view.autograd import start_of_backward


def forward(views: Views, run: Callable[[MicroBatch], object], micro_batch: MicroBatch, *, has_loss: bool) -> object:
    """It leaves no sliced tensor alive but those that the user's code keeps, or that hooks will look at."""
    batch = views.for_step(micro_batch.batch)
    with views.in_forward(batch):
        output = run(micro_batch._replace(batch=batch))
    if views.keeps_outputs:
        return output
    return loss_of(output) if has_loss else None


def backward(views: Views, run: Backward, rank: Rank, report: StepReport, loss: Tensor | None) -> None:
    """Call once the report has been sent."""
    assert views.view is not None
    if views.is_wary or not rank.group.runs_ahead:
        require_one_loss(views, report)
    views.before_backward()
    start = None if loss is None else start_of_backward(loss, views.view)
    run.of_micro_batch(rank, report, start, is_last=True, sent=True, around=views.in_backward)


def require_one_loss(views: Views, report: StepReport) -> None:
    report.outcome()
    if isinstance(report, WholeReport) and not report.has_one_loss:
        views.require_slices("the ranks' losses differ, as in a step that is written for ranks")
