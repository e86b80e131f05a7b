"""From the loader of a user to the pieces of each device: order, slices, seeds, streams and workers."""
