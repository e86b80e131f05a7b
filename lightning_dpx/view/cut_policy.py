"""Decide which replicated activations are worth cutting where they enter a layer with weights.

The decision reads only global shapes, in the order of the step's layers. So it is alike on any device count, and so are
the draws that follow it.
"""

from collections.abc import Sequence

from torch import Tensor

_FEW_ELEMENTS = 64  # Below this, the exchange that ends a cut costs more than the layers do.


class CutPolicy:
    """Cuts nearly all, but for a small side input of a model whose main path is shared, such as a table of positions.

    Such an input is soon combined with every row of the batch, and would only have to be gathered again.
    """

    def __init__(self) -> None:
        self.lengths: set[int] = set()  # Of the dimensions along which this step's tensors are cut.
        self.batch_sizes: Sequence[int] = ()  # If the batch has come in rows, and not as graphs or lists.
        self._spare = 0  # Elements of side inputs that may still stay replicated.

    def note_shared_input(self, x: Tensor, length: int) -> None:
        """Note that a layer has got a tensor which is cut along a dimension of this length."""
        self.lengths.add(length)
        self._spare = x.numel()

    def note_gather(self) -> None:
        """Note that the main path may be replicated from here on."""
        self._spare = 0

    def should_cut(self, x: Tensor, dim: int) -> bool:
        if x.shape[dim] in self.lengths:
            return True
        if x.numel() <= self._spare:
            self._spare -= x.numel()
            return False
        return x.numel() >= _FEW_ELEMENTS
