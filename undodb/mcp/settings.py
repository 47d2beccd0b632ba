"""What the operator chose when starting the server. The model can change none of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from undodb.models import TaskReport


@dataclass(frozen=True)
class Settings:
    dsn: str | None = None
    actor: str = "mcp"
    query_timeout: float = 60
    """In seconds. With 0, the database's own `statement_timeout` holds."""
    elicits: bool = False
    approver_dsn: str | None = None
    """The operator's login that records the person's answers, if `dsn` is not one."""
    rules: Sequence[Callable[[TaskReport], Any]] = ()
    judge: Callable[[TaskReport], Any] | None = None
    requires_task: bool = False
