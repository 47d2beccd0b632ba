"""Waits on conditions, never for a length of time, so that a busy machine only makes a run slower."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 180


class Stuck(RuntimeError):
    """Something that should have happened did not."""


def wait_for(what: str, look: Callable[[], T | None], seconds: float = PATIENCE_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Stuck(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.02)
    return found
