"""psycopg's connections with the guard in them. Each method only starts a flow."""

# ruff: noqa: ASYNC109  # The timeout argument is psycopg's.

import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, TypedDict, TypeVar, Unpack, cast, overload
from uuid import UUID

from psycopg import sql
from psycopg.abc import Params, PQGen, Query
from psycopg.rows import Row, TupleRow

from undodb.drivers.psycopg import cursors
from undodb.drivers.psycopg.cursors import AsyncCursor, AsyncServerCursor, Cursor, ServerCursor
from undodb.drivers.psycopg.driver import AsyncDriver, Driver, Guarded
from undodb.gate import approvals, wire
from undodb.gate.calls import Call, checked_text
from undodb.gate.flows import Aside, Flow, single
from undodb.gate.guard import Guard
from undodb.models import Action, OnConflict, Preview, Request, ToolResult, UndoResult
from undodb.tasks import calling, compensating
from undodb.tasks.task import AsyncTask, Task
from undodb.tasks.tools import tool_of
from undodb.tasks.verifier import Judge, Rule

T = TypeVar("T")

_UNDO = b"SELECT undodb.undo($1::pg_catalog.text, $2, $3)"
_UNDO_ONLY = (
    b"SELECT undodb.undo_only($1::pg_catalog.text, $2::pg_catalog.text, $3::pg_catalog.text[], "
    b"$4::pg_catalog.jsonb, $5, $6)"
)
_SEARCH_ARGUMENTS = {"table": "tbl", "column": "column_name", "limit": "max_actions"}


class _SearchFilters(TypedDict, total=False):
    table: str
    column: str
    actor: str
    not_actor: str
    since: datetime
    until: datetime
    min_rows: int
    limit: int | None


class _Shared(Guarded[Row]):
    """What the sync and the async connection share."""

    _cursor_bases: tuple[Any, Any]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("cursor_factory", "server_cursor_factory"):
            value = cursors.guarded(value, self._cursor_bases[name == "server_cursor_factory"])
        super().__setattr__(name, value)

    @property
    def actor(self) -> str | None:
        """The name under which this connection's actions are recorded. None stands for the login role's."""
        return self._guard.actor

    def _preview(self, cursor: cursors.AnyCursor, query: Query, params: Params | None) -> Flow[Preview]:
        return (yield from self._guard.preview(self, cursors.make_call(cursor, query, params)))

    def _undo(self, call: bytes, handle: str | UUID, *arguments: object) -> Flow[UndoResult]:
        self._check_connection_ok()
        command = wire.own(self, call, _identifier(handle), *arguments)
        done = yield from self._guard.execute(self, Call.of(self, [command]))
        if done.make_action and done.replayed_rows is None:
            yield from self._guard.announce(done.make_action())
        return (yield from compensating.finish_undo(self, UndoResult(**wire.answer(self, done.results[0]))))

    def _run_approved(self, cursor: cursors.AnyCursor, given: str | UUID) -> Flow[Any]:
        request_id = _identifier(given)
        identity = yield Aside(lambda side: approvals.approved_call(side, request_id, self.actor))
        if "tool" in identity:
            return (yield from calling.call_approved(self, request_id, identity))
        yield from cursors.run_approved(cursor, request_id, identity)
        return cursor

    def _flow_for(self, awaited: object, timeout: float | None) -> Flow[Any] | None:
        """The flow that stands in for an argument of `wait`, or None if psycopg can take it as it is."""
        if not isinstance(awaited, Generator):
            request_id = _identifier(awaited.id if isinstance(awaited, Request) else awaited)
            return single(Aside(lambda side: approvals.wait(side, request_id, timeout)))
        return cursors.instead_of(awaited)


def _identifier(given: object) -> str:
    return str(given).replace("\0", "").strip().lower()


def _selection(
    table: str, columns: Sequence[str] | None, row_key: Mapping[str, Any] | None
) -> tuple[str | None, ...]:
    names = None if columns is None else wire.array([columns] if isinstance(columns, str) else columns)
    return table, names, None if row_key is None else json.dumps(dict(row_key), default=str)


def _as_of(table: str, moment: datetime) -> sql.Composed:
    return sql.SQL("SELECT * FROM undodb.as_of(NULL::{}, {})").format(
        sql.Identifier(*table.split(".")), moment
    )


