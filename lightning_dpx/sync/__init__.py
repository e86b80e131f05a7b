"""What the global view and slices both need: reports, logs, metrics, BatchNorm and gathers."""
