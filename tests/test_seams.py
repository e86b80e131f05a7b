"""What the strategies rely on in Lightning's and torch's private parts. Run this before raising a version cap."""

import inspect
from operator import attrgetter

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F

from lightning_dpx.strategies.seams import host

NAMESPACES = pytest.mark.parametrize(
    "namespace", [lightning.pytorch, pytorch_lightning], ids=lambda module: module.__name__
)
EPOCH = "fit_loop.epoch_loop"
METHODS = {
    "_run": "model ckpt_path weights_only",
    "_data_connector._prepare_dataloader": "dataloader shuffle mode",
    "_checkpoint_connector.restore_loops": "",
    "_signal_connector._sigterm_notifier_fn": "signum _",
    "_signal_connector._slurm_sigusr_handler_fn": "signum _",
    "_logger_connector.on_batch_start": "batch dataloader_idx",
    "_logger_connector.on_batch_end": "",
    "_logger_connector.epoch_end_reached": "",
    "_logger_connector.on_epoch_end": "",
    "precision_plugin._after_closure": "model optimizer",
    "fit_loop.setup_data": "",
    "fit_loop.on_advance_start": "",
    "fit_loop.on_advance_end": "",
    "fit_loop.on_iteration_done": "",
    f"{EPOCH}.on_run_start": "data_fetcher",
    f"{EPOCH}.advance": "data_fetcher",
    f"{EPOCH}.on_advance_end": "data_fetcher",
    f"{EPOCH}._should_check_val_fx": "data_fetcher",
    f"{EPOCH}._broadcast_sigterm_tensor": "",
    f"{EPOCH}._num_ready_batches_reached": "",
    f"{EPOCH}.update_lr_schedulers": "interval update_plateau_schedulers",
    f"{EPOCH}.batch_progress.increment_processed": "",
    f"{EPOCH}.automatic_optimization._make_closure": "kwargs optimizer batch_idx",
    f"{EPOCH}._results.update_metrics": "key value batch_size",
    f"{EPOCH}.val_loop._evaluation_step": "batch batch_idx dataloader_idx dataloader_iter",
    f"{EPOCH}.val_loop._on_evaluation_epoch_end": "",
    "predict_loop._predict_step": "batch batch_idx dataloader_idx dataloader_iter",
    "predict_loop._store_data_for_prediction_writer": "batch_idx dataloader_idx",
}
# A renamed attribute would be written without an error, and ignored.
WRITTEN = [
    "_logger_connector._first_loop_iter",
    "_logger_connector._callback_metrics",
    "_signal_connector.received_sigterm",
    f"{EPOCH}._skip_next_val",
    f"{EPOCH}._batches_that_stepped",
    f"{EPOCH}.batch_progress.is_last_batch",
    "predict_loop.current_batch_indices",
]


def bare(namespace):
    return namespace.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)


@NAMESPACES
def test_replaced_methods_keep_their_arguments(namespace):
    trainer = bare(namespace)
    assert {path: " ".join(inspect.signature(attrgetter(path)(trainer)).parameters) for path in METHODS} == METHODS


@NAMESPACES
@pytest.mark.parametrize("path", WRITTEN)
def test_written_attributes_exist(namespace, path):
    owner, _, name = path.rpartition(".")
    assert name in vars(attrgetter(owner)(bare(namespace)))


@NAMESPACES
def test_a_closure_is_three_replaceable_parts(namespace):
    trainer = bare(namespace)
    closure = trainer.fit_loop.epoch_loop.automatic_optimization._make_closure({}, None, 0)
    assert {"_step_fn", "_zero_grad_fn", "_backward_fn"} <= vars(closure).keys()


@NAMESPACES
def test_a_combined_loader_iterates_flattened_and_shows_iterables(namespace):
    combined = host.find(namespace.__name__, "utilities.CombinedLoader")([range(1)], "max_size_cycle")
    combined._iterables = "shown"
    assert next(iter(combined))[0] == [0]
    assert combined.iterables == "shown"
    assert combined._iterator._consumed == [False]


def test_the_graph_shows_denominators():
    logits = torch.zeros(3, 2, requires_grad=True)
    assert F.cross_entropy(logits, torch.tensor([0, -100, 1])).grad_fn._saved_total_weight == 2
    assert logits.mean().grad_fn._saved_self_sym_sizes == (3, 2)
    assert (logits.sum() / 7).grad_fn._saved_other == 7
