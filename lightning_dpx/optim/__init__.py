"""What the strategies do to optimizers: rate scaling, fused kernels and sharded state."""
