"""Runs the command line, in this process or in its own, against a small shop."""

import fcntl
import io
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from decimal import Decimal

from undodb.cli import main

COMMAND = [sys.executable, "-m", "undodb"]

SHOP = """
    CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric);
    CREATE TABLE customers (id int PRIMARY KEY, email text);
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE);
    CREATE TABLE events (id int, note text);
    INSERT INTO products VALUES (7, 'Coffee mug', 9.50), (8, 'Teapot', 24);
    INSERT INTO customers VALUES (1, 'grace@example.com'), (2, 'edsger@example.com');
    INSERT INTO orders VALUES (11, 1), (12, 1), (13, 1), (14, 2);
    INSERT INTO events VALUES (1, 'opened'), (2, 'closed');
"""
RENAME = "UPDATE products SET name = 'Mug' WHERE id = 7"
NAME = "SELECT name FROM products WHERE id = 7"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def text(self):
        """The output of a command that must have succeeded."""
        assert self.status == 0, self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.text, parse_float=Decimal)

    def failure(self, status=1):
        """The one line that a failed command must print."""
        assert self.status == status, self.out + self.err
        [line] = self.err.splitlines()
        assert line.startswith("error: ")
        return line


def cli(*args):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(arg) for arg in args])
    return Outcome(status, out.getvalue(), err.getvalue())


def spawn(*args, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts a background job with Ctrl-C ignored. A child inherits that, but not a handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen([*COMMAND, *args], **{**pipes, **options})
    finally:
        signal.signal(signal.SIGINT, inherited)


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=60)
    return Outcome(process.returncode, (out or b"").decode(), err.decode())


def on_terminal(*args, typed=""):
    """Run on a colour terminal of 80 columns. The outcome's `out` is all that the terminal was sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {name: os.environ[name] for name in os.environ.keys() - {"NO_COLOR", "COLUMNS"}}
    process = spawn(*args, stdin=theirs, stdout=theirs, stderr=theirs, env={**environment, "TERM": "xterm"})
    os.close(theirs)
    os.write(ours, typed.encode())
    screen = b""
    with suppress(OSError):  # Linux reports the end of a terminal's output as an error.
        while chunk := os.read(ours, 65536):
            screen += chunk
    os.close(ours)
    return Outcome(process.wait(), screen.decode().replace("\r\n", "\n"), "")


def plain(screen):
    """What stays on a terminal: no colours, and no spinner."""
    kept = re.sub(r"\x1b\[\?25l.*?\x1b\[1A\x1b\[2K", "", screen, flags=re.DOTALL)
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", kept)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
