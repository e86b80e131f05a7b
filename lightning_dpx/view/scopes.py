"""What the view needs around a step's forward, and around its backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.view.gradients import check_graph, with_true_gradients
from lightning_dpx.view.layer_inputs import LayerInputs
from lightning_dpx.view.view import View


class Scopes:
    """The scopes of one call of the user's step."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._layer_inputs = LayerInputs(view)

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        """Run the user's step in here."""
        view = self._view
        view.is_in_forward = True
        try:
            with self._layer_inputs.cutting():
                yield
        except BaseException as error:
            view.group.before_next_exchange = None
            if isinstance(error, RuntimeError) and "TorchScript interpreter" in str(error):  # It drops our text.
                raise ViewError("TorchScript got a tensor of the batch, past Python.") from error
            raise
        finally:
            view.is_in_forward = False
        view.aliases.check()
        if view.solo is not None:
            view.solo.aliases.check()
        if view.has_hooks:
            check_graph(view)
        if view.has_replicas and not view.group.are_alike(f"{VIEW} hooks on gradients", view.late_hooks):
            raise ViewError("Only some ranks add a hook on a gradient, or retain one. Do that on all ranks.")
        if view.operands is not None:
            operands, view.operands = view.operands, None
            operands.compare(view.group, view.rank.device)

    @contextmanager
    def in_backward(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Run the step's backward in here, so that hooks and ``.grad`` get the true gradient.

        The gradients of ``parameters`` are left for the strategy to exchange.
        """
        view = self._view
        start, view.start = view.start, None
        with with_true_gradients(view, [] if start is None else [start], exchanged=parameters):
            if view.is_in_forward or not self._layer_inputs.has_cut:  # The first is a manual backward.
                yield
            else:
                with self._layer_inputs.cutting():
                    yield
