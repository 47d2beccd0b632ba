"""worker."""

import importlib
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from undodb._shared.database import connect
from undodb._shared.dsn import conninfo
from undodb.cli.failures import Failure
from undodb.cli.jsonio import answer
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say
from undodb.tasks import tools
from undodb.tasks.running import described
from undodb.tasks.worker import Worker


def worker(
    modules: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODULE]...", help="Where the tools are defined: myapp.tools, or a .py file."
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when nothing more is due.")] = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Send held effects, run compensations, roll back abandoned tasks and purge."""
    with connect(dsn):  # for its clear errors, and before any module's code runs
        pass
    for module in modules or []:
        _load(module)
    for name, places in tools.namesakes().items():
        raise Failure(f"Several tools are named {name}: at {' and '.join(places)}. Give each its own name=.")
    running = Worker(conninfo(dsn))
    with _reporting(), _stopped_by_signals(running):
        done = running.run_once() if once else running.run()
    summary = ", ".join(f"{name} {count:,}" for name, count in sorted(done.items()))
    answer(as_json, done, f"Finished: {summary}." if done else "Nothing was due.")


def _load(module: str) -> None:
    path = Path(module)
    is_file = module.endswith(".py")
    if is_file and not path.is_file():
        raise Failure(f"There is no file {module}. Check its path.")
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        importlib.import_module(path.stem if is_file else module)
    except (Exception, SystemExit) as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in each.filename
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise Failure(
            f"{module} could not be imported: {described(error)}{place}. "
            "Correct that, or start the worker in the folder from which Python can import it."
        ) from None


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say((record.getMessage(), "yellow" if record.levelno > logging.INFO else ""), err=True)


@contextmanager
def _reporting() -> Iterator[None]:
    log, handler = logging.getLogger("undodb"), _ToTerminal()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def _stopped_by_signals(running: Worker) -> Iterator[None]:
    """The first signal lets the work at hand finish. A second interrupts it."""

    def stop(_number: int, _frame: object) -> None:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        # Not in the handler itself, which may have interrupted the worker inside the lock that this takes.
        threading.Thread(target=running.stop).start()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
