"""The sliced tensor, and the view that it belongs to."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.errors import IdleDevicesWarning, Notes, ViewError
from lightning_dpx.view.base import Census, Facade, new_facade
from lightning_dpx.view.collectives import join_rows
from lightning_dpx.view.loans import Loans
from lightning_dpx.view.pending import Sums
from lightning_dpx.view.split import Rows, Split

_MUCH = 2**20  # Elements in one gather, from which it is said.
_COPIES = ("_to_copy", "clone", "detach", "alias")  # What torch.tensor and torch.as_tensor call, past Python.


class Sliced(Facade):
    """Kernels and the backward see only ``local``, this process's rows. dispatch.py gives it its operations."""

    split_: Split  # `split` and `view` are methods of Tensor.
    view_: "View"
    whole: Tensor | None = None  # Once the view has settled.

    @staticmethod
    def __new__(cls, local: Tensor, split: Split, view: "View") -> "Sliced":
        dim, rows, outer, inner = split
        shape = list(local.shape)
        assert shape[dim] == outer * rows.own * inner, (shape, split)
        shape[dim] = outer * rows.total * inner
        self = new_facade(cls, torch.Size(shape), local)
        self.split_ = split
        self.view_ = view
        self.number = view.census.add(self)
        return self

    def __init__(self, local: Tensor, split: Split, view: "View") -> None:
        """All is done in ``__new__``."""

    def __len__(self) -> int:
        return self.global_shape[0]

    def like(self, local: Tensor, split: Split | None = None) -> "Sliced":
        """A result of an operation on this tensor."""
        return Sliced.__new__(Sliced, local, split or self.split_, self.view_)

    def tag(self, doing: str) -> str:
        return f"{VIEW} {doing} of tensor {self.number}, {self.dtype} {list(self.global_shape)}"

    def gathered(self, doing: str) -> Tensor:
        view = self.view_
        view.check_open()
        whole = join_rows(self.local, self.split_, view.rank, self.tag(doing))
        view.note_gather(doing, whole, self.split_.rows)
        return whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        if func.overloadpacket.__name__ not in _COPIES:
            raise ViewError(f"{func} got a sliced tensor past Python, as from TorchScript or a C++ extension.")
        (x,) = args
        with torch.overrides.enable_reentrant_dispatch():
            return x.like(func(x.local, **kwargs or {})) if x.whole is None else func(x.whole, **kwargs or {})


class View:
    """The sliced tensors and pending sums of one global batch, from its transfer to the end of its step."""

    def __init__(self, rank: Rank, notes: Notes) -> None:
        # Its exchanges are no part of the step's own account of its slice.
        self.rank = Rank(rank.group, rank.device, rank.module, forward=Forward())
        self.group = rank.group
        self.notes = notes
        self.census: Census[Sliced] = Census()
        self.sums = Sums(rank.group)
        self.loans = Loans()
        self.on_gather: Callable[[Tensor], None] | None = None
        self.has_hooks = False  # On sliced tensors. They may keep a gradient.
        self.is_settled = False
        self.is_closed = False
        self.backwards = 0  # That are running. They work on local rows, also once the view has settled.

    @contextlib.contextmanager
    def running_backward(self) -> Iterator[None]:
        self.backwards += 1
        try:
            yield
        finally:
            self.backwards -= 1

    @property
    def may_keep_rows(self) -> bool:
        """Whether something that holds only this rank's rows may outlive the step, and so has to be gathered."""
        return self.has_hooks or bool(self.census.alive())

    def check_open(self) -> None:
        if self.is_closed:
            raise ViewError("This tensor holds one rank's rows of a batch whose step has ended.")

    def note_gather(self, doing: str, whole: Tensor, rows: Rows) -> None:
        if self.on_gather is not None:
            self.on_gather(whole)
        if len(rows.sizes) > 1 and whole.numel() >= _MUCH:
            self.notes.warn(
                f"gathering for {doing}",
                f"The global view gathers a tensor of shape {list(whole.shape)} for {doing}, and then works on all of "
                "it. The result is the same, but this bounds the speed-up.",
                IdleDevicesWarning,
            )

    def settle(self, doing: str) -> bool:
        """Gather every tensor that is still alive. From here on no operation needs the other ranks.

        False if some are alive on some ranks only. Those stand for their own rows from here on.
        """
        if self.is_settled or self.backwards:
            return True
        self.sums.resolve()
        alive, by_rank = self._alive(doing)
        if by_rank.count(by_rank[0]) < len(by_rank):  # The garbage collector may have been quicker on some ranks.
            alive.clear()
            gc.collect()
            alive, by_rank = self._alive(doing)
        self.is_settled = True
        everywhere = set(by_rank[0]).intersection(*by_rank)
        for tensor in alive:
            with torch.inference_mode(tensor.local.is_inference()), torch.enable_grad():
                tensor.whole = tensor.gathered(doing) if tensor.number in everywhere else tensor.local
        return by_rank.count(by_rank[0]) == len(by_rank)

    def _alive(self, doing: str) -> tuple[list[Sliced], list[list[int]]]:
        """This rank's tensors, and the numbers of every rank's."""
        alive = self.census.alive()
        return alive, self.group.exchange(f"{VIEW} gathering for {doing}", [tensor.number for tensor in alive])

    def close(self) -> None:
        """What has been gathered becomes a plain tensor, in place."""
        self.sums.close()
        self.is_closed = True
        self.loans = Loans()
        survivors = self.census.alive()
        self.census.forget()
        for tensor in survivors:
            if tensor.whole is not None:
                tensor.become(tensor.whole)
