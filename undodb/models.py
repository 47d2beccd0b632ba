"""The results that undodb hands back. All are frozen."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict


class Tier(StrEnum):
    """How far an action can be taken back."""

    SAFE = "safe"
    REVERSIBLE = "reversible"
    COMPENSABLE = "compensable"
    IRREVERSIBLE = "irreversible"


class UndoStatus(StrEnum):
    UNDONE = "undone"
    ALREADY_UNDONE = "already_undone"
    PARTIAL = "partial"
    COMPENSATING = "compensating"


class OnConflict(StrEnum):
    """What an undo does about a row that was changed later."""

    FAIL = "fail"
    SKIP = "skip"
    MERGE = "merge"
    MERGE_OR_SKIP = "merge_or_skip"
    MERGE_BY_COLUMN = "merge_by_column"
    CASCADE = "cascade"


class RequestStatus(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    USED = "used"
    EXPIRED = "expired"


class TaskState(StrEnum):
    OPEN = "open"
    IN_REVIEW = "in_review"
    KEPT = "kept"
    ROLLED_BACK = "rolled_back"
    NEEDS_ATTENTION = "needs_attention"


class EffectState(StrEnum):
    HELD = "held"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    UNKNOWN = "unknown"
    CANCELLED = "cancelled"
    COMPENSATING = "compensating"
    COMPENSATED = "compensated"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Classification(_Frozen):
    """What a statement's text alone says about it."""

    tier: Tier
    destructive: bool
    reasons: list[str]
    tables: list[str]


class TableEffect(_Frozen):
    """What an action does to one table."""

    table: str
    rows: int
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    share: float | None = None
    """The part of the table that is updated or deleted, from 0 to 1. An estimate on large tables."""
    cascade: bool = False
    """The statement does not name this table: a foreign key, trigger, view or function reaches it."""
    recorded: bool = True


class RowChange(_Frozen):
    """One row, before and after."""

    table_name: str
    op: str
    key: dict[str, Any] | None
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class Preview(_Frozen):
    """What a statement does. `rows` is None where a dry run would be unsafe."""

    tier: Tier
    reasons: list[str] = []
    rows: int | None = None
    tables: list[TableEffect] = []
    schema_changes: list[str] = []
    """Such as "drops view public.owing", for every object that it reaches."""
    sample: list[RowChange] = []
    needs_approval: bool = False
    """True for what is irreversible, and for a reversible change that passes `max_rows`."""


class Action(_Frozen):
    """One unit of undo."""

    handle: str
    transaction: str
    tier: Tier
    rows: int
    preview: Preview
    undo_until: datetime | None


class RowConflict(_Frozen):
    """Something that stands in an undo's way. An action that cannot be reversed has its `handle` here."""

    table_name: str | None = None
    key: dict[str, Any] | None = None
    reason: str
    changed_by: str | None = None
    handle: str | None = None
    column: str | None = None
    """The column that has moved on. Its values `before` the action, `after` it and at `present` follow."""
    before: Any = None
    after: Any = None
    present: Any = None
    action: str | None = None
    """The handle of the later action that is in the way."""
    next: str | None = None
    """What would get furthest: merge, merge_or_skip, cascade or salvage."""


class Dependant(_Frozen):
    """A later action that a cascade or a rewind takes back."""

    handle: str
    actor: str
    db_user: str
    created_at: datetime
    statement: str | None = None


class UndoResult(_Frozen):
    """The outcome of an undo. `handle` is the undo's own, and undoing that redoes the change."""

    status: UndoStatus
    handle: str | None
    rows: int
    skipped: list[RowConflict] = []
    dry_run: bool = False
    """Nothing was changed: the other fields say what an undo would do."""
    dependants: list[Dependant] = []
    """The first 1,000 later actions that a cascade or a rewind takes back."""
    taken_from: dict[str, int] = {}
    """How many of those actions, in all, each actor loses."""


class Request(_Frozen):
    """A call that waits for a person, or did."""

    id: str
    status: RequestStatus
    actor: str
    db_user: str
    statement: str
    parameters: list[list[str | None]] | None = None
    reasons: list[str]
    preview: Preview
    created_at: datetime
    expires_at: datetime
    decided_by: str | None = None
    decided_at: datetime | None = None
    reason: str | None = None


class ToolCall(_Frozen):
    """One journaled call, as its tool and its compensation see it."""

    tool: str
    args: dict[str, Any]
    result: Any = None
    idempotency_key: str
    """The same for every attempt at the call. Its compensation has a key of its own."""
    handle: str
    """The effect's handle, which is also the key under which the call itself is sent."""
    saved: Any = None
    """What the tool's `save` function returned before the call started."""


class ToolResult(_Frozen):
    """What `conn.call` returns. A held call has no value, and a safe one has no action."""

    value: Any
    action: Action | None


class Effect(_Frozen):
    """A journaled tool call: a row of `undodb.effects`."""

    handle: str
    task: str | None
    actor: str
    db_user: str
    tool: str
    args: dict[str, Any]
    tier: Tier
    state: EffectState
    result: Any = None
    error: str | None = None
    attempts: int = 0
    created_at: datetime
    due_at: datetime | None = None
    undone_by: str | None = None
    resolved_by: str | None = None


class NetEffect(_Frozen):
    """What a task leaves changed in one table. Each row counts once, however often it was written."""

    table: str
    inserted: int = 0
    updated: int = 0
    repointed: int = 0
    """Only their foreign keys changed, and to other rows."""
    moved: int = 0
    """They left, and live on under another key or in another table."""
    lost: int = 0
    columns: list[str] | None = []
    """Those that changed in rows that stay. None if the rows were not compared: the counts are then gross."""
    dropped_columns: list[str] = []
    is_dropped: bool = False

    @property
    def rows(self) -> int:
        return self.inserted + self.updated + self.repointed + self.moved + self.lost


class FileChange(_Frozen):
    """What a tool call did to one file. None is no file, except that a move has a `source` and no `after`."""

    path: str
    before: bytes | None
    after: bytes | None
    source: str | None = None


class TaskReport(_Frozen):
    """What a task really did, for its rules and its judge. What it has undone itself is left out."""

    handle: str
    goal: str
    actor: str
    statements: list[str] = []
    """Those that changed something, oldest first, with no literals."""
    rows: int = 0
    tables: list[TableEffect] = []
    schema_changes: list[str] = []
    changes: list[RowChange] = []
    """The first changed rows of each statement, masked. `rows` says how many there are in all."""
    effects: list[Effect] = []
    net: list[NetEffect] = []


class Verdict(_Frozen):
    """A judge's answer."""

    keep: bool
    reason: str = ""
    ask: bool = False
    """With `keep` false: a person decides, and the task is not rolled back."""
