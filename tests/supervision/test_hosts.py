"""Where people run it: notebooks, Hydra's launchers, SLURM, and programs that only import it."""

import os
import threading
import time
from pathlib import Path

import nbclient
import nbformat
import pytest
from ranks import ROOT, outcomes, run_script
from toys import Net, loader, trainer

from lightning_dpx.supervision import rendezvous
from supervision.test_faults import slurm

NOTEBOOK = """
import lightning.pytorch as pl, lightning_dpx
from toys import QUIET, PlainSGD, assert_close, loader
---
def weights(strategy, devices):
    model, settings = PlainSGD(), {**QUIET, "enable_progress_bar": True, "enable_model_summary": True}
    trainer = pl.Trainer(strategy=strategy, devices=devices, max_epochs=2, **settings)
    # Before 2.6 the default is tqdm's bar, and Lightning's rich one fails with today's rich.
    assert type(trainer.progress_bar_callback).__name__ == "RichProgressBar" or pl.__version__ < "2.6"
    trainer.fit(model, loader(), loader())
    trainer.test(model, loader())
    return model.state_dict()
---
forked = weights("dpx_ddp_notebook", 2)
---
assert_close(weights("dpx_dp", 2), forked)
assert_close(weights("auto", 1), forked)
"""


def test_a_real_jupyter_kernel_with_rich(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, NOTEBOOK.split("---"))))
    nbclient.NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    assert "global batch 8 = 2 x 4" in str(notebook.cells[-1].outputs)


@pytest.mark.parametrize(
    ("launcher", "script", "key"),
    [
        (["joblib", "hydra.launcher.n_jobs=2"], "examples/hydra_app/train.py", "hardware.devices"),
        pytest.param(["submitit_local"], "tests/scripts/sweep.py", "devices", marks=pytest.mark.soak),
    ],
    ids=["joblib, config group", "submitit, plain name"],
)
@pytest.mark.slow
def test_each_job_of_a_launchers_sweep_trains_on_its_own_ranks(launcher, script, key):
    run_script(ROOT / script, "--multirun", f"hydra/launcher={launcher[0]}", *launcher[1:], f"{key}=2,1", fresh=True)
    (sweep,) = Path("multirun").glob("*/*")
    two, one = ([float(path.read_text()) for path in (sweep / str(job)).glob("slope-*")] for job in range(2))
    assert len(one) == 1
    assert two == pytest.approx(one * 2, abs=1e-9)


IMPORTS = """
import logging, sys
import {0}, {1}
logging.getLogger("{2}").setLevel(logging.ERROR)
{2}.Trainer(strategy="dpx_dp", accelerator="cpu", logger=False)
print(sorted({{"lightning.pytorch", "pytorch_lightning", "hydra"}} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    "modules",
    [
        ("lightning.pytorch", "lightning_dpx.demo", "lightning.pytorch"),
        ("lightning_dpx", "lightning.pytorch", "lightning.pytorch"),
        ("lightning_dpx", "pytorch_lightning", "pytorch_lightning"),
    ],
    ids=" ".join,
)
def test_the_import_leaves_lightnings_logger_as_it_is(modules):
    assert run_script("-W", "ignore", "-c", IMPORTS.format(*modules), fresh=True).strip() == str([modules[2]])


@pytest.mark.parametrize(("started", "missing"), [([0], "rank 1, 2"), ([0, 2], "rank 1")])
def test_ranks_that_slurm_promised_and_never_started_are_named(monkeypatch, capfd, started, missing):
    def go():
        threading.Thread(target=trainer("ddp", 1, num_nodes=3).fit, args=(Net(), loader()), daemon=True).start()
        time.sleep(4)
        os._exit(0)

    assert rendezvous.PATIENCE <= 45
    monkeypatch.setattr(rendezvous, "PATIENCE", 2)
    outcomes(go, len(started), environment=lambda index: slurm(started[index], tasks=3))
    said = capfd.readouterr().err
    assert said.count(f"and {missing} has not come") == 1 and "srun" in said
