"""From the loader of a user to the micro-batches of each device: order, slices, seeds, streams and workers."""
