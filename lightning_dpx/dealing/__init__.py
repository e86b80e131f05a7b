"""Deal small batches out whole under the global view: devices run them ahead, and all ranks play the results back."""
