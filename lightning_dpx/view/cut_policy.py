"""Decide which replicated activations are worth cutting where they enter a layer with weights.

The decision reads only global shapes, in the order of the step's layers. So it is alike on any device count, and so are
the draws that follow it.
"""

import math

_FEW_ELEMENTS = 64  # Below this, the exchange that ends a cut costs more than the layers do.


class CutPolicy:
    """Cuts nearly all, but for a small side input of a model whose main path is shared, such as a table of positions.

    Such an input is soon combined with every row of the batch, and would only have to be gathered again.
    """

    def __init__(self) -> None:
        self.lengths: set[int] = set()  # Of the dimensions along which this step's tensors are cut.
        self.batch_sizes: tuple[int, ...] = ()  # If the batch has come in rows, and not as graphs or lists.
        self._spare = 0  # Elements of side inputs that may still stay replicated.
        self._decisions: dict[tuple[object, tuple[int, ...]], bool] = {}

    def copy(self) -> "CutPolicy":
        twin = CutPolicy()
        vars(twin).update(vars(self), lengths=set(self.lengths), _decisions=dict(self._decisions))
        return twin

    def note_length(self, length: int) -> None:
        """Note that a tensor is cut along a dimension of this length."""
        self.lengths.add(length)

    def note_shared_input(self, elements: int, length: int) -> None:
        """Note that a layer has got a tensor which is cut along a dimension of this length."""
        self.lengths.add(length)
        self._spare = elements

    def note_gather(self) -> None:
        """Note that the main path may be replicated from here on."""
        self._spare = 0

    def should_cut(self, layer: object, shape: tuple[int, ...], dim: int) -> bool:
        """A layer gets one answer for a shape throughout the step, also when a checkpoint runs it again."""
        if (layer, shape) not in self._decisions:
            self._decisions[layer, shape] = shape[dim] in self.lengths or self._is_worth_cutting(math.prod(shape))
        return self._decisions[layer, shape]

    def _is_worth_cutting(self, elements: int) -> bool:
        if elements <= self._spare:
            self._spare -= elements
            return False
        return elements >= _FEW_ELEMENTS
