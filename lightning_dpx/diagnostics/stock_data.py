"""Check the data of the one-device run against stock Lightning's, which shows a fault that all device counts share.

Shuffling and augmentation draw other numbers under the strategy, so batches need not be equal. A trait of the data
counts against the strategy only if no seed changes it there, and no seed gives it under stock Lightning.
"""

from dataclasses import replace

from lightning_dpx.diagnostics.observations import Recording
from lightning_dpx.diagnostics.recording import record
from lightning_dpx.diagnostics.short_fit import STOCK, ShortFit

_SEEDS = 6  # A fair coin would blame the strategy once in 2,048 times.


def _traits(recording: Recording, compared: dict[str, list[int]], lengths: dict[str, int]) -> dict[str, object]:
    """The traits of the compared batches of each loader, each under the complaint to make if it differs."""
    traits: dict[str, object] = {}
    for name, numbers in compared.items():
        own = recording.passes.get(name)
        if own is None or not own.batches.keys() >= set(numbers):
            continue
        batches = [own.batches[number] for number in numbers]
        rows = sorted(row for batch in batches for row in batch.rows)
        # A stream whose end was not reached has an unknown length, unless it has passed the other run's.
        length = f"at least {own.reached}" if own.reached > lengths.get(name, own.reached) else None
        found = {
            "has {} batches, and {} under stock Lightning": length if own.length is None else own.length,
            "gives batches of {} samples, and of {} under stock Lightning": [len(batch.rows) for batch in batches],
            "gives {} different samples where stock Lightning gets {}": len(set(rows)),
            "gives other samples in an epoch than under stock Lightning": rows if len(batches) == own.length else None,
            "gives other batches than under stock Lightning": [batch.content for batch in batches],
        }
        traits |= {f"the {name} loader {complaint}": value for complaint, value in found.items() if value is not None}
    return traits


def check_data(fit: ShortFit, one: Recording) -> tuple[str | None, str | None]:
    """How the data differs from stock Lightning's, if it does; and the error, if stock Lightning fails."""
    fit = replace(fit, devices=1, purpose="to check the data")
    if fit.options.get("micro_batch_size") is not None:  # Each is collated alone, which stock has no match for.
        fit = fit.with_options(micro_batch_size=None)
        one = record(fit)
    stock = record(replace(fit, strategy=STOCK))
    if stock.error not in (None, one.error):
        return None, stock.error

    loaders = [name for name in one.passes if name in stock.passes]
    compared = {name: sorted(one.passes[name].batches.keys() & stock.passes[name].batches.keys()) for name in loaders}
    lengths = {name: own.length for run in (one, stock) for name, own in run.passes.items() if own.length}
    ours, theirs = (_traits(run, compared, lengths) for run in (one, stock))
    suspects = [trait for trait, value in ours.items() if theirs.get(trait, value) != value]
    for strategy in (fit.strategy, STOCK):
        for offset in range(1, _SEEDS):
            if not suspects:
                break
            seed = (fit.options["seed"] + offset) % 2**32
            again = _traits(record(fit.with_options(strategy=strategy, seed=seed)), compared, lengths)
            must_match = strategy != STOCK
            suspects = [trait for trait in suspects if (again.get(trait) == ours[trait]) == must_match]
    return next((trait.format(ours[trait], theirs[trait]) for trait in suspects), None), None
