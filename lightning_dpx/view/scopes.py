"""What the view needs around a step's forward, and around its backward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.view.gradients import check_graph, with_true_gradients
from lightning_dpx.view.noise import cutting_noise
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View


@contextmanager
def in_forward(view: View, rows: Mapping[int, Rows]) -> Iterator[None]:
    """Run the user's step in here. ``rows`` are by the size of each loader's batch."""
    with cutting_noise(view, rows):
        try:
            yield
        except RuntimeError as error:
            if "TorchScript interpreter" in str(error):  # It drops the text of ours.
                raise ViewError("TorchScript got a tensor of the batch, past Python.") from error
            raise
    view.aliases.check()
    if view.has_hooks:
        check_graph(view)
    if view.is_replicated and not view.group.are_alike(f"{VIEW} hooks on gradients", view.late_hooks):
        raise ViewError("Only some ranks add a hook on a gradient, or retain one. Do that on all ranks.")


@contextmanager
def in_backward(view: View, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Run the step's backward in here, so that hooks and ``.grad`` get the true gradient.

    The gradients of ``parameters`` are left for the strategy to exchange.
    """
    start, view.start = view.start, None
    with with_true_gradients(view, [] if start is None else [start], exchanged=parameters):
        yield
