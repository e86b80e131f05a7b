"""Packed sums and exchanges over real processes, in one trip and in several."""

import math
import os
from dataclasses import astuple
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_all_fail, on_ranks, outcomes
from toys import assert_matches_stock, attempt, loader

from lightning_dpx.comm import butterfly, control
from lightning_dpx.comm.packed_sums import PackedSums
from lightning_dpx.supervision import job


@pytest.mark.parametrize(
    ("ranks", "teams"), [(2, [2]), (16, [16]), (24, [12, 2]), (1024, [16, 16, 4]), (8 * 127, [8, 127])]
)
def test_team_sizes(ranks, teams):
    assert butterfly.team_sizes(ranks) == teams


@pytest.fixture(params=[16, 2], ids=["one trip", "two trips"])
def _teams(request, monkeypatch):
    monkeypatch.setattr(butterfly, "LARGEST_TEAM", request.param)


def among_four(function):
    def go():
        cpu, timeout = torch.device("cpu"), timedelta(minutes=1)
        job.connect("gloo", int(os.environ["LOCAL_RANK"]), 4, cpu, timeout)
        group = job.new_group(go, cpu, timeout)
        try:
            return function(group)
        finally:
            group.barrier("the end")

    return go


def tallied(group, entries, extras=()):
    """The merged entries, the extras, and the frames that it took."""
    packed, before = PackedSums(), group.exchanges
    for key, (sums, maxima) in entries.items():
        packed.add(key, sums, maxima)
    packed.extras += extras
    total = group.start_reduction("a step", packed)()
    return {key: astuple(entry) for key, entry in total.entries.items()}, total.extras, group.exchanges - before


@pytest.mark.usefixtures("_teams")
def test_packed_sums_take_one_frame_until_their_keys_change():
    def steps(group):
        rank = group.rank
        usual = {"x": ([rank, 0.5], [-rank])}
        rare = {"wide": ([1] * 300, [rank])} if rank == 2 else {}
        return [
            tallied(group, *step) for step in ([usual], [usual], [usual | rare], [rare], [usual, [rank][: rank % 2]])
        ]

    x, wide = {"x": (4, [6, 2], [0])}, {"wide": (1, [1] * 300, [2])}
    expected = [(x, [], 3), (x, [], 1), (x | wide, [], 3), (wide, [], 1), (x, [1, 3], 2)]
    assert on_ranks(among_four(steps), 4) == [expected] * 4


def test_keys_that_keep_changing_do_not_pile_up(monkeypatch):
    def steps(group):
        results = [tallied(group, {step: ([1], []), "kept": ([math.inf], [])})[0] for step in range(100)]
        return results[-1], len(group._layouts["a step"])

    monkeypatch.setattr(control, "_MOST_KEYS", 8)
    for last, keys in on_ranks(among_four(steps), 4):
        assert last == {99: (4, [4], []), "kept": (4, [math.inf], [])}
        assert keys <= 9


@pytest.mark.usefixtures("_teams")
@pytest.mark.parametrize("length", [1, 10**5])
def test_values_of_any_length(length):
    def values(group):
        own = str(group.rank) * length
        return (
            group.exchange("own", own),
            group.exchange("alike", "a" * length),
            group.broadcast("from 2", own, 2),
            group.gather_to_first("to 0", own),
        )

    everyone = [str(rank) * length for rank in range(4)]
    expected = [(everyone, ["a" * length] * 4, "2" * length, [] if rank else everyone) for rank in range(4)]
    assert on_ranks(among_four(values), 4) == expected


@pytest.mark.usefixtures("_teams")
def test_packed_sums_against_a_barrier_are_an_error_on_all():
    def apart(group):
        tallied(group, {"x": ([1], [])})
        group.barrier("a barrier") if group.rank == 3 else tallied(group, {"x": ([1], [])})

    assert_all_fail(outcomes(among_four(apart), 4), "rank 0, 1, 2: a step; rank 3: a barrier")


def test_a_run_in_two_trips_is_the_same_and_names_a_failed_rank(monkeypatch):
    monkeypatch.setattr(butterfly, "LARGEST_TEAM", 2)
    assert_matches_stock("ddp", 4, data=lambda: loader(15, 6), val=lambda: loader(7, 4))
    failing = {"view": "slice", "loss_weight": lambda batch: 1 / (int(batch[2][0]) != 14)}
    *others, own = attempt("ddp", 4, options=failing)
    assert_all_fail(others, "rank 3 failed at step 1: ZeroDivisionError")
    assert_all_fail([own], "ZeroDivisionError")


def test_tensors_of_types_that_gloo_lacks_are_gathered_and_added_up():
    def own(rank, dtype, length):
        return ((torch.arange(length) + rank) % 5).to(dtype)

    def collectives(group):
        for length in (0, 3, 2**17):
            for dtype in (torch.int16, torch.uint16, torch.uint32, torch.bool, torch.float8_e4m3fn, torch.complex64):
                expected = torch.stack([own(rank, dtype, length) for rank in range(4)])
                torch.testing.assert_close(group.all_gather("", own(group.rank, dtype, length)), expected)
            for dtype in (torch.int16, torch.bool, torch.complex64):
                expected = sum((own(rank, dtype, length) for rank in range(1, 4)), own(0, dtype, length))
                torch.testing.assert_close(group.start_all_reduce("", own(group.rank, dtype, length))(), expected)
        stacked = torch.stack([own(rank, torch.complex64, 2**17) * 1j for rank in range(4)]).conj()
        torch.testing.assert_close(group.reduce_scatter("", stacked), 4 * stacked[group.rank])

    on_ranks(among_four(collectives), 4)


def test_a_collectives_own_error_is_not_taken_for_a_death():
    def refused(group):
        with pytest.raises(RuntimeError, match="Invalid scalar type") as caught:
            group.wait(dist.all_reduce(torch.ones(3, dtype=torch.int16), async_op=True), "a sum")
        return type(caught.value), group.broken

    assert on_ranks(among_four(refused), 4) == [(RuntimeError, False)] * 4
