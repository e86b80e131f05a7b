"""dpx_fsdp on GPUs, where collectives are only queued, and the next unit is gathered ahead."""

import pytest
import torch
from fsdp.runs import assert_cases_match, deep
from fsdp.test_same_run import HOOKS, MODELS
from fsdp.test_set_up import on_meta
from ranks import on_ranks
from torch.utils.data import DataLoader
from toys import assert_close, loader, trainer

from gpu.test_counts import Deep, steady_step


@pytest.mark.gpu
def test_sharded_models_match_one_gpu():
    cases = {name: MODELS[name] for name in ("tied weights", "checkpoints", "rank 0 reads a weight in the step")}
    cases["dealt"] = lambda: (deep()(), loader(8, 1))
    assert_cases_match(
        cases | {"norms": HOOKS["norms"]}, 2, max_epochs=1, gradient_clip_val=0.1, accumulate_grad_batches=2
    )


@pytest.mark.gpu
def test_a_model_from_the_meta_device_is_saved_resumed_and_predicts():
    def run(kind, devices, **how):
        def calls():
            fitted, model = trainer(kind, devices, {"seed": 0}, max_epochs=1 + len(how)), on_meta()()
            fitted.fit(model, loader(), **how)
            fitted.save_checkpoint(f"{kind}{len(how)}.ckpt")
            return model.state_dict(), fitted.predict(model, loader(3, 2))

        return on_ranks(calls, devices)[0]

    assert_close(run("fsdp", 2), run("ddp", 1))
    assert_close(run("fsdp", 2, ckpt_path="ddp0.ckpt"), run("ddp", 1, ckpt_path="fsdp0.ckpt"))


@pytest.mark.gpu
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    def spoil(self):
        if self.global_step == 1:
            self.head.weight.grad[2] = torch.inf

    def low_scale(self, stage):  # At the default, the sum of all rows overflows where a rank's does not.
        self.trainer.precision_plugin.scaler = torch.amp.GradScaler(init_scale=8)

    def single():
        optimizer = lambda self: torch.optim.SGD(self.parameters(), 0.02)  # noqa: E731
        rows = [(x.float(), y) for x, y, _ in loader(12).dataset]
        return deep(on_after_backward=spoil, configure_optimizers=optimizer, setup=low_scale)(), DataLoader(rows, 4)

    assert_cases_match({"": single}, 2, 1e-3, precision="16-mixed", max_epochs=1)


@pytest.mark.simulated
def test_the_host_waits_no_more_than_under_dpx_ddp_and_gathers_ahead():
    sharded, plain = (steady_step(kind, 2, Deep) for kind in ("fsdp", "ddp"))
    assert len(sharded.waits) <= len(plain.waits)
    order = "".join(
        {"allgather": "g", "_reduce_scatter_base": "r"}.get(call.operation, "") for call in sharded.collectives
    )
    assert order == "g" * 12 + "g" + "rg" * 9 + "rrr"  # The first layer needs no weight in its backward.
