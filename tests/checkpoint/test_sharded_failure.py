"""A sharded optimizer sends its new weights after the step, so a failure may leave some shards old or spoiled."""

from lightning.pytorch.callbacks import ModelCheckpoint
from toys import Net, attempt, require


def test_weights_alone_are_not_saved_after_a_failure_either(tmp_path):
    require("save_on_exception")

    class Failing(Net):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1 and self.global_rank == 1:
                raise MemoryError

    saver = ModelCheckpoint(tmp_path / "saved", save_on_exception=True, save_weights_only=True)
    setup = {"options": {"shard_optimizer": True}, "callbacks": lambda: [saver], "enable_checkpointing": True}
    first, _ = attempt("ddp", 2, model=Failing, **setup)
    assert any("the optimizer is sharded" in warning for warning in first.warnings)
    assert list(tmp_path.glob("saved/*")) == []
