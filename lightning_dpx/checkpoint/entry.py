"""The dpx entry of a checkpoint. docs/formats.md describes the format; a change to it needs a new VERSION."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypedDict

from torch import Tensor

from lightning_dpx.call_seeds import Seeds
from lightning_dpx.data.saved_place import LoaderRecord
from lightning_dpx.data.sliced_loader import Cursor
from lightning_dpx.errors import CheckpointError
from lightning_dpx.view_choice import ViewName

KEY = "lightning_dpx"
TENSORS_KEY = "lightning_dpx_tensors"
VERSION = 4

Checkpoint: TypeAlias = dict[str, Any]


class Tensors(TypedDict, total=False):
    """The entry of a checkpoint that holds the tensors which a position needs."""

    metrics: dict[str, list[dict[str, Any]]]  # Each rank's state, by the metric's name.
    gradients: dict[str, Tensor]
    used_gradients: dict[str, Tensor]
    bookmarks: list[list[dict[str, Any] | None]]  # By loader and rank.
    pruning: dict[str, list[Tensor]]
    callbacks: dict[str, object]


# What Lightning has yet to do for the last batch, or for the epoch:
#   stepped     validate if that is due, then step per-step plateau schedulers
#   validated   step per-step plateau schedulers
#   settled     nothing: take the next batch, or end the epoch
#   ending      step per-epoch plateau schedulers, then start the next epoch
Phase = Literal["stepped", "validated", "settled", "ending"]
# Which end hooks have run at this position: none, those of an epoch that was cut short, or also those of the fit.
Ended = Literal["nothing", "epoch", "fit"]


@dataclass(frozen=True)
class Position:
    """How far a run has come. It never depends on the device count."""

    epoch: int = 0
    batches: int = 0  # Done in this epoch.
    phase: Phase = "settled"
    exhausted: bool = False  # The epoch has no more batches.
    cursors: tuple[Cursor, ...] = ()  # One for each training loader.
    total_batches: int = 0
    logged_steps: int = 0  # The step that loggers are given.
    loaded_in_epoch: int = 0  # When train_dataloader() was last called.
    started: bool = False  # The epoch's start hooks have run.
    ended: Ended = "nothing"

    def next_epoch(self) -> "Position":
        return Position(
            epoch=self.epoch + 1,
            total_batches=self.total_batches,
            logged_steps=self.logged_steps,
            loaded_in_epoch=self.loaded_in_epoch,
        )


@dataclass
class Entry:
    """What dpx adds to a checkpoint, in plain values. The names of the fields are the format's keys."""

    seed: int | None
    position: Position | None = None
    devices: int | None = None
    loaders: list[LoaderRecord] = field(default_factory=list)
    optimizer_steps: list[int] = field(default_factory=list)
    epoch_logs: list[list[object]] = field(default_factory=list)  # The key, value and weight of each running reduction.
    callback_metrics: dict[str, float] = field(default_factory=dict)
    finite: bool = True
    has_metrics: bool = True  # False where a failed rank took its torchmetrics states with it.
    call_seed: int | None = None
    whole: bool = True  # False where a failure left a step or a group of hooks half done.
    should_stop: bool | None = None  # None: not recorded.
    switches: dict[str, bool] | None = None  # Such as requires_grad, where the run has changed them.
    views: dict[str, ViewName] = field(default_factory=dict)  # Of training and of evaluation, once they have stepped.

    @classmethod
    def of_weights(cls, seeds: Seeds | None) -> "Entry":
        """The entry of a checkpoint that holds no position."""
        return cls(None) if seeds is None else cls(seeds.base, call_seed=seeds.call)

    def write(self, checkpoint: Checkpoint) -> None:
        entry = checkpoint[KEY] = {"version": VERSION, **asdict(self)}
        if self.position is not None:
            entry["position"]["cursors"] = [cursor._asdict() for cursor in self.position.cursors]


def read_entry(checkpoint: Checkpoint) -> Entry:
    if KEY not in checkpoint:
        return Entry(None, _with_hooks_inferred(_stock_position(checkpoint)))
    values = dict(checkpoint[KEY])
    if (version := values.pop("version")) > VERSION:
        raise CheckpointError(
            f"The checkpoint's dpx entry has format version {version}, and this release reads up to version {VERSION}. "
            "Upgrade lightning-dpx, or load only the weights with lightning_dpx.load_weights."
        )
    values["loaders"] = [LoaderRecord(**record) for record in values["loaders"]]
    if (position := values.pop("position")) is not None:
        position = Position(**{**position, "cursors": tuple(Cursor(**cursor) for cursor in position["cursors"])})
    if version < 3 and position is not None:  # Slices were the default.
        values["views"] = {"training": "slice", "evaluation": "slice"}
    if version < 4 and position is not None and position.batches:  # Other seeds would give the epoch another order.
        values["loaders"] = [replace(record, unseeded_epoch=position.epoch) for record in values["loaders"]]
    if version == 1:
        values["call_seed"] = values["seed"]
        position = _with_hooks_inferred(position)
    return Entry(position=position or _with_hooks_inferred(_stock_position(checkpoint)), **values)


def _with_hooks_inferred(position: Position | None) -> Position | None:
    """Infer which hooks have run, which version 1 and Lightning do not record. In doubt, none runs twice."""
    if position is None or not position.batches:
        return position
    may_have_ended = position.phase == "settled" and not position.exhausted
    return replace(position, started=True, ended="epoch" if may_have_ended else "nothing")


def _stock_position(checkpoint: Checkpoint) -> Position | None:
    """The position that Lightning's own counters stand for."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return None
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    exhausted = batches["is_last_batch"]
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    position = Position(
        max(0, epochs["ready"] - 1), done, "settled", exhausted, (), batches["total"]["processed"], logged
    )
    if epochs["started"] < epochs["ready"] or not done:
        return replace(position, batches=0, exhausted=False)
    if epochs["processed"] < epochs["started"]:
        return replace(position, phase="stepped" if batches["current"]["completed"] < done else "validated")
    return position.next_epoch() if exhausted else position