def _search(text: str | None, filters: _SearchFilters) -> sql.Composed:
    arguments = (
        sql.SQL("{} => {}").format(sql.Identifier(_SEARCH_ARGUMENTS.get(name, name)), wanted)
        for name, wanted in {"text": text, **filters}.items()
    )
    return sql.SQL("SELECT * FROM undodb.search({})").format(sql.SQL(", ").join(arguments))


def _unless_none(**arguments: object) -> dict[str, Any]:
    """An application's own cursor class, or an older psycopg, need not know an argument until it is used."""
    return {name: value for name, value in arguments.items() if value is not None}


def _new_guard(actor: str | None, on_action: Any, on_approval: Any) -> Guard:
    if actor is not None:
        checked_text(actor, "An actor's name", 200, "support-bot")
    return Guard(actor, on_action, on_approval)


class Connection(_Shared[Row], Driver[Row]):
    """A psycopg connection on which every change gets an undo handle, or waits for a person."""

    _cursor_bases = (Cursor, ServerCursor)

    @classmethod
    def connect(  # type: ignore[override]
        cls,
        conninfo: str = "",
        *,
        actor: str | None = None,
        on_action: Callable[[Action], object] | None = None,
        on_approval: Callable[[Request], object] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Connect as psycopg does.

        `on_action` is told of each action. `on_approval` is given each new request before the call is held:
        the call runs if the request has been approved when it returns, or if it returns True.
        """
        guard = _new_guard(actor, on_action, on_approval)
        conn = super().connect(conninfo, **kwargs)
        conn._guard = guard
        try:
            conn._run(conn._check_install())
        except BaseException:
            conn.close()
            raise
        return conn

    def execute(
        self,
        query: Query,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool = False,
        idempotency_key: str | None = None,
    ) -> Cursor[Row]:
        """As psycopg's. Under a used `idempotency_key`, a write runs nothing and gives its first action."""
        cursor = cast("Cursor[Row]", self.cursor(binary=binary))
        return cursor.execute(query, params, prepare=prepare, **_unless_none(idempotency_key=idempotency_key))

    def call(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ToolResult:
        """Call a function that `undodb.tool` has decorated."""
        return self._run(calling.call(self, tool_of(tool), args, kwargs))

    def task(
        self,
        goal: str,
        *,
        key: str | None = None,
        rules: Iterable[Rule] = (),
        judge: Judge | None = None,
        staged: bool = False,
    ) -> Task:
        """What this connection does in the `with` block is verified together, then kept or rolled back."""
        return Task(self, goal, key, rules, judge, staged)

    def preview(self, query: Query, params: Params | None = None) -> Preview:
        """What the call would do. Changes nothing."""
        return self._run(self._preview(self.cursor(), query, params))

    def undo(
        self, handle: str | UUID, on_conflict: OnConflict | str = OnConflict.FAIL, *, dry_run: bool = False
    ) -> UndoResult:
        """Take back an action, a transaction or a task of this actor, as part of the present transaction."""
        return self._run(self._undo(_UNDO, handle, on_conflict, bool(dry_run)))

    def undo_only(
        self,
        handle: str | UUID,
        table: str,
        *,
        columns: Sequence[str] | None = None,
        row_key: Mapping[str, Any] | None = None,
        on_conflict: OnConflict | str = OnConflict.FAIL,
        dry_run: bool = False,
    ) -> UndoResult:
        """Take back one table, some of its columns or one of its rows. The rest stays undoable."""
        chosen = _selection(table, columns, row_key)
        return self._run(self._undo(_UNDO_ONLY, handle, *chosen, on_conflict, bool(dry_run)))

    def as_of(self, table: str, moment: datetime) -> Cursor[Row]:
        """The rows that `table`, or `schema.table`, had at that moment."""
        return self.execute(_as_of(table, moment))

    def search(self, text: str | None = None, **filters: Unpack[_SearchFilters]) -> Cursor[Row]:
        """The newest actions with `text` in a key or a value, as `undodb.search` gives them."""
        return self.execute(_search(text, filters))

    def run_approved(self, request_id: str | UUID) -> Any:
        """Run the call that a person has approved. Returns its cursor, or a tool's `ToolResult`."""
        return self._run(self._run_approved(self.cursor(), request_id))

    @overload  # type: ignore[override]
    def wait(self, request_id: str | UUID | Request, /, timeout: float | None = None) -> Request: ...
    @overload
    def wait(self, gen: PQGen[T], /, timeout: float | None = None, *, interval: float = ...) -> T: ...
    def wait(self, awaited: Any, /, timeout: float | None = None, **kwargs: Any) -> Any:
        """Return a request once it is answered or has expired, or as it stands after `timeout` seconds."""
        if (flow := self._flow_for(awaited, timeout)) is None:
            return super().wait(awaited, **_unless_none(timeout=timeout), **kwargs)
        return self._drive(flow) if isinstance(awaited, Generator) else self._run(flow)


class AsyncConnection(_Shared[Row], AsyncDriver[Row]):
    """The same as `Connection`, for asyncio. Its callbacks may be coroutine functions."""

    _cursor_bases = (AsyncCursor, AsyncServerCursor)

    @classmethod
    async def connect(  # type: ignore[override]
        cls,
        conninfo: str = "",
        *,
        actor: str | None = None,
        on_action: Callable[[Action], object] | None = None,
        on_approval: Callable[[Request], object] | None = None,
        **kwargs: Any,
    ) -> Self:
        guard = _new_guard(actor, on_action, on_approval)
        conn = await super().connect(conninfo, **kwargs)
        conn._guard = guard
        try:
            await conn._run(conn._check_install())
        except BaseException:
            await conn.close()
            raise
        return conn

    async def execute(
        self,
        query: Query,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool = False,
        idempotency_key: str | None = None,
    ) -> AsyncCursor[Row]:
        cursor = cast("AsyncCursor[Row]", self.cursor(binary=binary))
        return await cursor.execute(
            query, params, prepare=prepare, **_unless_none(idempotency_key=idempotency_key)
        )

    async def call(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ToolResult:
        return await self._run(calling.call(self, tool_of(tool), args, kwargs))

    def task(
        self,
        goal: str,
        *,
        key: str | None = None,
        rules: Iterable[Rule] = (),
        judge: Judge | None = None,
        staged: bool = False,
    ) -> AsyncTask:
        return AsyncTask(self, goal, key, rules, judge, staged)

    async def preview(self, query: Query, params: Params | None = None) -> Preview:
        return await self._run(self._preview(self.cursor(), query, params))

    async def undo(
        self, handle: str | UUID, on_conflict: OnConflict | str = OnConflict.FAIL, *, dry_run: bool = False
    ) -> UndoResult:
        return await self._run(self._undo(_UNDO, handle, on_conflict, bool(dry_run)))

    async def undo_only(
        self,
        handle: str | UUID,
        table: str,
        *,
        columns: Sequence[str] | None = None,
        row_key: Mapping[str, Any] | None = None,
        on_conflict: OnConflict | str = OnConflict.FAIL,
        dry_run: bool = False,
    ) -> UndoResult:
        chosen = _selection(table, columns, row_key)
        return await self._run(self._undo(_UNDO_ONLY, handle, *chosen, on_conflict, bool(dry_run)))

    async def as_of(self, table: str, moment: datetime) -> AsyncCursor[Row]:
        return await self.execute(_as_of(table, moment))

    async def search(self, text: str | None = None, **filters: Unpack[_SearchFilters]) -> AsyncCursor[Row]:
        return await self.execute(_search(text, filters))

    async def run_approved(self, request_id: str | UUID) -> Any:
        return await self._run(self._run_approved(self.cursor(), request_id))

    @overload  # type: ignore[override]
    async def wait(self, request_id: str | UUID | Request, /, timeout: float | None = None) -> Request: ...
    @overload
    async def wait(self, gen: PQGen[T], /, timeout: float | None = None, *, interval: float = ...) -> T: ...
    async def wait(self, awaited: Any, /, timeout: float | None = None, **kwargs: Any) -> Any:
        if (flow := self._flow_for(awaited, timeout)) is None:
            return await super().wait(awaited, **_unless_none(timeout=timeout), **kwargs)
        return await (self._drive(flow) if isinstance(awaited, Generator) else self._run(flow))


connect = Connection[TupleRow].connect
