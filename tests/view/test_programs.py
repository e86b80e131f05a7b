"""Random programs of views, writes and hooks agree with one device, or raise a ViewError."""

import pytest

from view import programs


@pytest.mark.slow
def test_random_programs_agree_with_one_device_or_are_refused(kind):
    seeds = range(25) if kind == "ddp" else range(25, 100)
    agreeing, failures = programs.check(kind, seeds)
    assert not failures, "\n".join(failures)
    assert agreeing >= 0.75 * len(seeds)
