"""Find options that cure a difference, by trying them.

Each change brings the run closer to stock Lightning's on one device. One that made both runs wrong alike, as
micro-batches do to a loss that compares samples, would make them agree and cure nothing.
"""

from collections.abc import Iterator

from lightning_dpx.diagnostics.comparison import Pair

# The values at which these options leave the run alone.
_HARMLESS: dict[str, object] = {
    "batch_size_is": "global",
    "batch_norm": "global",
    "grad_compression": None,
    "ddp_comm_hook": None,
    "micro_batch_size": None,
    "deal_batches": "auto",
}


def find_remedy(pair: Pair, advice: str | None) -> tuple[str, dict[str, object] | None]:
    """The remedy in words, and the options with which the runs agreed, if any. ``advice`` is for a change by hand."""
    failed = []
    for changes in _candidates(pair):
        spelled = ", ".join(f"{name}={value!r}" for name, value in changes.items()).replace("'", '"')
        tried = pair.with_options(f"to try {spelled}", changes)
        if tried.one.error == pair.one.error and tried.agrees():
            text = f"pass {spelled} (tried: the runs then agree)"
            if changes.get("view") == "global" and advice:
                text += f". To stay on slices (not tried): {advice}"
            return text, changes
        failed.append(spelled)
    text = f"{advice} (not tried)" if advice else "none was found"
    return f"{text}. Tried, and not enough: {'; '.join(failed)}" if failed else text, None


def _candidates(pair: Pair) -> Iterator[dict[str, object]]:
    """The changes that may help, the smallest first."""
    options = pair.fit.options
    resets = {name: value for name, value in _HARMLESS.items() if options.get(name, value) != value}
    if len(resets) > 1:
        yield from ({name: value} for name, value in resets.items())
    if resets:
        yield resets
    if pair.many.dealt:
        yield {**resets, "deal_batches": False}
    if options.get("view") == "global":
        if pair.failure is not None:
            yield {"view": "auto"}
    elif pair.many.view != "global" or pair.many.evaluation_view == "slice":
        resets = {**resets, "view": "global"}
        yield resets
    if pair.fit.strategy != "dpx_ddp":
        yield {**resets, "strategy": "dpx_ddp"}
