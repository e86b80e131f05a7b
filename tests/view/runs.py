"""Many short runs in one set of processes, which saves their start."""

import traceback
import warnings

import lightning.pytorch as pl
from ranks import on_ranks
from toys import assert_same, report, trainer

from lightning_dpx import DPXWarning

GLOBAL = {"view": "global", "seed": 0}


def run_all(kind, devices, cases, **settings):
    """Each of ``cases`` makes a model and its loaders. A run that fails gives its traceback."""

    def one(make):
        pl.seed_everything(0, verbose=False)
        fitted = trainer(kind, devices, {"seed": 0, "view": "auto"}, **settings)
        model, *loaders = make()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                fitted.fit(model, *loaders)
            except Exception:
                return traceback.format_exc()
        return report(fitted, model) | {
            "warnings": [str(each.message) for each in caught if each.category is DPXWarning]
        }

    return on_ranks(
        lambda: {name: one(make) for name, make in cases.items()},
        devices if kind in ("ddp", "fsdp") else 1,
        timeout=280,
    )


def assert_all_match(by_rank, reference):
    wrong = {}
    for name, expected in reference[0].items():
        try:
            for run in (expected, *(runs[name] for runs in by_rank)):
                assert isinstance(run, dict), run
                assert_same(run, expected)
                assert run["warnings"] == [], run["warnings"]
                assert run["plan"] is None or run["plan"].view == "global", run["plan"].view_reason
        except AssertionError as error:
            wrong[name] = str(error)[-900:]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
