"""Checkpoints that survive a kill and resume on any device count, and plain weights."""
