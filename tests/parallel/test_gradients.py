"""In one process, the first copy of each parameter collects the corrected gradients of all copies."""

import torch
from torch import nn

from lightning_dpx.parallel.gradients import LocalGradients
from lightning_dpx.sync.report import Correction


def after_backward(slopes, corrections, held=None, discarded=None):
    """The gradients of one parameter's copies. A slope of None leaves its copy unused."""
    copies = [nn.Parameter(torch.zeros(())) for _ in slopes]
    copies[0].grad = None if held is None else torch.tensor(held)
    gradients = LocalGradients(lambda: [copies])
    gradients.begin(sync=True)
    if discarded is not None:
        (discarded * sum(copies)).backward()
        gradients.discard()
    for copy, slope in zip(copies, slopes):
        if slope is not None:
            (slope * copy).backward()
    gradients.finish([Correction(*each) for each in corrections])
    return [None if copy.grad is None else copy.grad.item() for copy in copies]


def test_each_copy_has_its_own_factor():
    assert after_backward([4, 8], [(0.5, True), (0.25, True)]) == [4, None]


def test_an_accumulated_gradient_is_not_corrected_again():
    assert after_backward([4, 8], [(0.5, True), (0.25, True)], held=100.0) == [104, None]


def test_a_factor_of_zero_wipes_out_nan():
    assert after_backward([torch.nan, 8, torch.nan], [(0.0, True), (1.0, True), (0.0, True)]) == [8, None, None]


def test_a_parameter_that_only_a_replica_used_gets_its_gradient():
    assert after_backward([None, 8], [(1.0, True), (0.5, True)]) == [4, None]


def test_a_skipped_batch_leaves_no_gradient():
    assert after_backward([4, 8], [(1.0, False), (1.0, False)]) == [None, None]


def test_discarding_drops_only_the_fresh_gradients():
    assert after_backward([4, 8], [(1.0, True), (1.0, True)], held=100.0, discarded=1000) == [112, None]
