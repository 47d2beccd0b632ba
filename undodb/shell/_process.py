"""Runs one program for a limited time, and keeps a limited part of its output."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_OUTPUT_BYTES = 30_000

_SECONDS_BETWEEN_CHECKS = 0.2
_READ_BYTES = 1 << 20  # All that a pipe can hold.


class Ended(NamedTuple):
    status: int
    output: str
    timed_out: bool


class _Output:
    """The start and the end, where a command says what it does and how that went."""

    def __init__(self) -> None:
        self._kept, self._dropped = b"", 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - MAX_OUTPUT_BYTES) > 0:
            half = MAX_OUTPUT_BYTES // 2
            self._kept, self._dropped = self._kept[:half] + self._kept[-half:], self._dropped + excess

    def __str__(self) -> str:
        half = MAX_OUTPUT_BYTES // 2
        gap = f"\n[... {self._dropped:,} bytes left out ...]\n".encode() if self._dropped else b""
        text = (self._kept[:half] + gap + self._kept[half:]).decode(errors="replace")
        return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def run(
    arguments: Sequence[str],
    folder: Path,
    environment: Mapping[str, str],
    seconds: float,
    *,
    descriptors: Sequence[int] = (),
    check: Callable[[], None] = lambda: None,
) -> Ended:
    """`check` is called now and then, and ends the program by raising. What it leaves running is killed."""
    output = _Output()
    with subprocess.Popen(
        arguments,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
        start_new_session=True,
    ) as process:
        try:
            timed_out = not _follow(process, output, time.monotonic() + seconds, check)
        finally:
            with suppress(
                ProcessLookupError, PermissionError
            ):  # macOS gives the latter for a group that has gone.
                os.killpg(process.pid, signal.SIGKILL)
    status = process.returncode
    return Ended(status if status >= 0 else 128 - status, str(output), timed_out)


def _follow(
    process: subprocess.Popen[bytes], output: _Output, deadline: float, check: Callable[[], None]
) -> bool:
    """Whether it ended in time. What it left running may hold the pipe open, and is not waited for."""
    assert process.stdout
    next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while time.monotonic() < deadline:
            has_ended = process.poll() is not None
            if selector.select(0 if has_ended else _SECONDS_BETWEEN_CHECKS):
                output.add(data := os.read(process.stdout.fileno(), _READ_BYTES))
                if not data:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_SECONDS_BETWEEN_CHECKS)
            if has_ended:
                return True
            if time.monotonic() >= next_check:
                check()
                next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
    return False
