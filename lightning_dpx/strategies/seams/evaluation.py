"""Seams in the validation and test loops."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_dpx.data.combining import combine
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.signals import stop_if_asked

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    trainer, patches = run.trainer, run.patches
    name = "test" if trainer.state.fn == "test" else "validation"
    loop = (
        trainer.fit_loop.epoch_loop.val_loop
        if run.trains
        else trainer.test_loop
        if name == "test"
        else trainer.validate_loop
    )
    watched = host.has_user_hook(trainer, (f"on_{name}_batch_start", f"on_{name}_batch_end"))

    def begin() -> None:
        run.logs.rows_seen[False] = 0
        run.crew.before_evaluation()

    def end_batch() -> None:
        if not trainer.training:
            if watched:
                run.agree(f"the end of a {name} batch")
            run.release()

    patches.before(loop, "on_run_start", begin)
    patches.after(loop, "on_run_start", lambda: run.agree(f"the start of {name}"))
    patches.wrap(loop, "_evaluation_step", partial(_step, run, name, watched))
    patches.before(trainer._logger_connector, "on_batch_end", end_batch)
    patches.after(loop, "on_run_end", lambda: run.agree(f"the end of {name}"))


def _step(
    run: "Run",
    name: str,
    watched: bool,
    step: Callable[..., None],
    batch: Any,
    batch_idx: int,
    dataloader_idx: int,
    _: Any,
) -> None:
    load, _ = combine(batch, run.crew.layout.devices, run.notes)
    place = (name, run.trainer.global_step if run.trains else 0, dataloader_idx, batch_idx)
    step(run.take(load, place, dataloader_idx, watched=watched), batch_idx, dataloader_idx, None)
    stop_if_asked(run)
