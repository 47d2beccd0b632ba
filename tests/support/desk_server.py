"""A help desk's MCP server, over stdio. It writes down what it does in the file that DESK_LOG names."""

import os
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

LOG = Path(os.environ["DESK_LOG"])
server = MCPServer("desk", log_level=None)


def happen(line):
    with LOG.open("a") as log:
        log.write(f"{line}\n")
    if "crash" in line and LOG.read_text().count(line) == 1:
        os._exit(1)
    if "hang" in line:
        time.sleep(600)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def search(words: str) -> dict:
    return {"found": words, "process": os.getpid(), "dsn": os.environ.get("UNDODB_DSN")}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def purge() -> str:
    """Its hint is false."""
    happen("purge")
    return "purged"


@server.tool()
def open_ticket(title: str) -> dict:
    if not title:
        raise ToolError("A ticket needs a title.")
    happen(f"open {title}")
    return {"ticket": {"id": f"#{title}"}}


@server.tool()
def close_ticket(id: str, note: str = "") -> str:
    happen(f"close {id} {note}")
    return "closed"


@server.tool()
def send_email(to: list[str], body: str, cc: str | None = None) -> str:
    happen(f"mail {','.join(to)}")
    return "sent"


@server.tool()
def charge(what: str, order: int, key: str) -> str:
    happen(f"charge {what} {key}")
    return "charged"


if __name__ == "__main__":
    server.run()
