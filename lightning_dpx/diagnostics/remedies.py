"""Find options that cure a difference, by trying them.

Each change brings the run closer to stock Lightning's on one device. One that made both runs wrong alike, as
micro-batches do to a loss that compares samples, would pass the trial and cure nothing.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lightning_dpx.diagnostics.causes import Cause
from lightning_dpx.diagnostics.pairs import Pair
from lightning_dpx.diagnostics.trial import Trial

# The values at which these options leave the run alone.
_HARMLESS: dict[str, object] = {
    "batch_size_is": "global",
    "batch_norm": "global",
    "grad_compression": None,
    "ddp_comm_hook": None,
    "micro_batch_size": None,
    "deal_batches": False,
}


class Remedy(NamedTuple):
    text: str | None
    options: dict[str, object] | None = None  # With which the runs agreed.


def find_remedy(pair: Pair, cause: Cause) -> Remedy:
    failed = []
    for changes in _candidates(pair):
        tried = pair.with_options(f"to try {spelled(changes)}", changes)
        if tried.one.error == pair.one.error and tried.agrees():
            text = f"pass {spelled(changes)} (tried: the runs then agree)"
            if changes.get("view") == "global" and cause.advice:
                text += f". To stay on slices (not tried): {cause.advice}"
            return Remedy(text, changes)
        failed.append(spelled(changes))
    sentences = [f"{cause.advice} (not tried)" if cause.advice else "none was found"]
    if failed:
        sentences.append(f"Tried, and not enough: {'; '.join(failed)}")
    return Remedy(". ".join(sentences))


def _candidates(pair: Pair) -> Iterator[dict[str, object]]:
    """The smallest change first."""
    resets = _resets(pair.trial)
    if len(resets) > 1:
        yield from ({name: value} for name, value in resets.items())
    if resets:
        yield resets
    if pair.trial.options.get("view") == "global":
        if pair.failure is not None:
            yield {"view": "auto"}
    elif pair.many.view != "global" or pair.many.evaluation_view == "slice":
        resets = {**resets, "view": "global"}
        yield resets
    if pair.trial.strategy == "dpx_dp":
        yield {**resets, "strategy": "dpx_ddp"}


def _resets(trial: Trial) -> dict[str, object]:
    return {name: value for name, value in _HARMLESS.items() if trial.options.get(name, value) != value}


def spelled(options: Mapping[str, object]) -> str:
    pairs = (f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}" for name, value in options.items())
    return ", ".join(pairs)
