"""GPUs for a CPU build of torch. Install them in a forked process: there is no way to take them out again."""
