"""worker."""

import importlib
import logging
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from undodb._shared.database import connect, value
from undodb._shared.dsn import conninfo
from undodb.cli.commands.mcp import Gateway, ShellRoot, require_sdk
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import answer
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say
from undodb.tasks import tools
from undodb.tasks.running import described
from undodb.tasks.worker import Worker

if TYPE_CHECKING:
    from undodb.notify.sender import Sender


def worker(
    modules: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODULE]...", help="Where the tools are defined: myapp.tools, or a .py file."
        ),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when nothing more is due.")] = False,
    gateway: Gateway = None,
    shell: ShellRoot = None,
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            envvar="UNDODB_NOTIFY",
            help="Tell this Apprise URL what needs a person. Repeatable.",
        ),
    ] = None,
    console_url: Annotated[
        str,
        typer.Option(metavar="URL", envvar="UNDODB_CONSOLE_URL", help="The console that messages link to."),
    ] = "http://127.0.0.1:8636",
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="HOST", help="Where the metrics listen.")
    ] = "127.0.0.1",
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Send held effects and notifications, run compensations, roll back abandoned tasks and purge."""
    senders = _senders(dsn, notify, console_url) if notify else []
    with connect(dsn) as conn:  # for its clear errors, and before any module's code runs
        if (senders or metrics_port is not None) and not value(conn, "SELECT undodb._caller_is_operator()"):
            raise Failure("Notifications and metrics cover every role's work. Connect as an operator.")
    for module in modules or []:
        _load(module)
    for name, places in tools.namesakes().items():
        raise Failure(f"Several tools are named {name}: at {' and '.join(places)}. Give each its own name=.")
    running = Worker(conninfo(dsn))
    with _reporting(), _stopped_by_signals(running), ExitStack() as beside:
        if gateway or shell:
            require_sdk("undodb worker with --gateway or --shell")
            from undodb.mcp import outside

            beside.enter_context(outside.defined(gateway, shell))
        if metrics_port is not None:
            beside.enter_context(_metrics(dsn, metrics_host.strip(), metrics_port, senders))
        for sender in senders:
            beside.enter_context(sender.after_work() if once else sender.beside_work())
        done = running.run_once() if once else running.run()
    if notified := sum(sender.sent for sender in senders):
        done["notified"] = notified
    summary = ", ".join(f"{name} {count:,}" for name, count in sorted(done.items()))
    answer(as_json, done, f"Finished: {summary}." if done else "Nothing was due.")
    if once and (failed := [sender.channel.name for sender in senders if sender.failures]):
        raise Failure(f"{' and '.join(failed)} could not be notified. The next run tries again.")


def _senders(dsn: str | None, urls: list[str], console_url: str) -> list["Sender"]:
    try:
        from undodb.notify import channels
        from undodb.notify.sender import Sender
    except ModuleNotFoundError as error:
        raise Failure(f"Notifications need {error.name}. Run: pip install 'undodb[notify]'") from None
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", console := console_url.strip().rstrip("/")):
        raise Failure(
            "--console-url is the console's address with no token, such as https://example.com/admin/undo.",
            Status.USAGE,
        )
    return [Sender(dsn, channel, console) for channel in channels.from_urls(urls)]


def _metrics(dsn: str | None, host: str, port: int, senders: list["Sender"]) -> AbstractContextManager[None]:
    try:
        from undodb.notify import metrics
    except ModuleNotFoundError as error:
        raise Failure(f"Metrics need {error.name}. Run: pip install 'undodb[metrics]'") from None
    return metrics.serving(dsn, host, port, senders)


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
