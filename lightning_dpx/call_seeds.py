"""The seeds of successive Trainer calls.

The first call after the user has seeded uses that seed. Later calls use seeds derived from it, so that an ensemble's
members and Monte Carlo passes differ. Each call ends by seeding the global generators, and while torch still reports
that seed, nobody has seeded since.
"""

import os
from dataclasses import dataclass, field

import torch

from lightning_dpx.seeding import derive_seed, draw_seed, seed_all, seed_like_lightning


@dataclass(frozen=True, kw_only=True)
class Seeds:
    """The seeds of one Trainer call."""

    base: int  # For `setup`, so that fit and test split the data alike.
    call: int  # For the order and the draws of this call.
    after: int  # For the user's own draws, until the next call.


@dataclass(frozen=True, kw_only=True)
class Call:
    """The facts about a Trainer call that its seeds follow from, unless a checkpoint brings its own."""

    base: int
    number: int  # Earlier calls with this base seed.
    number_in_process: int  # Earlier calls of any strategy, since the user last seeded.
    manual_seed: int | None  # What torch alone was seeded with, if that is new.

    def seeds(self, saved_base: int | None = None, saved_call: int | None = None) -> Seeds:
        base = self.base if saved_base is None else saved_base
        if saved_call is not None:
            call = saved_call
        elif self.number == 0 and self.manual_seed is None:
            call = base
        else:
            call = derive_seed(base, "call", self.number, str(self.manual_seed))
        return Seeds(base=base, call=call, after=derive_seed(call, "after the call", self.number_in_process))


@dataclass
class History:
    """The calls of one strategy or, for the seed of ``seed_everything``, of the process."""

    calls: int = 0
    latest: Seeds | None = None
    first_torch_seed: dict[int, int] = field(default_factory=dict)  # By base seed.


_process = History()
_users_torch_seed = 0


def begin_call(option: int | None, own: History) -> Call:
    """Describe a new call. Its base seed is the option, ``seed_everything``'s, the last call's, or else drawn."""
    global _users_torch_seed
    if _process.latest is None or torch.initial_seed() != _process.latest.after:
        _users_torch_seed = torch.initial_seed()
        _process.calls = 0

    history = own
    if option is not None:
        base = option
    elif "PL_GLOBAL_SEED" in os.environ:
        base = int(os.environ["PL_GLOBAL_SEED"])
        history = _process
    elif own.latest is not None:
        base = own.latest.base
    else:
        base = draw_seed()

    first = history.first_torch_seed.setdefault(base, _users_torch_seed)
    manual_seed = None if _users_torch_seed in (base, first) else _users_torch_seed
    number = min(history.calls, _process.calls)
    return Call(base=base, number=number, number_in_process=_process.calls, manual_seed=manual_seed)


def end_call(seeds: Seeds, own: History) -> None:
    for history in (own, _process):
        history.calls += 1
        history.latest = seeds
    seed_like_lightning(seeds.after)


@dataclass(frozen=True)
class HookSeeder:
    """A seeder of the global generators for the code between steps, alike on all ranks."""

    seeds: Seeds
    device: torch.device

    def seed(self, *place: int | str) -> None:
        seed_all(derive_seed(self.seeds.call, *place), self.device)

    def seed_for_setup(self) -> None:
        """Seed exactly as ``seed_everything`` would."""
        seed_like_lightning(self.seeds.base)

    def seed_after_setup(self) -> None:
        """Seed ``configure_model`` and the start hooks anew for each call. The first call goes on from ``setup``."""
        if self.seeds.call != self.seeds.base:
            self.seed("after setup")
