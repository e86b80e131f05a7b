"""What only ``dpx_fsdp`` needs: parameters, gradients and optimizer state that are sharded over the ranks."""
