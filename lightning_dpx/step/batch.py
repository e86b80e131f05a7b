"""The global batch under way: its micro-batches on their devices, and what the batch hooks see of it."""

from collections.abc import Sequence

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import derive_seed, seed_all
from lightning_dpx.step.framework import Framework


class StepBatch:
    """Lightning handles one batch a step, which is ``for_hooks``.

    Where a process has several micro-batches, that is the first of them or, if hooks of the user's look at it, all of
    them joined.
    """

    def __init__(
        self,
        loaded: GlobalBatch,
        parallelism: Parallelism,
        framework: Framework,
        *,
        seed: int,
        dataloader_idx: int = 0,
        watched: bool = False,
        runs_stand_ins: bool = True,
    ) -> None:
        self.loaded = loaded
        self.seed = seed
        self.watched = watched
        self._parallelism = parallelism
        self._framework = framework
        self.dataloader_idx = dataloader_idx
        self._runs_stand_ins = runs_stand_ins
        self._on_device: list[list[MicroBatch]] | None = None
        self._marks: list[tuple[int, int]] | None = None

        was_cut_before_halving = loaded.micro_batch_size != parallelism.layout.micro_batch_size
        if loaded.recut and was_cut_before_halving:
            loaded.micro_batches = loaded.recut()
        self._refuse_none()
        first = loaded.micro_batches[0][0]
        real = self.real_micro_batches()
        self.for_hooks = first.batch
        if watched and len(real) > 1:
            self.for_hooks = self.join([micro_batch.batch for micro_batch in real], "batch")
        self._hooks_have_first = self.for_hooks is first.batch
        self._seed_transfer(first, parallelism.home)

    def _refuse_none(self) -> None:
        batches = (micro_batch.batch for own in self.loaded.micro_batches for micro_batch in own)
        if not (self.is_whole or self._parallelism.home.has_global_view) and any(batch is None for batch in batches):
            raise ConfigurationError(
                "The loader gave None for a slice, and Lightning would skip the step on this device alone. Return a "
                "batch that says it is empty, and return None from training_step for it."
            )

    def real_micro_batches(self) -> list[MicroBatch]:
        return [micro_batch for own in self.loaded.micro_batches for micro_batch in own if micro_batch.rows]

    @property
    def rows(self) -> int:
        """Of this process."""
        return sum(micro_batch.rows for micro_batch in self.real_micro_batches())

    @property
    def is_whole(self) -> bool:
        """Whether the global batch runs in one forward, in the run's only process."""
        micro_batches = self.loaded.micro_batches
        return self._parallelism.group.size == 1 and len(micro_batches) == len(micro_batches[0]) == 1

    def idle_devices(self) -> tuple[int, ...]:
        if self.loaded.idle_ranks is not None:
            return self.loaded.idle_ranks
        return tuple(self._parallelism.layout.idle_devices(self.loaded.size))

    def join(self, parts: Sequence[UserBatch], what: str) -> UserBatch:
        try:
            return merge(parts, [micro_batch.rows for micro_batch in self.real_micro_batches()])
        except UnmergeableError as error:
            self._parallelism.notes.warn(
                f"joining {what}",
                f"Hooks such as on_train_batch_end get only the first slice's {what}, because {error}. The step "
                "itself sees every slice.",
            )
            return parts[0]

    def remember(self, for_hooks: UserBatch) -> None:
        """Call before the batch-start hooks of a training step, to find out later whether they changed the batch."""
        if not self._hooks_have_first:
            self._marks = _marks(for_hooks)

    def on_device(self, for_hooks: UserBatch) -> list[list[MicroBatch]]:
        """Every rank's micro-batches, taken through the user's transfer hooks. ``for_hooks`` has been through them."""
        if self._marks is not None and self._marks != _marks(for_hooks):
            raise ConfigurationError(
                "A batch-start hook changes the batch in place, and the step runs on separate slices that would not "
                "get the change. Move it to on_after_batch_transfer, or use dpx_ddp without micro_batch_size."
            )
        if self._on_device is None:
            self._on_device = [
                [self._transfer(micro_batch, rank, for_hooks) for micro_batch in own]
                for own, rank in zip(self.loaded.micro_batches, self._parallelism.ranks)
            ]
        return self._on_device

    def _transfer(self, micro_batch: MicroBatch, rank: Rank, for_hooks: UserBatch) -> MicroBatch:
        if self._hooks_have_first and micro_batch is self.loaded.micro_batches[0][0]:
            return micro_batch._replace(batch=for_hooks)
        if not (micro_batch.rows or self._runs_stand_ins):
            return micro_batch
        self._seed_transfer(micro_batch, rank)
        moved = self._framework.transfer(rank.module, micro_batch.batch, rank.device, self.dataloader_idx)
        return micro_batch._replace(batch=moved)

    def _seed_transfer(self, micro_batch: MicroBatch, rank: Rank) -> None:
        seed_all(derive_seed(self.seed, "transfer", micro_batch.start), rank.device)

    def recut(self) -> None:
        """Call after the micro-batch size has changed."""
        assert self.loaded.recut is not None
        self.loaded.micro_batches = self.loaded.recut()
        self._on_device = None
        self._hooks_have_first = False


def _marks(batch: UserBatch) -> list[tuple[int, int]]:
    marks: list[tuple[int, int]] = []
    apply_to_collection(batch, Tensor, lambda tensor: marks.append((id(tensor), tensor._version)), allow_frozen=True)
    return marks
