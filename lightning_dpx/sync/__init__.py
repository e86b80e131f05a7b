"""What devices agree on within a step: gradients, loss weights, logs, metrics and BatchNorm statistics."""
