"""What the operator chose when starting the server. The model can change none of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from undodb.tasks.verifier import Judge, Rule


@dataclass(frozen=True)
class Settings:
    dsn: str | None = None
    actor: str = "mcp"
    query_timeout: float = 60
    """In seconds. With 0, the database's own `statement_timeout` holds."""
    elicits: bool = False
    approver_dsn: str | None = None
    """The operator's login that records the person's answers, if `dsn` is not one."""
    rules: Sequence[Rule] = ()
    judge: Judge | None = None
    allows_ddl: bool = True
    gateway: Path | None = None
    """The file of other servers whose tools it also serves."""
    shell: Path | None = None
    """The root of the shell tool."""

    @property
    def has_outside_tools(self) -> bool:
        return self.gateway is not None or self.shell is not None
