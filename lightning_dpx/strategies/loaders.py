"""The feeds of a run."""

from typing import TYPE_CHECKING, Any

from lightning_dpx.data.feed import Context, Feed
from lightning_dpx.data.routing import make_feed, own_batch_size

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


class Loaders:
    def __init__(self, run: "Run", *, opted_out: bool, tunes_workers: bool) -> None:
        self._run, self._opted_out, self._tunes_workers = run, opted_out, tunes_workers
        self.by_stage: dict[str, list[Feed]] = {}
        self._divided: int | None = None
        self._stage, self._stale = "train", False

    @property
    def training(self) -> list[Feed]:
        return self.by_stage.get("train", [])

    @property
    def global_batch(self) -> int | None:
        return self.training[0].global_batch if self.training else None

    def begin(self, stage: str) -> None:
        """The loaders that follow belong to ``stage``, and replace those that it had."""
        self._stage, self._stale = stage, True

    def make(self, loader: Any) -> Feed:
        run, stage = self._run, self._stage
        if self._stale:
            self._stale = False
            self.close(stage)
        feeds = self.by_stage.setdefault(stage, [])
        loader = loader.loader if isinstance(loader, Feed) else loader  # A CombinedLoader that is read again.
        context = Context(
            options=run.options,
            layout=run.crew.layout,
            group=run.group,
            seed=run.seeds.call,
            notes=run.notes,
            local_processes=run.crew.local_processes,
            on_gpu=run.crew.home.device.type == "cuda",
            tunes_workers=self._tunes_workers,
            measured_workers=self.training[0].workers if stage != "train" and self.training else None,
        )
        name = f"{stage} {len(feeds)}" if feeds else stage
        feeds.append(
            make_feed(loader, name, context, opted_out=self._opted_out, declared=self._declared(stage, loader))
        )
        return feeds[-1]

    def settle(self, stage: str, *, one_at_a_time: bool) -> None:
        """Call once a stage has all its loaders. Batches of loaders that are read side by side are never dealt."""
        run = self._run
        wanted = stage == "predict" or (stage != "train" and run.options.deal_batches)
        for feed in self.by_stage.get(stage, ()):
            feed.may_deal = wanted and one_at_a_time and run.crew.layout.devices > 1
            feed.say_if_devices_idle()

    def _declared(self, stage: str, loader: Any) -> int | None:
        """The batch size that the project declares, if its loaders have that size divided by the world size."""
        if stage != "train" and self.training:
            return self._divided
        trainer = self._run.trainer
        for holder in (trainer.datamodule, trainer.lightning_module):
            for size in (getattr(holder, "batch_size", None), getattr(holder, "hparams", {}).get("batch_size")):
                if isinstance(size, int) and size != own_batch_size(loader) == size // self._run.group.size:
                    self._divided = size
                    return size
        return None

    def close(self, stage: str | None = None) -> None:
        for feeds in self.by_stage.values() if stage is None else [self.by_stage.pop(stage, [])]:
            for feed in feeds:
                feed.close()
