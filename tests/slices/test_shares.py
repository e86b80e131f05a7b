"""Loss weights, step reports and log reduction, on values worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from lightning_dpx import DPXError, DPXWarning
from lightning_dpx.comm.group import Group
from lightning_dpx.comm.packed_sums import PackedSums
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import Notes
from lightning_dpx.slices.denominator import Term, read_terms
from lightning_dpx.slices.report import SliceReport
from lightning_dpx.slices.shares import Weigher, pack_losses
from lightning_dpx.sync.logs import Log, LogKey
from lightning_dpx.sync.report import Correction, MicroBatchReport


def packed(reports):
    """Of one micro-batch on each rank."""
    total = PackedSums()
    for rank, report in enumerate(reports):
        pack_losses(total, [report], rank)
    return total


def weigh(total):
    return Weigher(Notes(speaks=True))(total, step=0)


def rank_report(rows, loss=None, terms=(), logs=()):
    return MicroBatchReport(rows, loss, list(terms), list(logs))


@pytest.mark.parametrize(
    ("loss", "source", "denominator"),
    [
        (lambda x: x.square().mean(), "size", 6),
        (lambda x: F.cross_entropy(x, torch.tensor([0, -100, 1])), "count", 2),
        (lambda x: F.cross_entropy(x, torch.tensor([0, 1, 1]), torch.tensor([1.0, 3.0])), "count", 7),
        (lambda x: (x[:, 0] * torch.tensor([1, 0, 1])).sum() / torch.tensor(2), "count", 2),
        (lambda x: (x + torch.tensor([0, math.nan])).nanmean(), "count", 3),
        (lambda x: 0.5 * x.sum() / 3, "size", 3),
        (lambda x: x.sum(), "unknown", 3),
    ],
)
def test_the_denominator_of_a_loss_over_3_rows_of_2(loss, source, denominator):
    (term,) = read_terms(loss(torch.ones(3, 2, requires_grad=True).tanh()), rows=3)
    assert (term.source, float(term.denominator)) == (source, denominator)


@pytest.mark.parametrize(
    ("reports", "shares", "loss"),
    [
        ([(2, 1.0, [("count", 1)]), (2, 5.0, [("count", 3)])], [0.25, 0.75], 4.0),
        ([(2, 1.0, [("sum", 1)]), (1, 5.0, [("sum", 1)])], [1.0, 1.0], 6.0),
        ([(2, math.nan, [("count", 0)]), (2, 5.0, [("count", 3)])], [0.0, 1.0], 5.0),
        ([(3, 2.0, [("size", 6)]), (0, 9.0)], [1.0, 0.0], 2.0),
        ([(3, None), (1, 9.0, [("rows", 1)])], [0.0, 1.0], 9.0),
        ([(3, None), (1, None)], [0.0, 0.0], None),
    ],
    ids=["tokens", "summed", "no label", "a stand-in", "one returns None", "all return None"],
)
def test_shares(reports, shares, loss):
    reports = [rank_report(*report) for report in reports]
    result = weigh(packed(reports))
    assert (list(map(result.of, reports)), result.loss, result.nonfinite) == (shares, loss, 0)


def test_terms_out_of_proportion_are_said():
    with pytest.warns(DPXWarning, match="different denominators"):
        weigh(packed([rank_report(2, 1.0, [("count", count), ("size", 2)]) for count in (1, 3)]))


def test_a_negative_weight_is_refused():
    with pytest.raises(DPXError, match="not negative"):
        weigh(packed([rank_report(2, 1.0, [("given", -1)])]))


class OneOfTwo(Group):
    """Both ranks write to one list."""

    size = 2

    def __init__(self, rank, said):
        self.rank, self.said = rank, said

    def start(self, tag, value=None):
        self.said.insert(self.rank, value)
        return lambda: self.said


def step_report(other, size, **options):
    """Rank 0's. Rank 1 has sent `other`."""
    said = []
    first, second = (Rank(OneOfTwo(rank, said), torch.device("cpu"), torch.nn.Identity()) for rank in (0, 1))
    theirs = SliceReport(second, size, weigh)
    theirs.add(other._replace(loss=None if other.loss is None else torch.tensor(other.loss)))
    theirs.send("the end")
    return first, SliceReport(first, size, weigh, **options)


def reduced_logs(first, second):
    _, report = step_report(second, first.rows + second.rows)
    report.add(first._replace(loss=None if first.loss is None else torch.tensor(first.loss)))
    report.send("the end")
    return report.outcome().logs()


def test_the_backward_runs_on_a_guess_that_is_corrected_afterwards():
    _, report = step_report(rank_report(2, 5.0, [("count", 3)]), size=4)
    report.add(MicroBatchReport(2, torch.tensor(1.0), [Term("count", torch.tensor(1))]))
    report.send("the end")
    assert report.scale_of_latest(is_last=True) == 2 / 4
    assert report.correction() == Correction(factor=(1 / 4) / (2 / 4), counted=True)


def test_micro_batches_stay_in_proportion_to_their_weights():
    _, report = step_report(rank_report(4, 1.0, [("count", 4)]), size=8)
    scales = []
    for count in (1.0, 3.0):
        report.add(MicroBatchReport(2, torch.tensor(1.0), [Term("count", count)]))
        scales.append(report.scale_of_latest(is_last=count == 3))
    report.send("the end")
    assert scales == [2 / 8, 6 / 8]
    assert report.correction().factor == 0.5


def test_a_coupled_forward_takes_its_true_share_first():
    rank, report = step_report(rank_report(2, 5.0, [("count", 3)]), size=4)
    rank.forward.coupled = True
    report.add(MicroBatchReport(2, torch.tensor(1.0), [Term("count", 1.0)]))
    report.send("the end")
    assert (report.scale_of_latest(is_last=True), report.correction()) == (0.25, Correction(1.0, True))


def test_another_ranks_nan_skips_the_step():
    _, report = step_report(rank_report(2, math.nan, [("rows", 2)]), size=4, skips_nonfinite=True)
    report.add(MicroBatchReport(2, torch.tensor(1.0), [Term("rows", 2)]))
    report.send("the end")
    assert report.loss is None and not report.correction().counted


def log(value, reduction="mean", batch_size=None, name="x"):
    key = LogKey(True, "training_step", name, None, False, True, True, False, reduction, True, None)
    return Log(key, value, batch_size, False, None)


@pytest.mark.parametrize(
    ("first", "second", "value", "size"),
    [
        (log(4.5), log(0.0), 3.0, 3),
        (log(4.5, batch_size=2), log(0.0, batch_size=7), 1.0, 9),
        (log(9.0, "sum"), log(1.0, "sum"), 10.0, 3),
        (log(9.0, "min"), log(1.0, "min"), 1.0, 3),
        (log(9.0, "max"), log(1.0, "max"), 9.0, 3),
    ],
)
def test_a_value_logged_on_2_rows_and_on_1(first, second, value, size):
    (reduced,) = reduced_logs(rank_report(2, logs=[first]), rank_report(1, logs=[second]))
    assert (reduced.value, reduced.batch_size) == (value, size)


def test_the_logged_loss_goes_by_its_weights_and_other_values_by_rows():
    reports = [
        rank_report(2, 1.0, [("count", 1)], [log(1.0, name="loss"), log(2.0)]),
        rank_report(2, 5.0, [("count", 3)], [log(6.0), log(5.0, name="loss"), log(7.0, name="alone")]),
    ]
    reduced = reduced_logs(*reports)
    assert [(each.key.name, each.value) for each in reduced] == [("loss", 4.0), ("x", 4.0), ("alone", 7.0)]
