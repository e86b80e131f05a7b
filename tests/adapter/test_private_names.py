"""The private names of other libraries that the package relies on. Run this before raising a version cap."""

import ast
import importlib
import inspect
import re
from operator import attrgetter

import fsspec
import lightning.pytorch
import omegaconf
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics as tm
from fsdp.test_private_names import FSDPS
from packaging.version import Version
from ranks import ROOT
from torch.utils.data import DataLoader
from toys import Stream, rows

from lightning_dpx.adapter.namespace import find
from lightning_dpx.compiling import dynamo

NAMESPACES = pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning], ids=attrgetter("__name__"))
EPOCH = "fit_loop.epoch_loop"

# Of a Trainer: methods that we override, replace or call, and their first arguments.
METHODS = {
    "_run": "model ckpt_path",
    "_data_connector._prepare_dataloader": "dataloader shuffle mode",
    "_accelerator_connector._check_config_and_set_final_flags": "strategy accelerator",
    "_checkpoint_connector.restore_loops": "",
    "_checkpoint_connector.restore": "checkpoint_path",
    "_signal_connector._sigterm_notifier_fn": "signum _",
    "_signal_connector._slurm_sigusr_handler_fn": "signum _",
    "_logger_connector.on_batch_start": "batch dataloader_idx",
    "_logger_connector.on_batch_end": "",
    "_logger_connector.epoch_end_reached": "",
    "_logger_connector.on_epoch_end": "",
    "_logger_connector.update_eval_step_metrics": "step",
    "precision_plugin._after_closure": "model optimizer",
    "strategy._configure_launcher": "",
    "strategy._get_process_group_backend": "",
    "fit_loop.setup_data": "",
    "fit_loop.on_advance_start": "",
    "fit_loop.on_advance_end": "",
    "fit_loop.on_run_end": "",
    f"{EPOCH}.on_run_start": "data_fetcher",
    f"{EPOCH}.advance": "data_fetcher",
    f"{EPOCH}.on_advance_end": "data_fetcher",
    f"{EPOCH}._should_check_val_fx": "data_fetcher",
    f"{EPOCH}._should_check_val_epoch": "",
    f"{EPOCH}._build_kwargs": "kwargs batch batch_idx",
    f"{EPOCH}._num_ready_batches_reached": "",
    f"{EPOCH}._on_before_fetch": "",
    f"{EPOCH}._on_after_fetch": "",
    f"{EPOCH}.update_lr_schedulers": "interval update_plateau_schedulers",
    f"{EPOCH}.automatic_optimization._make_closure": "kwargs optimizer batch_idx",
    f"{EPOCH}._results.update_metrics": "key value batch_size",
    f"{EPOCH}._results.log": "fx name value",
    "test_loop._evaluation_step": "batch batch_idx dataloader_idx dataloader_iter",
    "test_loop._on_evaluation_epoch_end": "",
    "test_loop._store_dataloader_outputs": "",
    "test_loop._build_kwargs": "batch batch_idx dataloader_idx",
    "test_loop._build_step_args_from_hook_kwargs": "hook_kwargs step_hook_name",
    "predict_loop._build_kwargs": "batch batch_idx dataloader_idx",
    "predict_loop._build_step_args_from_hook_kwargs": "hook_kwargs step_hook_name",
    "predict_loop._predict_step": "batch batch_idx dataloader_idx dataloader_iter",
    "predict_loop._store_data_for_prediction_writer": "batch_idx dataloader_idx",
}
# A renamed attribute would be written without an error, and ignored.
ATTRIBUTES = {
    "": "_active_loop",
    "_accelerator_connector": "use_distributed_sampler is_distributed cluster_environment",
    "_data_connector": "_datahook_selector",
    "_checkpoint_connector": "_loaded_checkpoint",
    "_logger_connector": "_first_loop_iter _callback_metrics",
    "_signal_connector": "received_sigterm",
    "strategy": "_checkpoint_io _launcher _layer_sync _start_method _timeout _ddp_kwargs _ddp_comm_hook "
    "_ddp_comm_state _ddp_comm_wrapper",
    "fit_loop": "_combined_loader _data_fetcher _last_train_dl_reload_epoch _restarting",
    EPOCH: "_batches_that_stepped",
    f"{EPOCH}.batch_progress": "is_last_batch",
    f"{EPOCH}.automatic_optimization": "_skip_backward",
    "test_loop": "_has_run _seen_batches_per_dataloader _stage _results",
    "predict_loop": "current_batch_indices _predictions",
}
# In the namespace's modules.
FOUND = """
    trainer.call._call_callback_hooks trainer.call._call_lightning_module_hook trainer.call._call_strategy_hook
    trainer.call._call_and_handle_interrupt strategies.strategy._optimizers_to_device
    strategies.launchers._MultiProcessingLauncher utilities.exceptions._TunerExitException
    tuner.tuning._check_scale_batch_size_configuration tuner.lr_finder._determine_lr_attr_name
    trainer.connectors.accelerator_connector._AcceleratorConnector
    trainer.connectors.accelerator_connector.MPSAccelerator
"""
# Each is made, from the namespace and a Trainer, and must have these names.
OBJECTS = {
    "_compiler_ctx _current_fx_name _device _metric_attributes _on_before_batch_transfer "
    "_apply_batch_transfer_handler _LightningModule__to_tensor": lambda pl, _: pl.LightningModule(),
    "_link_checkpoint _save_last_checkpoint _monitor_candidates": lambda pl, _: pl.callbacks.ModelCheckpoint(),
    "_extract_stats": lambda pl, _: pl.callbacks.LearningRateMonitor(),
    "_batch_arg_name": lambda pl, _: pl.callbacks.BatchSizeFinder(),
    "_attr_name _update_attr": lambda pl, _: pl.callbacks.LearningRateFinder(),
    "_original_layers _parameters_to_prune": lambda pl, _: pl.callbacks.ModelPruning("l1_unstructured"),
    "_model_contains_batch_norm": lambda pl, _: pl.callbacks.StochasticWeightAveraging(0.1),
    "_executor _error _checkpoint_io": lambda pl, _: pl.plugins.AsyncCheckpointIO(),
    "_iterables _spec _mode _iterator": lambda pl, _: pl.utilities.CombinedLoader([]),
    "_consumed": lambda pl, _: iter(pl.utilities.CombinedLoader([[]], "max_size_cycle"))._iterator,
    "_start_profiler _stop_profiler": lambda pl, _: pl.loops.fetchers._PrefetchDataFetcher(),
    "_already_fit _recover_results_in_main_process": lambda pl, own: pl.strategies.launchers._MultiProcessingLauncher(
        own.strategy
    ),
    "_step_fn _zero_grad_fn _backward_fn": lambda _, own: own.fit_loop.epoch_loop.automatic_optimization._make_closure(
        {}, None, 0
    ),
}
# Not in every supported version, or set only in a run: from that version on, the class must spell the name so.
SPELLED = {
    "_broadcast_sigterm_tensor": ("loops._TrainingEpochLoop", "2.5.6"),
    "_val_check_time_interval": ("loops._TrainingEpochLoop", "2.6"),
    "_accumulate_grad_batches": ("callbacks.StochasticWeightAveraging", "2.4"),
    "_swap_models": ("callbacks.WeightAveraging", "2.6"),
    "_average_model": ("callbacks.WeightAveraging", "2.6"),
}


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Stream(rows(2)))


