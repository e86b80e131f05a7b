"""Check that a model gives the one-device run under the global view, and that two ranks share its arithmetic."""

import math
import warnings
from contextlib import contextmanager
from unittest import mock

import lightning.pytorch as pl
import torch
from ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from toys import assert_same, report, trainer

from lightning_dpx import DPXWarning
from lightning_dpx.view.sliced import Sliced

MOST_SHARE = 0.6


class Model(pl.LightningModule):
    """`step(model, batch)` gives the loss. `make_parts()` gives modules by name, which become attributes."""

    def __init__(self, step, make_parts):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.seen = step, []
        for name, part in make_parts().items():
            setattr(self, name, part)
        self.double().train()

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05)


class Arithmetic(TorchDispatchMode):
    """Counts the floating-point operations of the kernels that this process runs."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


@contextmanager
def gathers():
    """List the size and the cause of each gather of a sliced tensor."""
    gather, found = Sliced.gathered, []

    def noted(x, doing, *args):
        if not x.view_.is_traced:
            found.append((x.numel(), doing))
        return gather(x, doing, *args)

    with mock.patch.object(Sliced, "gathered", noted):
        yield found


def run_cases(cases, kind, devices, **settings):
    """Fit each case, which makes a model and its loaders. Returns each rank's reports by name."""

    def one(make):
        fitted = trainer(kind, devices, {"seed": 0, "view": "auto"}, **{"max_epochs": 1, **settings})
        pl.seed_everything(0, verbose=False)
        model, *loaders = make()
        with warnings.catch_warnings(record=True) as caught, Arithmetic() as arithmetic, gathers() as gathered:
            warnings.simplefilter("always")
            fitted.fit(model, *loaders)
        said = [str(each.message) for each in caught if issubclass(each.category, DPXWarning)]
        return report(fitted, model) | {"warnings": said, "arithmetic": arithmetic.total, "gathers": gathered}

    return on_ranks(
        lambda: {name: one(make) for name, make in cases.items()}, devices if kind == "ddp" else 1, timeout=280
    )


def assert_shared(cases, others=(), most_share=MOST_SHARE, most_gathered=math.inf, **settings):
    """Two ranks give the one-device run and share its arithmetic. `others` are more pairs of a kind and a count.

    Returns the reports by name: those of one device, and then each rank's.
    """
    (one,) = run_cases(cases, "ddp", 1, **settings)
    wrong, every = [], [one]
    for kind, devices in (("ddp", 2), *others):
        for runs in run_cases(cases, kind, devices, **settings):
            every.append(runs)
            for name, run in runs.items():
                try:
                    plan = run["plan"]
                    assert plan.view == "global", plan.view_reason
                    assert plan.evaluation_view == "global", plan.evaluation_view_reason
                    assert_same(run, one[name])
                    share = run["arithmetic"] / one[name]["arithmetic"]
                    assert kind == "dp" or share <= most_share, f"a share of {share:.2f}"
                    large = {each for each in run["gathers"] if each[0] > most_gathered}
                    assert kind == "dp" or not large, f"gathers of {large}"
                except AssertionError as error:
                    wrong.append(f"{name}, on {devices} of {kind}: {str(error)[:600]}")
    assert not wrong, "\n".join(wrong)
    return every
