"""Why runs differ, in words."""

from typing import NamedTuple


class Cause(NamedTuple):
    """A reason why runs differ, and what to do about it."""

    text: str
    advice: str | None = None  # What to change by hand. It removes the cause, and does not merely hide it.


BATCH_DIVIDED_TWICE = Cause(
    "the project divides its batch by the device count, and the strategy slices it again",
    "leave the loader's batch size undivided, or declare the undivided size as `batch_size` on the datamodule",
)
BATCH_GROWS = Cause(
    "the global batch grows with the device count, because the batch size is per device or the data is sharded",
    'drop batch_size_is="per_device", the DistributedSampler, use_distributed_sampler=False and any split by rank',
)
SAMPLES = Cause(
    "the loader gives other samples on several devices",
    "build the same loader on every rank, without a DistributedSampler or anything that reads the rank",
)
NOT_STOCKS_DATA = Cause(
    "on one device already, the strategy gets other data from the loader than stock Lightning does",
    "look for a dataset, sampler or stream that depends on how it is read or on torch.distributed; if there is none, "
    "this is a fault of lightning_dpx, so do not train with it on this loader",
)
UNREPEATABLE = Cause(
    "two runs on one device differ too, so something goes by an unseeded generator or by the clock",
    "draw from the global generators of torch, NumPy or Python, which the strategy seeds",
)
DRAWS = Cause("the step draws random numbers, as dropout does, and each slice draws its own")
# Micro-batches cut the one-device run too. Beside any other cause they would make both runs wrong alike.
DRAWS_ALONE = DRAWS._replace(advice="set micro_batch_size under dpx_ddp, which seeds each micro-batch")
BATCH_NORM = Cause(
    "per-device BatchNorm uses each slice's own statistics",
    'leave batch_norm at "global" and micro_batch_size unset',
)
MICRO_BATCH_NORM = Cause(
    "BatchNorm uses each micro-batch's own statistics, and each device keeps running statistics of its own",
    "leave micro_batch_size unset",
)
COLLATION = Cause(
    "collation looks across samples or draws random numbers, and each slice is collated on its own",
    "move that work into the dataset, or into the step after gather_batch",
)
COMPRESSION = Cause("gradient compression is lossy", "leave grad_compression and ddp_comm_hook out")
OUTSIDE_PARAMETERS = Cause(
    "the optimizer has parameters that the LightningModule does not hold, so their gradients are not combined",
    "make the module that owns them an attribute of the LightningModule",
)
DENOMINATOR = Cause(
    "the loss has an unknown denominator, so slices get the wrong weights",
    'pass loss_weight=lambda batch: <the denominator>, or loss_weight="sum" for a summed loss',
)
DENOMINATORS = Cause(
    "the loss has terms with different denominators, so no weight for a slice is right for all of them",
    "apply lightning_dpx.gather_batch to each term's items before you average them",
)
COMPARES_SAMPLES = Cause(
    "the loss or the model compares samples, and each device sees only its own slice",
    "pass the tensors that are compared through lightning_dpx.gather_batch",
)
REPLICA_STATE = Cause("the step changes state on its module, and dpx_dp keeps only the first replica's", "use dpx_ddp")
SCHEDULE = Cause(
    "the learning rate is set from a slice or from the device count, as by a warm-up that counts len(batch)",
    "set it from trainer.global_step, and leave the world size out",
)
STATE = Cause(
    "the module sets its state from its own slice",
    "compute the update from lightning_dpx.gather_batch(...)",
)
LOGGED = Cause(
    "a logged value is no mean over samples, or comes from a list kept by hand, so the slices do not add up to it",
    "log a torchmetrics object, or compute the value from lightning_dpx.gather_batch(...)",
)
READS_THE_WORLD = Cause(
    "the step saw the global batch, so the code itself depends on the device count or on the rank",
    "look for world_size, num_devices, the rank, and collectives of your own",
)
UNKNOWN = Cause("a slice gives another result than its rows do in the unsliced batch, for a reason that was not found")
DATASET_STATE = Cause(
    "the dataset keeps state of its own ({}), and each rank loads only its own rows",
    "derive that value from the sample's index, or draw it from a generator, which the strategy seeds",
)