def module_with_ignored_parameters():
    module = torch.nn.Linear(1, 1)
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    return module


def chained_scheduler():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    return torch.optim.lr_scheduler.ChainedScheduler([torch.optim.lr_scheduler.ConstantLR(optimizer)])


def node(function):
    return function(torch.ones(3, 2, requires_grad=True)).grad_fn


OTHER_LIBRARIES = {
    "_modules _parameters _buffers _forward_pre_hooks _forward_pre_hooks_with_kwargs _compiled_call_impl "
    "_initialize_hook _forward_hooks _backward_pre_hooks": lambda: torch.nn.LazyLinear(1),
    "_ddp_params_and_buffers_to_ignore": module_with_ignored_parameters,
    "_orig_mod": lambda: torch.compile(torch.nn.Identity(), backend="eager"),
    "_version _make_wrapper_subclass _backward_hooks": lambda: torch.ones(1),
    "_engine_run_backward": lambda: torch.autograd,
    "_set_throw_on_mutable_data_ptr": lambda: torch._C,
    "_safe_softmax _fused_sdp_choice _dynamo": lambda: importlib.import_module("torch._dynamo") and torch,
    "_torchdynamo_orig_callable": lambda: torch.compile(lambda: None, backend="eager"),
    "_local_scalar_dense _to_copy": lambda: torch.ops.aten,
    "_create_jit_fn": lambda: torch.cuda.jiterator,
    "_sync_ddp _sync_ddp_if_available _all_gather_ddp_if_available": lambda: lightning.fabric.utilities.distributed,
    "_SingleLevelFunction": lambda: torch.autograd.function,
    "_current_level": lambda: torch.autograd.forward_ad,
    "_opoverload": lambda: torch.library.custom_op("dpx_tests::pinned", abs, mutates_args=(), schema="(int x) -> int"),
    "_qualified_op_name": lambda: torch.ops.aten.add,
    "_is_torch_function_mode_enabled _is_any_autocast_enabled _disabled_torch_function_impl": lambda: torch._C,
    "_set_grad_enabled _log_api_usage_once _nn": lambda: torch._C,
    "_get_current_function_mode_stack _pop_mode _push_mode": lambda: torch.overrides,
    "_foreach_copy_": lambda: torch,
    "_use_count": lambda: torch.Tensor,
    "_is_torch_function_enabled": lambda: torch._C,
    "_assert_async _pack_padded_sequence _pad_packed_sequence": lambda: torch,
    "_update_model_kwargs_for_generation": lambda: importlib.import_module("transformers").GenerationMixin,
    "_schema": lambda: torch.ops.aten.add.Tensor,
    "_base _post_accumulate_grad_hooks": lambda: torch.ones(1),
    "_cdata": lambda: torch.ones(1).untyped_storage(),
    "_storage_Use_Count _functions": lambda: torch._C,
    "_ops": lambda: torch,
    "_apply_on_tensors": lambda: torch.utils.hooks.BackwardHook,
    "_maybe_warn_non_full_backward_hook": lambda: torch.nn.Module,
    "_BatchNorm": lambda: torch.nn.modules.batchnorm,
    "_DropoutNd": lambda: torch.nn.modules.dropout,
    "_pytree": lambda: torch.utils,
    "_broadcast_coalesced _compute_bucket_assignment_by_size": lambda: torch.distributed,
    "_get_default_store _abort_process_group _rank_not_in_group": lambda: torch.distributed.distributed_c10d,
    "_get_default_group _get_group_size": lambda: torch.distributed.distributed_c10d,
    "_are_functorch_transforms_active _get_tracing_state _autograd": lambda: torch._C,
    "_top_saved_tensors_default_hooks": lambda: torch._C._autograd,
    "_call_impl": lambda: torch.nn.Module,
    "_is_view": lambda: torch.Tensor,
    "_swap_tensor_impl _is_alias_of _current_graph_task_id": lambda: torch._C,
    "_has_compatible_shallow_copy_type _foreach_norm _amp_foreach_non_finite_check_and_unscale_": lambda: torch,
    "_typed_storage": lambda: torch.Tensor,
    "_reset_parameters": lambda: torch.nn.MultiheadAttention,
    "_init_weights": lambda: importlib.import_module("transformers").PreTrainedModel,
    "_device_mesh": lambda: lightning.pytorch.LightningModule(),
    "_schedulers": chained_scheduler,
    "_iterator _get_iterator": lambda: DataLoader([]),
    "_workers _shutdown_workers": lambda: iter(DataLoader([], num_workers=1)),
    "_input_metadata _saved_dim _saved_self_sym_sizes": lambda: node(lambda x: x.mean(0)),
    "_saved_self _saved_reduction _saved_total_weight _saved_weight": lambda: node(
        lambda x: F.nll_loss(x, torch.zeros(3).long())
    ),
    "_saved_other": lambda: node(lambda x: x / 2),
    "_computed _defaults _device _forward_cache _reductions _should_unsync _sync_dist _update_count": tm.SumMetric,
    "_groups _groups_checked": lambda: tm.MetricCollection([tm.SumMetric()]),
    "_squeeze_if_scalar": lambda: tm.utilities.data,
    "gather_all_tensors": lambda: tm.metric,
    "_content": lambda: omegaconf.DictConfig({}),
    "_val": lambda: omegaconf.AnyNode(1),
    "_parent": lambda: fsspec.filesystem("memory"),
    "_instances": lambda: importlib.import_module("hydra.core.singleton").Singleton,
    "_initial_iter_for_state_dict next_iter_state": stateful_loader,
}


