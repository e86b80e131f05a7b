import pytest
import torch
from toys import Net, loader, trainer


@pytest.fixture(scope="package", autouse=True)
def _warm_caches():
    """Lightning and torchmetrics fill caches on first use, which each of some 150 forked runs would do again."""
    with torch.random.fork_rng():
        trainer("stock").validate(Net(), loader(), verbose=False)
