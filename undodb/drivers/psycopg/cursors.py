"""Cursors that send everything through their connection's gate."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cache
from typing import Any, Self, cast

import psycopg
from psycopg import adapt, generators, pq
from psycopg._cursor_base import BaseCursor
from psycopg._server_cursor_base import ServerCursorMixin
from psycopg.abc import Params, PQGen, Query
from psycopg.client_cursor import ClientCursorMixin
from psycopg.pq.abc import PGresult
from psycopg.rows import Row

from undodb.drivers.psycopg.driver import AsyncDriver, Driver, Guarded
from undodb.drivers.psycopg.exchanges import converse
from undodb.errors import Refused
from undodb.gate import attempts, copies, scopes, wire
from undodb.gate.calls import Call, checked_key
from undodb.gate.flows import Flow, Native, T
from undodb.gate.routes import Done
from undodb.gate.wire import Command
from undodb.gate.writes import Write
from undodb.models import Action

AnyCursor = BaseCursor[Any, Any]
_BARE_EXECUTE = BaseCursor._execute_gen.__code__


def _reset(cursor: AnyCursor, query: Query | None) -> None:
    if cursor.closed:
        raise psycopg.InterfaceError("the cursor is closed")
    cursor._conn._check_connection_ok()
    cursor._reset()
    if query is None or cursor._last_query is not query:
        cursor._last_query = None
        cursor._tx = adapt.Transformer(cursor)
    if isinstance(cursor, _Guarded):
        cursor._action, cursor._replayed = None, False


def make_call(cursor: AnyCursor, query: Query, params: Params | None) -> Call:
    return Call.of(cursor._conn, [_converted(cursor, query, params)])


def _converted(
    cursor: AnyCursor,
    query: Query,
    params: Params | None,
    prepare: bool | None = None,
    binary: bool | None = None,
) -> Command:
    """Convert a query as the cursor would, so that the text that is judged is the text that is sent."""
    _reset(cursor, query)
    cursor._query = cursor._convert_query(query, params)
    return _command(cursor, cursor._query, prepare, binary)


def _read(conn: Guarded[Any], *sent: Command) -> Flow[Call]:
    """For a call that is about to run, so that bad syntax fails its transaction as it does in psycopg."""
    try:
        return Call.of_many(conn, sent)
    except psycopg.Error as error:
        if not isinstance(error, Refused):
            yield from conn._start_call()
            yield from scopes.fail_as_postgres(conn, error)
        raise


def _run(cursor: AnyCursor, sent: Sequence[Command], key: str | None) -> Flow[None]:
    conn = cursor._conn
    call = yield from _read(conn, *sent)
    if call.shape.copies_with_client:
        raise psycopg.ProgrammingError("COPY cannot be used with this method; use copy() instead")
    call.key = checked_key(key)
    yield from deliver(cursor, (yield from conn._guard.execute(conn, call)))


def _command(cursor: AnyCursor, converted: Any, prepare: bool | None, binary: bool | None) -> Command:
    result_format = cursor.format if binary is None else pq.Format(binary)
    if isinstance(cursor, ClientCursorMixin):
        return Command(
            converted.query, None, (), None, result_format, False
        )  # its parameters are in the text
    return Command(
        converted.query, converted.params, converted.types, converted.formats, result_format, prepare
    )


def deliver(cursor: AnyCursor, done: Done) -> Flow[None]:
    cursor._set_results(cast("list[PGresult]", done.results))
    if done.replayed_rows is not None:
        cursor._rowcount = done.replayed_rows
        if isinstance(cursor, _Guarded):
            cursor._action, cursor._replayed = done.make_action, True
        return
    if done.make_action is None:
        return
    guard = cursor._conn._guard
    for make_action in done.earlier_actions:
        yield from guard.announce(make_action())
    action = done.make_action() if guard.on_action else done.make_action
    if isinstance(cursor, _Guarded):
        cursor._action = action
    if not callable(action):
        yield from guard.announce(action)


def execute(
    cursor: AnyCursor,
    query: Query,
    params: Params | None,
    prepare: bool | None,
    binary: bool | None,
    key: str | None = None,
) -> Flow[None]:
    yield from _run(cursor, [_converted(cursor, query, params, prepare, binary)], key)
    cursor._last_query = query


def instead_of(generator: Any) -> Flow[None] | None:
    """The flow for an `execute` of a cursor that was made by hand, as psycopg does to look up types."""
    if getattr(generator, "gi_code", None) is not _BARE_EXECUTE:
        return None
    given = inspect.getgeneratorlocals(generator)
    return execute(*(given[name] for name in ("self", "query", "params", "prepare", "binary")))


def execute_for_first_rows(cursor: AnyCursor, query: str, key: str | None, most_rows: int) -> Flow[None]:
    """As `execute`, but each result keeps only its first rows."""
    return _run(cursor, [_converted(cursor, query, None)._replace(most_rows=most_rows)], key)


def run_approved(cursor: AnyCursor, request_id: str, identity: dict[str, Any]) -> Flow[None]:
    _reset(cursor, None)
    call, done = yield from cursor._conn._guard.run_approved(cursor._conn, request_id, identity)
    if len(call.sent) > 1:
        cursor._execmany_returning, cursor._rowcount = False, 0
    yield from deliver(cursor, done)


class _Guarded(BaseCursor[Any, Row]):
    _action: Action | Callable[[], Action] | None = None
    _replayed = False

    @property
    def replayed(self) -> bool:
        """Whether the last call ran nothing, because it had been made before under its key or in its task."""
        return self._replayed

    @property
    def action(self) -> Action | None:
        """The last call's action, or None if it changed nothing."""
        if callable(self._action):
            self._action = self._action()
        return self._action

    def _start_query(self, query: Query | None = None) -> PQGen[None]:
        """Reached only from psycopg's own stream, COPY and DECLARE, once the guard has let them through."""
        _reset(self, query)
        yield from psycopg.BaseConnection._start_query(self._conn)

    def _stream_fetchone_gen(self, first: bool) -> PQGen[PGresult | None]:
        result = yield from super()._stream_fetchone_gen(first)
        if result is None and self._pgconn.transaction_status != pq.TransactionStatus.ACTIVE:
            # libpq stays in single-row mode until its next query outside a pipeline.
            self._pgconn.send_query(b"")
            yield from generators.execute(self._pgconn)
        return result

    def _many(
        self, query: Query, params_seq: Iterable[Params], returning: bool, key: str | None
    ) -> Flow[None]:
        _reset(self, query)
        sent: list[Command] = []
        for params in params_seq:
            if self._query is None:
                self._query = self._convert_query(query, params)
            else:
                self._query.dump(params)
            sent.append(_command(self, self._query, True, None))
        self._execmany_returning = returning
        if not returning:
            self._rowcount = 0
        if not sent:
            yield from self._conn._start_call()
            return
        yield from _run(self, sent, key)

    def _only_reads(self, query: Query, params: Params | None) -> Flow[bool]:
        """Whether psycopg may run the query by itself."""
        call = yield from _read(self._conn, _converted(self, query, params))
        yield from self._conn._start_call()
        if call.is_script or not call.shape.body or call.shape.copies_with_client:
            return False
        return bool((yield from self._conn._guard.assess(self._conn, call)).is_plain_read)

    def _begin_copy(self, statement: Query, params: Params | None) -> Flow[Write | None]:
        if self._conn._pipeline:
            raise psycopg.NotSupportedError("COPY cannot be used in pipeline mode")
        with_client = psycopg.ClientCursor if isinstance(self, psycopg.Cursor) else psycopg.AsyncClientCursor
        _reset(self, None)
        if params or not isinstance(statement, str | bytes | psycopg.sql.Composable):
            merged = with_client._query_cls(self._tx)
            merged.convert(statement, params)
            statement = merged.query
        call = yield from _read(self._conn, _converted(self, statement, None))
        if call.is_script or not call.shape.copies_with_client:
            raise psycopg.ProgrammingError(
                "copy() should be used only with COPY ... TO STDOUT or COPY ... FROM STDIN statements"
            )
        write: Write | None = yield from copies.begin(self._conn._guard, self._conn, call)
        try:
            yield Native(self._start_copy_gen(copies.command(self._conn, call).query))
        except psycopg.Error as error:
            yield from self._abandon_copy(write, error)
            raise
        return write

    def _abandon_copy(self, write: Write | None, error: BaseException) -> Flow[None]:
        if write and not self._conn.closed and self._pgconn.transaction_status != pq.TransactionStatus.ACTIVE:
            yield scopes.recover(self._conn, write.scope, error)

    def _finish_copy(self, write: Write | None) -> Flow[None]:
        self._select_current_result(0)
        if write:
            self._action = yield from copies.finish(self._conn._guard, write)
            yield from self._conn._guard.announce(self.action)

    def _vouch_for_declare(self, query: Query, params: Params | None) -> Flow[None]:
        named: Any = self
        call = yield from _read(self._conn, _converted(self, named._make_declare_statement(query), params))
        if call.is_script:
            raise Refused("A named cursor takes one query. Send the other statements with execute().")
        yield from self._conn._start_call()
        yield from self._conn._guard.assess(self._conn, call)  # which refuses a cursor that may write


