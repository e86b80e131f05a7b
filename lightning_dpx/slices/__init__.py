"""What only steps on slices need: loss weights, micro-batches, stand-ins, and the check at the start."""
