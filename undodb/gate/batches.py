"""A procedure that commits as it goes, run under one handle: see sql/gate/batches.sql."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from undodb._postgres import AnyError
from undodb.gate import scopes, wire
from undodb.gate.attempts import Held
from undodb.gate.verdicts import Verdict
from undodb.gate.wire import Dialogue, Result
from undodb.gate.writes import Outcome, Write
from undodb.models import Tier

_BEGIN = b"SELECT undodb._begin_batches($1, $2, $3)"
_FINISH = b"SELECT undodb._finish_batches($1, $2, $3)"


def run(write: Write) -> Dialogue[Outcome]:
    conn, overwritten = write.conn, wire.array(sorted(write.assessment.footprint.overwrites))
    begun = yield from scopes.ask(conn, _BEGIN, write.actor, overwritten, bool(write.approval))
    if "concerns" in begun:
        raise Held(begun | {"tier": Tier.REVERSIBLE, "effects": None, "is_counted": False, "is_held": True})
    try:
        results = yield from wire.exchange(conn, write.call.body)
    except AnyError as error:
        with suppress(AnyError):  # With the connection lost, each batch keeps its own handle.
            if verdict := (yield from _finish(write, begun, ())):
                error.add_note(f"The batches that it had committed have the handle {verdict['handle']}.")
        raise
    return Outcome(results, (yield from _finish(write, begun, results)))


def _finish(write: Write, begun: dict[str, Any], results: Sequence[Result]) -> Dialogue[Verdict | None]:
    options = write.options_given(results) | (write.approval or {})
    if not results:  # A call that failed may be sent again, under the same key or in the same task.
        options = {name: value for name, value in options.items() if name not in ("key", "digest")}
    verdict: Verdict | None = yield from scopes.ask(write.conn, _FINISH, begun, write.actor, options)
    return verdict
