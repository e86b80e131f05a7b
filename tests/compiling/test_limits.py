"""What compiled code cannot do under the global view, and what it leaves alone."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from toys import loader, trainer
from view.sharing import Model

from compiling.runs import Graphs, assert_as_eager, fit
from compiling.test_same_run import classifying, mlp
from lightning_dpx import gather_batch
from lightning_dpx.compiling import dynamo
from lightning_dpx.view import rng
from lightning_dpx.view.rules.table import RULES, is_written_in_python


def around_logits(change):
    def make(compile):
        step = compile(lambda model, batch: F.cross_entropy(change(model.net(batch[0])), batch[1]))
        return Model(step, lambda: {"net": mlp()}), loader()

    return make


def reduced(logits):
    dist.all_reduce(total := logits.detach().sum())
    return logits * total


FOR_SLICES = {
    "compiled code calls the collective all_reduce": reduced,
    "compiled code calls get_rank": lambda logits: logits + dist.get_rank(),
    "compiled code uses cond": lambda logits: torch.cond(logits.sum() > 0, torch.sin, torch.cos, (logits,)),
}


@pytest.mark.parametrize("reason", FOR_SLICES)
def test_what_passes_the_rules_by_takes_slices(reason):
    run, _ = fit(around_logits(FOR_SLICES[reason]), "ddp", 2, "eager", {"view": "auto"}, max_epochs=1)
    assert run["plan"].view == "slice"
    assert reason in run["plan"].view_reason


def test_the_world_size_is_1_and_our_own_functions_run_between_graphs():
    assert_as_eager(around_logits(lambda x: gather_batch(x * dist.get_world_size()).data + x), backend="eager")


def test_without_dynamos_names_the_run_takes_slices_and_warns(monkeypatch):
    monkeypatch.setitem(dynamo.NAMES, "_dynamo.eval_frame", "_renamed")
    monkeypatch.setattr(dynamo, "_private", dynamo._private.__wrapped__)

    def make(compile):
        return Model(classifying, lambda: {"net": compile(mlp())}), loader()

    run, _ = fit(make, "ddp", 2, "eager", {"view": "auto"}, max_epochs=1)
    assert run["plan"].view == "slice"
    assert any("lacks torch._dynamo.eval_frame._renamed" in each for each in run["warnings"])


def test_this_torch_has_all_of_dynamos_names():
    assert dynamo.missing_names() == ()


def test_graphs_from_outside_a_step_are_kept_apart():
    def run():
        graphs = Graphs("eager")
        noise = torch.randn(32, 4, dtype=torch.float64)
        model = Model(lambda model, _: model.net(noise).mean(), lambda: {"net": torch.compile(mlp(), backend=graphs)})
        with torch.autocast("cpu", enabled=False):
            model.net(noise)
        trainer("ddp", 2, precision="32-true").fit(model, loader())
        return graphs.shapes, type(model.net(noise))

    assert on_ranks(run, 2)[0] == ([[(32, 4)], [(32, 4)]], torch.Tensor)


def test_each_function_that_dynamo_looks_inside_leads_to_rules():
    inlined = {
        function.__name__
        for function in filter(is_written_in_python, RULES)
        if torch._dynamo.trace_rules.lookup(function) is not torch._dynamo.variables.TorchInGraphFunctionVariable
    }
    assert inlined <= {"pad", "rms_norm"}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_draws_in_a_graph_are_the_eager_ones(dtype):
    torch.manual_seed(0)
    keys = [rng.draw_key() for _ in range(40)]
    torch.manual_seed(0)
    assert rng.draw_keys(40).tolist() == keys
    for first in (0, 7, 2**40):
        in_graph = rng.draw_in_graph(torch.tensor(keys[0]), torch.tensor(first), (3, 5), dtype)
        assert torch.equal(in_graph, rng.draw(keys[0], first, (3, 5), dtype, torch.device("cpu")))


def test_a_write_in_compiled_code_reaches_the_callers_tensor_and_its_views():
    def make(compile):
        @compile
        def scale(x):
            x.mul_(2)[:, 0] = 1
            return x.transpose(0, 1)

        def step(model, batch):
            x = model.net(batch[0])
            scale(x).add_(x.detach().T.square())
            return F.cross_entropy(x, batch[1])

        return Model(step, lambda: {"net": nn.Linear(4, 3)}), loader(6, 3)

    assert_as_eager(make)
