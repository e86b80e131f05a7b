"""Signals, stalls and dead ranks: a job ends promptly, and its last line says why."""
