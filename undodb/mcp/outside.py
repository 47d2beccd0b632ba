"""The shell and the gateway's tools, with a worker that sends their held calls and compensates them."""

import hashlib
import inspect
import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg
from mcp import types

from undodb._shared.dsn import conninfo
from undodb.mcp import gateway, replies
from undodb.mcp.offers import Offer
from undodb.mcp.settings import Settings
from undodb.tasks.tools import tool_of
from undodb.tasks.worker import Worker

_SHELL = "shell"
_SHELL_ARGUMENTS = {
    "type": "object",
    "properties": {
        "command": {"type": "string", "description": "For bash."},
        "network": {"type": "boolean", "default": False},
        "paths": {"type": "array", "items": {"type": "string"}, "default": []},
    },
    "required": ["command"],
    "additionalProperties": False,
}

_log = logging.getLogger(__name__)


@contextmanager
def defined(
    gateway_file: Path | None, shell_root: Path | None, taken: Collection[str] = ()
) -> Iterator[list[Offer]]:
    """Meanwhile any worker in this process has these tools."""
    offers = [] if shell_root is None else [_shell(shell_root)]
    with ExitStack() as closing:
        if gateway_file is not None:
            offers += closing.enter_context(gateway.opened(gateway_file, [*taken, *[_SHELL] * len(offers)]))
        yield offers


@contextmanager
def served(settings: Settings, taken: Collection[str]) -> Iterator[dict[str, Offer]]:
    with defined(settings.gateway, settings.shell, taken) as offers, ExitStack() as closing:
        if offers:
            tools: list[Any] = [offer.tool for offer in offers]
            worker = Worker(conninfo(settings.dsn), tools)
            thread = threading.Thread(target=_work, args=[worker], name="undodb-worker", daemon=True)
            thread.start()
            closing.callback(thread.join)
            closing.callback(worker.stop)
        yield {offer.definition.name: offer for offer in offers}


def _work(worker: Worker) -> None:
    try:
        worker.run()
    except psycopg.Error as error:
        _log.error("Held calls and compensations now wait for undodb worker, since ours stopped: %s", error)


def _shell(root: Path) -> Offer:
    from undodb.shell import Shell  # It needs a POSIX system.

    # Servers for other folders may share the database, and their workers must leave these calls alone.
    shell = Shell(root, f"shell-{hashlib.sha256(bytes(root.resolve())).hexdigest()[:8]}")
    description = f"{inspect.getdoc(shell.run)}\n\nThe root is {shell.root}."
    definition = types.Tool(
        name=_SHELL, title="Run a command", description=description, input_schema=_SHELL_ARGUMENTS
    )
    return Offer(definition, tool_of(shell.run), shown=replies.result)
