"""The sliced tensor, and the view that it belongs to."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.errors import ConfigurationError, IdleDevicesWarning, Notes
from lightning_dpx.view.collectives import join_rows
from lightning_dpx.view.loans import Loans
from lightning_dpx.view.split import Split

_MUCH = 2**20  # Elements in one gather, from which it is said.


class Sliced(Tensor):
    """It sits above autograd, so that kernels and the backward see only ``local``, which is plain."""

    dispatch: ClassVar[Callable[..., object]]  # Set by dispatch.py, which needs this class.

    local: Tensor
    split_: Split  # `split` and `view` are methods of Tensor.
    view_: "View"
    number: int  # Alike on all ranks, since they make the same calls.
    global_shape: torch.Size
    whole: Tensor | None  # Once the view has settled.

    @staticmethod
    def __new__(cls, local: Tensor, split: Split, view: "View") -> "Sliced":
        shape = list(local.shape)
        assert shape[split.dim] == split.own_length, (shape, split)
        shape[split.dim] = split.length
        self: Sliced = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        vars(self).update(local=local, split_=split, view_=view, global_shape=torch.Size(shape), whole=None)
        self.number = view.register(self)
        return self

    def __init__(self, local: Tensor, split: Split, view: "View") -> None:
        """All is done in ``__new__``."""

    def like(self, local: Tensor, split: Split | None = None) -> "Sliced":
        """A result of an operation on this tensor."""
        return Sliced(local, split or self.split_, self.view_)

    def tag(self, doing: str) -> str:
        return f"{VIEW} {doing} of tensor {self.number}, {self.dtype} {list(self.global_shape)}"

    def gathered(self, doing: str) -> Tensor:
        view = self.view_
        view.check_open()
        view.note_gather(doing, self.global_shape)
        return join_rows(self.local, self.split_, view.rank, self.tag(doing))

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> object:
        return cls.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        raise ConfigurationError(
            f"{func} got a tensor of the global view past Python, as from TorchScript or a C++ extension, and there it "
            'holds no values. Pass view="slice".'
        )


# The questions that every layer asks, answered without the detour through __torch_function__.
for name, answer in {
    "shape": property(lambda self: self.global_shape),
    "ndim": property(lambda self: len(self.global_shape)),
    "dtype": property(lambda self: self.local.dtype),
    "device": property(lambda self: self.local.device),
    "size": lambda self, dim=None: self.global_shape if dim is None else self.global_shape[dim],
    "dim": lambda self: len(self.global_shape),
    "numel": lambda self: self.global_shape.numel(),
    "__len__": lambda self: self.global_shape[0],
}.items():
    setattr(Sliced, name, answer)


class View:
    """The sliced tensors of one global batch, from its transfer to the end of its hooks."""

    def __init__(self, rank: Rank, notes: Notes) -> None:
        # Its exchanges are no part of the step's own account of its slice.
        self.rank = Rank(rank.group, rank.device, rank.module, forward=Forward())
        self.group = rank.group
        self.notes = notes
        self.loans = Loans()
        self.is_settled = False
        self.backwards = 0  # That are running. They work on local rows, also once the view has settled.
        self._is_closed = False
        self._made = 0
        self._alive: weakref.WeakValueDictionary[int, Sliced] = weakref.WeakValueDictionary()

    def register(self, tensor: Sliced) -> int:
        self._made += 1
        self._alive[self._made] = tensor
        return self._made

    @contextlib.contextmanager
    def running_backward(self) -> Iterator[None]:
        self.backwards += 1
        try:
            yield
        finally:
            self.backwards -= 1

    def check_open(self) -> None:
        if self._is_closed:
            raise ConfigurationError(
                "This tensor holds one rank's rows of an earlier batch, and only some ranks have kept it, so it was "
                'not made whole. Keep it on all ranks, or pass view="slice".'
            )

    def note_gather(self, doing: str, shape: torch.Size) -> None:
        if self.group.size > 1 and shape.numel() >= _MUCH:
            self.notes.warn(
                f"gathering for {doing}",
                f"The global view gathers a tensor of shape {list(shape)} for {doing}, and every rank then works on "
                "all of it. The result is the same, but this bounds the speed-up.",
                IdleDevicesWarning,
            )

    def settle(self, doing: str) -> list[Sliced]:
        """Gather every tensor that is still alive. From here on no operation needs the other ranks."""
        alive = dict(self._alive)
        if not (self.is_settled or self.backwards):
            # The garbage collector may have been quicker on some ranks.
            by_rank = self.group.exchange(f"{VIEW} gathering for {doing}", list(alive))
            everywhere = (
                alive.keys() if by_rank.count(by_rank[0]) == len(by_rank) else set(alive).intersection(*by_rank)
            )
            for number in sorted(everywhere):
                with torch.inference_mode(alive[number].local.is_inference()), torch.enable_grad():
                    alive[number].whole = alive[number].gathered(doing)
            self.is_settled = True
        return list(alive.values())

    def close(self) -> None:
        """Whatever outlives the batch becomes a plain tensor, in place."""
        survivors = self.settle("what outlives the step")
        self._is_closed = True
        self._alive = weakref.WeakValueDictionary()  # A tensor with weak references cannot be swapped.
        self.loans = Loans()
        for tensor in survivors:
            if tensor.whole is not None:
                with contextlib.suppress(RuntimeError):  # A graph still holds it. Then it stands for its whole.
                    _become_whole(tensor, tensor.whole)


def _become_whole(tensor: Sliced, whole: Tensor) -> None:
    with torch.inference_mode(whole.is_inference()), torch._C.DisableTorchFunctionSubclass():
        torch.utils.swap_tensors(tensor, whole.view_as(whole))
