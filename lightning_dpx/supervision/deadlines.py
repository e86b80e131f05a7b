"""A time limit for a block of code that may be stuck outside Python."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def if_longer_than(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call ``action`` in another thread if the block has not ended after ``seconds``."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
