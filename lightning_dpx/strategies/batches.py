"""The global batch under way: its pieces, their seeds, and what Lightning's batch hooks see of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.data.feed import Load, Piece
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.seeding import derive_seed, seed_all
from lightning_dpx.strategies.seams.host import transfer
from lightning_dpx.sync.seat import Seat

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


class Batch:
    """Lightning handles one batch a step. Where a process has several pieces, Lightning gets the first of them or, if
    the user has hooks that look at it, all of them joined."""

    def __init__(
        self, run: "Run", load: Load, place: tuple[int | str, ...], dataloader_idx: int, *, watched: bool
    ) -> None:
        self._run, self.load, self._dataloader_idx, self.watched = run, load, dataloader_idx, watched
        self.seed = derive_seed(run.seeds.call, *place)
        if load.recut and load.micro_batch_size != run.crew.layout.micro_batch_size:  # Loaded before it was halved.
            load.pieces = load.recut()
        if not self.is_whole and any(piece.batch is None for own in load.pieces for piece in own):
            raise ConfigurationError(
                "The loader gave None for a slice, and Lightning would skip the step on this device alone. Return a "
                "batch that says it is empty, and return None from training_step for it."
            )
        real = self.real_pieces()
        self.for_lightning, self._first_is_lightnings = load.pieces[0][0].batch, True
        if watched and len(real) > 1:
            joined = self.join([piece.batch for piece in real], "batch")
            self.for_lightning, self._first_is_lightnings = joined, joined is self.for_lightning
        self._on_device: list[list[Piece]] | None = None
        self._marks: list[tuple[int, int]] | None = None
        self._seed_transfer(load.pieces[0][0], run.crew.home)

    def real_pieces(self) -> list[Piece]:
        return [piece for own in self.load.pieces for piece in own if piece.rows]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.real_pieces())

    @property
    def is_whole(self) -> bool:
        """Whether the global batch runs in one piece, on the run's only device."""
        return self._run.crew.layout.devices == 1 and len(self.load.pieces[0]) == 1

    def idle_devices(self) -> tuple[int, ...]:
        if self.load.idle_ranks is not None:
            return self.load.idle_ranks
        return tuple(device for device, rows in enumerate(self._run.crew.layout.slices(self.load.size)) if not rows)

    def _seed_transfer(self, piece: Piece, seat: Seat) -> None:
        seed_all(derive_seed(self.seed, "transfer", piece.start), seat.device)

    def join(self, parts: Sequence[Any], what: str) -> Any:
        try:
            return merge(parts, [piece.rows for piece in self.real_pieces()])
        except UnmergeableError as error:
            self._run.notes.warn(
                f"joining {what}",
                f"Hooks such as on_train_batch_end get only the first piece's {what}, because {error}. The step "
                "itself sees every piece.",
            )
            return parts[0]

    def remember(self, batch: Any) -> None:
        """Call with Lightning's batch before the batch-start hooks of a training step."""
        self._marks = None if self._first_is_lightnings else _marks(batch)

    def on_device(self, lightnings: Any) -> list[list[Piece]]:
        """Every seat's pieces, taken through the user's transfer hooks. ``lightnings`` has been through them."""
        if self._marks is not None and self._marks != _marks(lightnings):
            raise ConfigurationError(
                "A batch-start hook changes the batch in place, and the step runs on separate pieces that would not "
                "get the change. Move it to on_after_batch_transfer, or use dpx_ddp without micro_batch_size."
            )
        if self._on_device is None:
            first = self.load.pieces[0][0]
            self._on_device = [
                [
                    piece._replace(batch=lightnings)
                    if piece is first and self._first_is_lightnings
                    else self._transfer(piece, seat)
                    for piece in own
                ]
                for own, seat in zip(self.load.pieces, self._run.crew.seats)
            ]
        return self._on_device

    def _transfer(self, piece: Piece, seat: Seat) -> Piece:
        if not piece.rows and self._run.trainer.predicting:  # It will not run.
            return piece
        self._seed_transfer(piece, seat)
        return piece._replace(
            batch=transfer(self._run.trainer, seat.module, piece.batch, seat.device, self._dataloader_idx)
        )

    def recut(self) -> None:
        assert self.load.recut is not None
        self.load.pieces, self._on_device, self._first_is_lightnings = self.load.recut(), None, False


def _marks(batch: Any) -> list[tuple[int, int]]:
    marks: list[tuple[int, int]] = []
    apply_to_collection(batch, Tensor, lambda tensor: marks.append((id(tensor), tensor._version)), allow_frozen=True)
    return marks
