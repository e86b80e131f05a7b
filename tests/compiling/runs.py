"""Compare compiled runs with the eager one of one device, and keep the graphs that the backend gets."""

import warnings

import lightning.pytorch as pl
import torch
from ranks import on_ranks
from toys import assert_same, report, trainer
from view.sharing import gathers

from lightning_dpx import DPXWarning


class Graphs:
    """A backend that notes its inputs' shapes, and how often its graphs run."""

    def __init__(self, name):
        self.backend = torch._dynamo.lookup_backend(name)
        self.shapes = []
        self.runs = 0

    def __call__(self, module, inputs):
        is_activation = lambda x: torch.is_tensor(x) and not isinstance(x, torch.nn.Parameter)  # noqa: E731
        self.shapes.append([tuple(n if type(n) is int else None for n in x.shape) for x in inputs if is_activation(x)])
        compiled = self.backend(module, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def fit(make, kind, devices, backend="aot_eager", options=None, ckpt_path=None, **settings):
    """`make(compile)` gives a model and its loaders. Without a backend, `compile` does nothing. Gives all reports."""

    def run():
        graphs = backend and Graphs(backend)
        pl.seed_everything(0, verbose=False)
        model, *loaders = make(lambda target, **how: torch.compile(target, backend=graphs, **how) if graphs else target)
        own = None if kind == "stock" else {"seed": 0, "view": "global", **(options or {})}
        fitted = trainer(kind, devices, own, **settings)
        with warnings.catch_warnings(record=True) as caught, gathers() as gathered:
            warnings.simplefilter("always")
            fitted.fit(model, *loaders, ckpt_path=ckpt_path)
        said = [str(each.message) for each in caught if issubclass(each.category, DPXWarning) or "hook" in str(each)]
        result = report(fitted, model) | {"warnings": said, "gathers": gathered}
        result["weights"] = {name.replace("_orig_mod.", ""): each for name, each in result["weights"].items()}
        return result | {"graphs": graphs and graphs.shapes, "runs": graphs and graphs.runs}

    return on_ranks(run, devices if kind == "ddp" else 1, timeout=120)


def assert_as_eager(make, *layouts, backend="aot_eager", **settings):
    """Returns the last layout's reports."""
    (expected,) = fit(make, "ddp", 1, None, **settings)
    for kind, devices in layouts or [("ddp", 2)]:
        runs = fit(make, kind, devices, backend, **settings)
        for run in runs:
            plan = run["plan"]
            assert (plan.view, plan.evaluation_view) == ("global", "global"), str(plan)
            assert run["runs"], "nothing has run compiled"
            assert_same(run, expected)
    return runs
