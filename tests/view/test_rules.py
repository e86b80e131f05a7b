"""Each rule gives the values and gradients of the unsliced call."""

import pytest
import torch
from ranks import on_ranks

from lightning_dpx import DPXError
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import Notes
from lightning_dpx.view.batch import from_unsliced
from lightning_dpx.view.rules.table import RULES
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View
from view import operators


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_operator_on_a_seeded_part_of_torchs_samples():
    (found,) = on_ranks(lambda: operators.check(cases_each=3), timeout=580)
    assert found.failures == []
    assert len(found.with_rules) > 200
    assert found.compared > 10 * found.skipped


def test_the_operator_check_finds_wrong_values_and_gradients():
    def with_wrong_rules():
        RULES[torch.cumsum] = lambda func, x, *args, **kwargs: x.like(func(x.local, *args, **kwargs))
        RULES[torch.sin] = lambda func, x: x.like(x.local.sin().detach() + x.local - x.local.detach())
        return operators.check(names=["cumsum", "sin", "cos"]).failures

    assert {failure.split()[0] for failure in on_ranks(with_wrong_rules)[0]} == {"cumsum", "sin"}


def sliced(whole, sizes=None, rank=0):
    """As one rank sees it. Without others, only what is local works."""
    view = View(Rank(SoloGroup(), torch.device("cpu"), None), Notes(speaks=False))
    view.rows_of = lambda _: Rows(sizes or [len(whole)], rank)
    return from_unsliced(whole, [len(whole)], view)


@pytest.mark.parametrize(
    ("change", "shape", "own"),
    [
        (lambda x: x, (5, 4, 6), (2, 4, 6)),
        (lambda x: x.transpose(0, 1).reshape(-1, 6), (20, 6), (8, 6)),
        (lambda x: x.view(5, 4, 2, 3).permute(0, 2, 1, 3).flatten(0, 1), (10, 4, 3), (4, 4, 3)),
        (lambda x: torch.cat([x, x]).chunk(2)[1][:, 0], (5, 6), (2, 6)),
        (lambda x: x.tensor_split([1], dim=1)[1], (5, 3, 6), (2, 3, 6)),
        (lambda x: torch.nn.functional.fold(x, (3, 4), 2), (5, 1, 3, 4), (2, 1, 3, 4)),
        (lambda x: torch.view_as_real(torch.view_as_complex(x.view(5, 4, 3, 2)) * 1j), (5, 4, 3, 2), (2, 4, 3, 2)),
        (lambda x: torch.einsum("btc,bsc->tbs", x, x).softmax(-1).sum(0), (5, 4), (2, 4)),
        (lambda x: torch.nn.MultiheadAttention(6, 2, 0.1, batch_first=True)(x, x, x)[0], (5, 4, 6), (2, 4, 6)),
        (lambda x: torch.nn.LSTM(6, 3, 2, batch_first=True, dropout=0.5)(x)[1][0], (2, 5, 3), (2, 2, 3)),
    ],
)
def test_a_rank_holds_only_its_rows(change, shape, own):
    result = change(sliced(torch.randn(5, 4, 6), [3, 2], rank=1))
    assert (type(result), result.shape, result.local.shape) == (Sliced, shape, own)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_view_across_the_batch_passes_its_writes_on_and_never_goes_stale(mode):
    with mode():
        x = sliced(torch.zeros(3, 2))
        first = x[0]
        with pytest.raises(DPXError, match="still in use"):
            x.add_(1)
        first.add_(1)
        assert (x * 2).tolist() == [[2, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_outlives_its_view_is_a_plain_tensor(mode):
    with mode():
        kept = sliced(torch.arange(3.0)) * 2
        kept.view_.gather_live_tensors("the test")
        kept.view_.close()
    assert (type(kept), kept.tolist()) == (torch.Tensor, [0, 2, 4])


def test_an_error_of_a_rule_has_the_global_shapes():
    with pytest.raises(RuntimeError, match="5x4 and 3x2"):
        torch.nn.Linear(3, 2)(sliced(torch.ones(5, 4), [3, 2]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.ones(5, 1, 4).baddbmm(batch2=x.mT, batch1=x, alpha=2, beta=3),
        lambda x: torch.bmm(x, mat2=x.mT),
        lambda x: torch.matmul(other=torch.eye(6).flip(0), input=x),
        lambda x: torch.nn.functional.linear(input=x, weight=torch.ones(2, 6)),
        lambda x: torch.nn.functional.conv1d(input=x, weight=torch.ones(2, 4, 3), padding=1),
        lambda x: torch.sum(input=x, dim=1),
        lambda x: torch.transpose(input=x, dim0=1, dim1=2),
    ],
)
def test_tensors_that_are_given_by_name_stay_on_their_rows(call):
    whole = torch.arange(120.0).view(5, 4, 6)
    x = sliced(whole, [3, 2], rank=1)
    x.view_.aliases.copy_for = None  # Nothing may be gathered.
    for _ in range(2):  # By the rule, and by its replay.
        assert torch.equal(call(x).local, call(whole)[3:])
