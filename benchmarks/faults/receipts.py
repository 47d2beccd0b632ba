"""An effect outside the database. Like a real service, it acts once on a key, and remembers a voided one."""

from collections import Counter
from pathlib import Path

import undodb


def void_receipt(call: undodb.ToolCall) -> None:
    Path(f"{call.result}.void").touch()


@undodb.tool(tier="compensable", compensate=void_receipt)
def issue_receipt(folder: str, goal: str, idempotency_key: str = "") -> str:
    path = Path(folder, f"{goal}@{idempotency_key}")
    path.touch()
    return str(path)


def valid_receipts(folder: Path) -> Counter[str]:
    """How many each task has."""
    names = {path.name for path in folder.glob("*@*")}
    return Counter(
        name.partition("@")[0] for name in names if f"{name.removesuffix('.void')}.void" not in names
    )
