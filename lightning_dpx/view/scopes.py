"""What the view needs around a step's forward, and around its backward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from torch import Tensor

from lightning_dpx.errors import ViewError
from lightning_dpx.view.autograd import on_true_gradient
from lightning_dpx.view.noise import cutting_noise
from lightning_dpx.view.split import Rows
from lightning_dpx.view.tensor import View

T = TypeVar("T")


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
    view.loans.check()


@contextmanager
def in_backward(view: View, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Run the step's backward in here, so that hooks on ``parameters`` get the true gradient."""
    with ExitStack() as stack:
        stack.enter_context(view.running_backward())
        for parameter in parameters if view.group.size > 1 else ():
            if hooks := parameter._backward_hooks:  # They need not be linear.
                stack.callback(_put_back, hooks, dict(hooks))
                hooks.update({key: partial(on_true_gradient, view, hook) for key, hook in hooks.items()})
        yield


def _put_back(hooks: dict[int, T], originals: dict[int, T]) -> None:
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})