def bare(namespace):
    return namespace.Trainer(accelerator="cpu", strategy="ddp", logger=False, enable_checkpointing=False)


def missing(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


@NAMESPACES
def test_methods_keep_their_arguments(namespace):
    trainer = bare(namespace)
    arguments = {path: list(inspect.signature(attrgetter(path)(trainer)).parameters) for path in METHODS}
    expected = {path: names.split() for path, names in METHODS.items()}
    assert {path: own[: len(expected[path]) or None] for path, own in arguments.items()} == expected


@NAMESPACES
def test_attributes_exist(namespace):
    trainer = bare(namespace)
    for path, names in ATTRIBUTES.items():
        assert missing(attrgetter(path)(trainer) if path else trainer, names) == []
    for names, make in OBJECTS.items():
        assert missing(make(namespace, trainer), names) == []
    assert all(callable(find(namespace.__name__, name)) for name in FOUND.split())


@NAMESPACES
@pytest.mark.parametrize("name", SPELLED)
def test_names_of_later_features_are_spelled_as_we_do(namespace, name):
    owner, since = SPELLED[name]
    if Version(namespace.__version__) < Version(since):
        pytest.skip(f"Lightning {namespace.__version__} is older than {since}")
    assert re.search(rf"\.{name}\b", inspect.getsource(attrgetter(owner)(namespace)))


@pytest.mark.parametrize("names", OTHER_LIBRARIES)
def test_other_libraries_keep_their_names(names):
    assert missing(OTHER_LIBRARIES[names](), names) == []


@NAMESPACES
def test_a_combined_loader_iterates_flattened_and_shows_iterables(namespace):
    combined = namespace.utilities.CombinedLoader([range(1)], "max_size_cycle")
    combined._iterables = "shown"
    assert next(iter(combined))[0] == [0]
    assert combined.iterables == "shown"
    assert combined._iterator._consumed == [False]


def test_the_graph_shows_denominators():
    logits = torch.zeros(3, 2, requires_grad=True)
    assert F.cross_entropy(logits, torch.tensor([0, -100, 1])).grad_fn._saved_total_weight == 2
    assert logits.mean().grad_fn._saved_self_sym_sizes == (3, 2)
    assert (logits.sum() / 7).grad_fn._saved_other == 7


def test_torchdata_marks_a_finished_pass():
    assert stateful_loader().state_dict()["_iterator_finished"] is False


# Python's own, parts of our own names, keys in saved states, and LitData's list, which the tests of streams cover.
NOT_PINNED = """
    _asdict _replace _make _fields _exit _current_frames _target_ _orig _mask _batch_ _batch_start _batch_end _loss
    _accuracy _as _batched _draws _is_read_again _datasets _iterator_finished _batches_that_stepped
    _end _epoch_end _step_context _batch _getframe _dpx_whole_at _contextlib _function _operator _functorch
"""
NOT_PINNED += (
    "_like _foreach_ _fused_ _fused_adam _fused_sgd _fused_adagrad _amp_foreach_ _is_param _is_hf_initialized "
)
NOT_PINNED += "_amp_foreach_non_finite_check_and_unscale _fsdp_ _is_fsdp_ "
NOT_PINNED += "_fMHA _input"  # In declarations for other libraries. Without a match, a kernel only runs on all rows.


def private_names(tree):
    """Those that a module mentions, and those that it defines."""
    used, defined = set(), set()
    for each in ast.walk(tree):
        if isinstance(each, ast.Attribute):
            used.add(each.attr)
            if isinstance(each.ctx, ast.Store) and ast.unparse(each.value) == "self":
                defined.add(each.attr)
        elif isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name):  # A dataclass's field.
            defined.add(each.target.id)
        elif isinstance(each, ast.FunctionDef):
            (used if "override" in map(ast.unparse, each.decorator_list) else defined).add(each.name)
        elif isinstance(each, ast.Constant) and isinstance(each.value, str) and re.fullmatch(r"[\w.]+", each.value):
            used.update(each.value.split("."))
    return {name for name in used if re.fullmatch(r"_[a-z]\w*", name)}, defined


def test_every_private_name_in_the_source_is_pinned_here_and_lightnings_stay_in_the_adapter():
    found = {path: private_names(ast.parse(path.read_text())) for path in (ROOT / "lightning_dpx").rglob("*.py")}
    ours = set().union(*(defined for _, defined in found.values()))
    tables = [*METHODS, *ATTRIBUTES, *ATTRIBUTES.values(), FOUND, *OBJECTS, *SPELLED]
    lightnings = set(re.findall(r"\w+", " ".join(tables)))
    others = set(" ".join([*OTHER_LIBRARIES, NOT_PINNED]).split())
    dynamos = set(
        re.findall(r"\w+", " ".join([*dynamo.NAMES, *dynamo.NAMES.values(), *dynamo._BACKEND_LINKS, *dynamo.COMPILER]))
    )
    unpinned = {
        path.name: used
        - ours
        - others
        - (lightnings if "adapter" in path.parts else set())
        - (set(" ".join(FSDPS).split()) if path.name == "torchs.py" else set())
        - (dynamos if path.name == "dynamo.py" else set())
        for path, (used, _) in found.items()
    }
    assert {name: names for name, names in unpinned.items() if names} == {}
