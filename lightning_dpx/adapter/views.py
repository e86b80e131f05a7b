"""The global view in Lightning's loops: each batch gets one, from its transfer to the end of its hooks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lightning_utilities.core.rank_zero import rank_zero_only
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_dpx.adapter.hooks import has_compiled_steps
from lightning_dpx.data.combining import combine
from lightning_dpx.data.routing import sharded_under_view
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch
from lightning_dpx.data.slicing import Layout
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.replicas import is_compiled
from lightning_dpx.patching import attributes_set
from lightning_dpx.view.autograd import watching_autograd
from lightning_dpx.view.batch import from_slice, from_whole
from lightning_dpx.view.split import Rows
from lightning_dpx.view.tensor import View


class _WatchedRank(int):
    """``@rank_zero_only`` and a logger's ``experiment`` compare this with 0."""

    on_read: Callable[[], None]
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        self.on_read()
        return int(self) == other

    def __gt__(self, other: int) -> bool:
        self.on_read()
        return int(self) > other


class Views:
    """On slices, it only joins the batches of several loaders."""

    def __init__(self, parallelism: Parallelism) -> None:
        self._parallelism = parallelism
        self._view: View | None = None
        self._until_the_end = ExitStack()
        self._thread = threading.get_ident()
        self._watches_rank = False
        self._has_hooks = False
        self._rows: dict[int, Rows] = {}  # By the size of the global batch.

    def check_module(self, module: nn.Module) -> None:
        if self._parallelism.home.has_global_view and (
            has_compiled_steps(module) or any(map(is_compiled, module.modules()))
        ):
            raise ConfigurationError(
                'view="global" follows the step operation by operation, and the model is compiled or scripted. Run it '
                'eagerly, or pass view="slice".'
            )

    @contextmanager
    def of_one_batch(self) -> Iterator[None]:
        """Nothing of the loop's own may refer to the batch at the end, or it would be gathered."""
        try:
            with self._until_the_end:
                yield
        except StopIteration:
            self._close()
            raise
        else:
            self._close()
        finally:
            self._view = None

    def _close(self) -> None:
        if self._view is not None:
            self._view.close()

    def combine(self, fetched: object, *, has_hooks: bool) -> tuple[GlobalBatch, list[GlobalBatch | None]]:
        """As ``data.combining.combine``. ``has_hooks``: code of the user's runs after the step, and before the next."""
        parallelism = self._parallelism
        if not parallelism.home.has_global_view:
            return combine(fetched, parallelism.layout.devices, parallelism.notes)
        self._open()
        self._has_hooks = has_hooks
        return combine(tree_map_only(GlobalBatch, self._as_global, fetched), 1, parallelism.notes)

    def _open(self) -> None:
        self._view = View(self._parallelism.home, self._parallelism.notes)
        self._watches_rank = True
        rank = _WatchedRank(self._parallelism.group.rank)
        rank.on_read = self.before_rank_is_read
        self._until_the_end.enter_context(attributes_set(rank_zero_only, {"rank": rank}))
        self._until_the_end.enter_context(watching_autograd(self._view))

    def _as_global(self, loaded: GlobalBatch) -> GlobalBatch:
        """From here on, every rank seems to have all rows."""
        assert self._view is not None
        if loaded.idle_ranks is not None:
            raise sharded_under_view("training or validation", "its ranks get different items")
        ((own,),) = loaded.micro_batches
        batch = own.batch
        if loaded.size > 1:  # Every rank has a single row, if only as its stand-in.
            group = self._parallelism.group
            if loaded.size not in self._rows:
                self._rows[loaded.size] = Rows(Layout(group.size, ()).slices(loaded.size), group.rank)
            make = from_whole if loaded.is_loaded_whole or group.size == 1 else from_slice
            batch = make(batch, self._rows[loaded.size], self._view)
        return replace(loaded, micro_batches=[[MicroBatch(batch, 0, loaded.size)]], recut=None)

    def before_rank_is_read(self) -> None:
        """All ranks come to this place, and only some may go on to use the batch's tensors."""
        if self._watches_rank and threading.get_ident() == self._thread:
            self.settle("code that asks for its rank")

    def settle(self, doing: str) -> None:
        if self._view is not None:
            self._view.settle(doing)

    def after_step(self) -> None:
        """From here on Lightning's own code asks for the rank too, and not on all ranks."""
        if self._view is None:
            return
        self._view.loans.check()
        self._watches_rank = False
        if self._has_hooks:
            self.settle("the hooks after a step")
