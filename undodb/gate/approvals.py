"""Asking a person. These flows run outside the caller's transaction."""

import time
from contextlib import suppress
from typing import Any

from undodb.errors import ApprovalRequired, Denied, Error, Expired, Refused, UnknownHandle
from undodb.gate import wire
from undodb.gate.flows import AnyConnection, Flow, Sleep
from undodb.gate.journal import Journal
from undodb.models import Preview, Request, RequestStatus

_POLL_SECONDS = 0.1

_FETCH = b"SELECT pg_catalog.to_jsonb(r) FROM undodb.requests r WHERE id OPERATOR(pg_catalog.=) $1"
_STATUS = b"SELECT pg_catalog.to_jsonb(status) FROM undodb.requests WHERE id OPERATOR(pg_catalog.=) $1"
_REQUEST = b"SELECT pg_catalog.to_jsonb(undodb._request_approval($1, $2, $3, $4, $5, $6))"
_SPEND = b"SELECT pg_catalog.to_jsonb(undodb._spend_approval($1, $2, $3, $4))"
_APPROVED_CALL = b"SELECT undodb._approved_call($1, $2)"
_APPROVE = b"SELECT NULL FROM undodb.approve($1::pg_catalog.text)"
_DENY = b"SELECT NULL FROM undodb.deny($1::pg_catalog.text)"


def fetch(conn: AnyConnection, request_id: str) -> Flow[Request]:
    found = yield wire.ask(conn, _FETCH, request_id)
    if found is None:
        raise UnknownHandle(
            f"No request of yours has the id {request_id[:80]!r}. Look it up in undodb.requests."
        )
    return Request(**found)


def request(
    conn: AnyConnection,
    actor: str | None,
    identity: dict[str, Any],
    redacted: str,
    tables: list[str],
    preview: Preview,
    outgrown: str | None,
) -> Flow[Request]:
    """The request that stands for this call, which is made now if none does."""
    shown = preview.model_dump(mode="json")
    request_id = yield wire.ask(
        conn, _REQUEST, actor, identity, redacted, wire.array(tables), shown, outgrown
    )
    return (yield from fetch(conn, request_id))


def take_answer(conn: AnyConnection, request_id: str, answer: object) -> Flow[Request]:
    """Record what `on_approval` returned: True approves, False denies, and anything else decides nothing."""
    if isinstance(answer, bool) and (yield wire.ask(conn, _STATUS, request_id)) == RequestStatus.PENDING:
        with suppress(Refused):  # only an operator's answer counts
            yield wire.ask(conn, _APPROVE if answer else _DENY, request_id)
    return (yield from fetch(conn, request_id))


def spend(
    conn: AnyConnection, request_id: str, actor: str | None, identity: dict[str, Any], task: Journal | None
) -> Flow[bool]:
    return bool((yield wire.ask(conn, _SPEND, request_id, actor, identity, task and task.handle)))


def approved_call(conn: AnyConnection, request_id: str, actor: str | None) -> Flow[dict[str, Any]]:
    identity: dict[str, Any] | None = yield wire.ask(conn, _APPROVED_CALL, request_id, actor)
    if identity is None:
        raise why_not_approved((yield from fetch(conn, request_id)))
    return identity


def wait(conn: AnyConnection, request_id: str, timeout: float | None) -> Flow[Request]:
    # Polling, because LISTEN does not work through a pooler in transaction mode.
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while (yield wire.ask(conn, _STATUS, request_id)) == RequestStatus.PENDING:
        if (left := deadline - time.monotonic()) <= 0:
            break
        yield Sleep(min(left, _POLL_SECONDS))
    return (yield from fetch(conn, request_id))


def why_not_approved(request: Request) -> Error:
    match request.status:
        case RequestStatus.PENDING:
            held = ApprovalRequired(
                f"A person must approve this call: {'; '.join(request.reasons)}. Nothing was changed. "
                f"Ask them to run `undodb approve {request.id}`, then send the same call again."
            )
            held.request = request
            return held
        case RequestStatus.DENIED:
            why = f": {request.reason}" if request.reason else ""
            denied = Denied(
                f"{request.decided_by} denied this call{why}. Do not send it again; ask them what to do."
            )
            denied.request, denied.reason = request, request.reason
            return denied
        case RequestStatus.EXPIRED:
            return Expired(f"Request {request.id} has expired. Send the call again to ask anew.")
    return Refused(
        f"The approval {request.id} has been used, or no longer fits its call. An approval works once: "
        "look in undodb.history before you send the call again."
    )