class Cursor(_Guarded[Row], psycopg.Cursor[Row]):
    _conn: Driver[Any]

    def execute(
        self,
        query: Query,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        self._conn._run(execute(self, query, params, prepare, binary, idempotency_key))
        return self

    def executemany(
        self,
        query: Query,
        params_seq: Iterable[Params],
        *,
        returning: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        self._conn._run(self._many(query, params_seq, returning, idempotency_key))

    def stream(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, size: int = 1
    ) -> Iterator[Row]:
        """As psycopg's, but what may write is run whole, and judged, before its first row is given."""
        if self._pgconn.pipeline_status or self._conn._run(self._only_reads(query, params)):
            yield from super().stream(query, params, binary=binary, size=size)
        else:
            yield from self.execute(query, params, binary=binary)

    @contextmanager
    def copy(
        self, statement: Query, params: Params | None = None, *, writer: Any = None
    ) -> Iterator[psycopg.Copy]:
        conn = self._conn
        with conn.lock:
            write = conn._drive(self._begin_copy(statement, params))
            try:
                with psycopg.Copy(self, writer=writer) as copy:
                    yield copy
            except BaseException as error:
                conn._drive(self._abandon_copy(write, error))
                raise
            conn._drive(self._finish_copy(write))


class AsyncCursor(_Guarded[Row], psycopg.AsyncCursor[Row]):
    _conn: AsyncDriver[Any]

    async def execute(
        self,
        query: Query,
        params: Params | None = None,
        *,
        prepare: bool | None = None,
        binary: bool | None = None,
        idempotency_key: str | None = None,
    ) -> Self:
        await self._conn._run(execute(self, query, params, prepare, binary, idempotency_key))
        return self

    async def executemany(
        self,
        query: Query,
        params_seq: Iterable[Params],
        *,
        returning: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        await self._conn._run(self._many(query, params_seq, returning, idempotency_key))

    async def stream(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, size: int = 1
    ) -> AsyncIterator[Row]:
        """As psycopg's, but what may write is run whole, and judged, before its first row is given."""
        rows: Any
        if self._pgconn.pipeline_status or await self._conn._run(self._only_reads(query, params)):
            async with aclosing(super().stream(query, params, binary=binary, size=size)) as rows:  # type: ignore[type-var]
                async for row in rows:
                    yield row
        else:
            async for row in await self.execute(query, params, binary=binary):
                yield row

    @asynccontextmanager
    async def copy(
        self, statement: Query, params: Params | None = None, *, writer: Any = None
    ) -> AsyncIterator[psycopg.AsyncCopy]:
        conn = self._conn
        async with conn.lock:
            write = await conn._drive(self._begin_copy(statement, params))
            try:
                async with psycopg.AsyncCopy(self, writer=writer) as copy:
                    yield copy
            except BaseException as error:
                await conn._drive(self._abandon_copy(write, error))
                raise
            await conn._drive(self._finish_copy(write))


def _read_only(conn: Guarded[Any], work: PQGen[T]) -> PQGen[T]:
    """Run one of psycopg's own generators so that the server rejects any write."""
    scope = scopes.TRANSACTION if conn._is_idle else scopes.SAVEPOINT
    yield from converse(conn, wire.exchange(conn, [scope.opening, Command(attempts.READ_ONLY)]))
    try:
        result = yield from work
    except Exception as error:
        yield from converse(conn, scopes.recover(conn, scope, error))
        raise
    yield from converse(conn, wire.exchange(conn, [scope.keeping]))
    return result


class _Named(ServerCursorMixin[Any, Row]):
    """A cursor that a function opened runs its query only as it is fetched, so that is done read-only."""

    _is_vouched = False

    def _fetch_gen(self, num: int | None) -> PQGen[list[Row]]:
        fetching = super()._fetch_gen(num)
        return fetching if self._is_vouched else _read_only(self._conn, fetching)

    def _scroll_gen(self, value: int, mode: str) -> PQGen[None]:
        scrolling = super()._scroll_gen(value, mode)
        return scrolling if self._is_vouched else _read_only(self._conn, scrolling)


class ServerCursor(_Named[Row], Cursor[Row], psycopg.ServerCursor[Row]):
    def execute(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, **kwargs: Any
    ) -> Self:
        self._conn._run(self._vouch_for_declare(query, params))
        psycopg.ServerCursor.execute(self, query, params, binary=binary, **kwargs)
        self._is_vouched = True
        return self

    executemany = psycopg.ServerCursor.executemany  # type: ignore[assignment]


class AsyncServerCursor(_Named[Row], AsyncCursor[Row], psycopg.AsyncServerCursor[Row]):
    async def execute(
        self, query: Query, params: Params | None = None, *, binary: bool | None = None, **kwargs: Any
    ) -> Self:
        await self._conn._run(self._vouch_for_declare(query, params))
        await psycopg.AsyncServerCursor.execute(self, query, params, binary=binary, **kwargs)
        self._is_vouched = True
        return self

    executemany = psycopg.AsyncServerCursor.executemany  # type: ignore[assignment]


@cache
def guarded(factory: type[Any], base: type[Any]) -> type[Any]:
    """The application's cursor class with the guard beneath it, so that its own overrides still run first."""
    if issubclass(factory, base):
        return factory
    if issubclass(base, factory):
        return base
    return type(factory.__name__, (factory, base), {})
