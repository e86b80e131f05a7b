"""Bucketed gradients on two gloo ranks become the sum of the ranks' corrected gradients."""

import os
from datetime import timedelta

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_dpx.parallel.reducer import BucketedGradients
from lightning_dpx.supervision import job
from lightning_dpx.sync.report import Correction


class Ranks:
    """Three scalar parameters, each in a bucket of its own. Arguments that are lists have an item for each rank."""

    def __init__(self, group, **options):
        self.group = group
        self.module = nn.ParameterList(torch.zeros(()) for _ in range(3))
        self.gradients = BucketedGradients(self.module, group, bucket_bytes=1, **options)

    def backward(self, slopes, factors=(1.0, 1.0), *, sync=True, counted=True):
        correction = Correction(factors[self.group.rank], counted)
        terms = zip(slopes[self.group.rank], self.module)
        self.gradients.begin(sync=sync)
        with self.gradients.overlapping(lambda: correction):
            sum(slope * parameter for slope, parameter in terms if slope is not None).backward()
        self.gradients.finish([correction])
        return self.read()

    def read(self):
        return [None if parameter.grad is None else parameter.grad.item() for parameter in self.module]


def on_two(function):
    """What both ranks return."""

    def go():
        cpu, timeout = torch.device("cpu"), timedelta(minutes=1)
        job.connect("gloo", int(os.environ["LOCAL_RANK"]), 2, cpu, timeout)
        group = job.new_group(go, cpu, timeout)
        result = function(group)
        group.barrier("the end")
        return result

    first, second = on_ranks(go, 2)
    assert first == second
    return first


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": torch.bfloat16}, {"hook": lambda bucket: allreduce_hook(None, bucket)}],
    ids=["plain", "compressed", "a hook"],
)
def test_ranks_are_weighed_and_unused_parameters_stay_without_a_gradient(options):
    def steps(group):
        ranks = Ranks(group, **options)
        results = []
        for _ in range(2):  # In the second, buckets leave during the backward.
            ranks.module.zero_grad()
            results.append(ranks.backward([[4, None, None], [8, 16, None]], [0.75, 0.25]))
        return results

    assert on_two(steps) == [[5, 4, None]] * 2


def test_the_nan_of_a_rank_without_weight_does_not_spread():
    assert on_two(lambda group: Ranks(group).backward([[1, 2, 3], [torch.nan] * 3], [1.0, 0.0])) == [1, 2, 3]


@pytest.mark.parametrize("syncs", [(False, False), (False, True), (True, False), (True, True)])
def test_gradients_accumulate_with_and_without_exchanges(syncs):
    def steps(group):
        ranks = Ranks(group)
        ranks.backward([[4, 4, None], [8, None, None]], [0.75, 0.25], sync=syncs[0])
        ranks.backward([[10, None, None], [20, None, 20]], [0.5, 0.5], sync=syncs[1])
        ranks.gradients.complete()
        return ranks.read()

    assert on_two(steps) == [20, 3, 10]


def test_a_skipped_batch_keeps_the_earlier_gradients():
    def steps(group):
        ranks = Ranks(group)
        ranks.backward([[1, None, None], [2, None, None]])
        return ranks.backward([[torch.nan] * 3] * 2, counted=False)

    assert on_two(steps) == [3, None, None]


def test_a_parameter_that_thaws_is_taken_in():
    def steps(group):
        ranks = Ranks(group)
        ranks.gradients.close()
        ranks.module[0].requires_grad_(False)
        ranks.gradients = BucketedGradients(ranks.module, group, bucket_bytes=1)
        frozen = ranks.backward([[1, 1, 1], [2, 2, 2]])
        ranks.module[0].requires_grad_()
        return frozen, ranks.backward([[1, 1, 1], [2, 2, 2]])

    assert on_two(steps) == ([None, 3, 3], [3, 6, 6])


def test_sparse_gradients_are_weighed_and_stay_sparse():
    def step(group):
        table = nn.Embedding(4, 1, sparse=True)
        gradients = BucketedGradients(table, group, bucket_bytes=1)
        gradients.begin(sync=True)
        table(torch.tensor([0, 1 + group.rank])).sum().backward()
        gradients.finish([Correction([0.75, 0.25][group.rank], True)])
        return table.weight.grad.is_sparse, table.weight.grad.to_dense().flatten().tolist()

    assert on_two(step) == (True, [1, 0.75, 0.25, 0])


def test_a_backward_of_the_users_own_is_noticed():
    def step(group):
        ranks = Ranks(group)
        ranks.backward([[1, 1, 1]] * 2)
        before = ranks.gradients.stray
        ranks.module[0].backward()
        return before, ranks.gradients.stray

    assert on_two(step) == (False, True)
