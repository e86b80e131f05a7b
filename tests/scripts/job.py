"""A restartable job with a fault on demand: job.py STRATEGY DEVICES [FAULT RANK]. It writes result.pt."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import QUIET, Augmented, Net

import lightning_dpx

STRATEGY, DEVICES, FAULT, RANK = [*sys.argv[1:], "", -1][:4]
EPOCHS, NODES = int(os.environ.get("EPOCHS", 3)), int(os.environ.get("NODES", 1))


def stuck_in_user_code():
    time.sleep(600)


class Faulty(Net):
    def on_train_batch_start(self, *_):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if self.global_step != 5 or self.global_rank != int(RANK) or Path("faulted").exists():
            return
        Path("faulted").touch()
        if FAULT == "raise":
            raise ValueError("a bad sample")
        if FAULT == "stick":
            stuck_in_user_code()
        if FAULT == "term all":
            os.killpg(0, signal.SIGTERM)
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "term": signal.SIGTERM}[FAULT])


if __name__ == "__main__":
    pl.seed_everything(0)
    model = Faulty(nn.BatchNorm1d(6))
    settings = {**QUIET, "enable_checkpointing": True, "max_epochs": EPOCHS, "num_nodes": NODES}
    saver = pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=2)
    timeout = os.environ.get("STALL_TIMEOUT")
    strategy = lightning_dpx.DPXDDPStrategy(stall_timeout=float(timeout)) if timeout else STRATEGY
    trainer = pl.Trainer(strategy=strategy, devices=int(DEVICES), callbacks=[saver], **settings)
    data = DataLoader(Augmented(19), batch_size=5, shuffle=True, num_workers=1, persistent_workers="spawn" in STRATEGY)
    trainer.fit(model, data, ckpt_path=lightning_dpx.latest_checkpoint("saved"))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "result.pt")
