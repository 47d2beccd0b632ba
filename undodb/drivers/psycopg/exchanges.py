"""Carries out the gate's exchanges with libpq's pipeline mode and psycopg's prepared statements."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias, cast

import psycopg
from psycopg import BaseConnection, generators, pq
from psycopg._preparing import Prepare
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult

from undodb.gate import wire
from undodb.gate.wire import Command, Dialogue, T

_Connection: TypeAlias = BaseConnection[Any]
_FAILED = pq.ExecStatus.FATAL_ERROR
_UNCACHED = b"uncached"


def converse(conn: _Connection, dialogue: Dialogue[T]) -> PQGen[T]:
    """The dialogue as one generator, which psycopg finishes even after Ctrl-C has cancelled its query."""
    results: Any = None
    failure = None
    while True:
        try:
            commands, prepare, _ = dialogue.send(results) if failure is None else dialogue.throw(failure)
        except StopIteration as finished:
            return cast(T, finished.value)
        try:
            results, failure = (yield from _exchange(conn, commands, prepare=prepare)), None
        except Exception as error:
            failure = error


def _exchange(conn: _Connection, commands: Sequence[Command], *, prepare: bool) -> PQGen[list[PGresult]]:
    if not commands:
        yield from _settle(conn)
        return []
    pgconn = conn.pgconn
    if conn._pipeline is None:
        pgconn.enter_pipeline_mode()
    sent: list[tuple[Any, Prepare, bytes]] = []
    results: list[PGresult] = []
    unsendable = None
    try:
        try:
            for command in commands:
                sent.append(_send(conn, command, prepare=prepare))
        except psycopg.OperationalError as error:  # such as too many parameters
            unsendable = error
        pgconn.pipeline_sync()
        yield from generators.send(pgconn)
        yield from _receive(conn, commands, sent, results)
        if conn._pipeline is None:
            pgconn.exit_pipeline_mode()
    except BaseException as error:
        # With results unread, the next call would be given this one's. A server that hung up said why first.
        _abandon(conn)
        if isinstance(error, psycopg.OperationalError):
            _raise_first_error(conn, commands, results)
        raise
    _raise_first_error(conn, commands, results)
    if unsendable:
        raise unsendable
    if conn._prepared._to_flush:
        yield from conn._prepared.maintain_gen(conn)
        yield from _settle(conn)
    return results


def _settle(conn: _Connection) -> PQGen[None]:
    if conn._pipeline is not None:
        yield from conn._pipeline._sync_gen()


def _send(conn: _Connection, command: Command, *, prepare: bool) -> tuple[Any, Prepare, bytes]:
    pgconn = conn.pgconn
    cached: Any = command
    query, params, types, formats, result_format, wanted, is_own, _, _ = command
    if is_own and wanted is False:
        # psycopg drops all its prepared statements when it sees a ROLLBACK, which a dry run should not cost.
        pgconn.send_query_params(query, params)
        return None, Prepare.NO, _UNCACHED
    prepared = conn._prepared
    may_prepare = prepare and wanted is not False and prepared.prepare_threshold is not None
    # The usual case, in one look at psycopg's cache where its own methods take three.
    if may_prepare and (name := prepared._names.get(key := (query, types))):
        prepared._names.move_to_end(key)
        pgconn.send_query_prepared(name, params, formats, result_format)
        return None, Prepare.YES, name
    state, name = prepared.get(cached, wanted if prepare else False)
    if params and len(params) > 65535:
        state = (
            Prepare.NO
        )  # libpq would take the Parse and then refuse the Bind, leaving a result unaccounted for
    if state is Prepare.NO:
        pgconn.send_query_params(query, params, types or None, formats, result_format)
    else:
        if state is Prepare.SHOULD:
            pgconn.send_prepare(name, query, types or None)
        pgconn.send_query_prepared(name, params, formats, result_format)
    return prepared.maybe_add_to_cache(cached, state, name), state, name


def _receive(
    conn: _Connection,
    commands: Sequence[Command],
    sent: list[tuple[Any, Prepare, bytes]],
    results: list[PGresult],
) -> PQGen[None]:
    pgconn = conn.pgconn
    for command, (key, state, name) in zip(commands, sent, strict=False):
        parsed = (yield from generators.fetch_many(pgconn)) if state is Prepare.SHOULD else None
        most = command.most_rows
        if not (
            fetched := (yield from _fetch_first(pgconn, most) if most else generators.fetch_many(pgconn))
        ):
            raise psycopg.OperationalError("the connection is lost")
        if name is not _UNCACHED:
            conn._prepared.validate(key, state, name, fetched)
        results.append(parsed[0] if parsed and parsed[0].status == _FAILED else _only(fetched))
    # An implicit transaction commits at the sync, and may fail there.
    while (last := (yield from generators.fetch_many(pgconn))) and last[0].status == _FAILED:
        results.append(last[0])
    if not last:
        raise psycopg.OperationalError("the connection is lost")


def _fetch_first(pgconn: PGconn, most_rows: int) -> PQGen[list[PGresult]]:
    """The first chunk of a command's rows, or its error."""
    # libpq refuses if it is too old or has no rows to come, and the result is then read whole.
    with suppress(psycopg.NotSupportedError, psycopg.OperationalError):
        pgconn.set_chunked_rows_mode(most_rows)
    kept: list[PGresult] = []
    while result := (yield from generators.fetch(pgconn)):
        if not kept or result.status == _FAILED:
            kept = [result]
    return kept


def _only(results: list[PGresult]) -> PGresult:
    if len(results) > 1 and results[-1].status != _FAILED:
        raise psycopg.InternalError("got several results for one statement")
    return results[-1]


def _abandon(conn: _Connection) -> None:
    if conn.pgconn.status == pq.ConnStatus.OK:
        conn.pgconn.finish()


def _raise_first_error(conn: _Connection, commands: Sequence[Command], results: list[PGresult]) -> None:
    for position, result in enumerate(results):
        if result.status != _FAILED:
            continue
        error = psycopg.errors.error_from_result(result, encoding=conn.pgconn._encoding)
        if position < len(commands):
            wire.check_installed(commands[position], error)
        raise error
