"""Subclasses of Lightning's loops, which a Trainer's own loops become for the length of a call."""
