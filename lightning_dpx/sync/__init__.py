"""What makes slices add up to the one-device run: loss weights, logs, metrics, BatchNorm and gathers."""
