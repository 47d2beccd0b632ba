"""Asks the person at the terminal about the statements that `undodb run` holds."""

import os
import select
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

from undodb.cli import render
from undodb.cli.terminal import say
from undodb.models import Request

_ANSWERS = {b"y": True, b"yes": True, b"n": False, b"no": False, b"": False}
_INPUT_MODES, _LOCAL_MODES = 0, 3


class Asker:
    """Called from the thread of whichever connection is held. It asks one question at a time."""

    def __init__(self) -> None:
        self.requests: set[str] = set()
        self.has_ended = False
        self._turn = threading.Lock()

    def __call__(self, request: Request) -> bool | None:
        self.requests.add(request.id)
        if not sys.stderr.isatty():
            return None
        with self._turn, suppress(OSError, termios.error), _keyboard() as keyboard:
            say(err=True)
            with redirect_stdout(sys.stderr):
                render.request(request)
            while not self.has_ended:
                print("Run it? [y/N] ", end="", file=sys.stderr, flush=True)
                if not (line := self._read_line(keyboard)):
                    break
                if (typed := line.strip().lower()) in _ANSWERS:
                    return _ANSWERS[typed]
        return None

    def _read_line(self, keyboard: int) -> bytes:
        while not self.has_ended:
            if select.select([keyboard], [], [], 0.2)[0]:
                with suppress(BlockingIOError):  # The command has taken the line.
                    return os.read(keyboard, 1024)
        return b""


@contextmanager
def _keyboard() -> Iterator[int]:
    """The terminal, giving whole lines, even if the command has put it in raw mode."""
    keyboard = os.open(os.ttyname(sys.stderr.fileno()), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        before, modes = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
        modes[_INPUT_MODES] |= termios.ICRNL
        modes[_LOCAL_MODES] |= termios.ICANON | termios.ECHO
        termios.tcsetattr(keyboard, termios.TCSANOW, modes)
        try:
            yield keyboard
        finally:
            termios.tcsetattr(keyboard, termios.TCSANOW, before)
    finally:
        os.close(keyboard)
