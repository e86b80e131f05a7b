"""The `dpx` command, and the schemas behind the Hydra configs."""
