"""Carries out an undo for a command: asks if it takes others' work, and tells the outcome or the way on."""

from collections.abc import Sequence
from dataclasses import dataclass

from undodb._shared import times
from undodb._shared.database import Connection, rows, schema_changes, value
from undodb._shared.text import counted, sentence, shortened, visible, who
from undodb.cli import render
from undodb.cli.confirming import confirm
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import emit
from undodb.cli.terminal import progress, say
from undodb.errors import Conflict
from undodb.models import UndoResult

_MOST_DEPENDANTS = 20
_WAYS_ON = {
    "merge": "To undo only the columns that it changed, run: {again} --on-conflict merge",
    "merge_or_skip": "To undo all that can be, and list the rest, run: {again} --on-conflict merge_or_skip",
    "cascade": "To undo the later work too, an operator can run: {again} --on-conflict cascade",
}


@dataclass(frozen=True)
class Undoing:
    call: str
    """SQL whose last parameter is dry_run."""
    params: Sequence[object]
    again: str | None = None
    """The command without its --on-conflict, if it takes one."""
    target: str | None = None
    actor: str | None = None
    asks: bool = False

    def carry_out(self, conn: Connection, *, dry_run: bool, as_json: bool) -> None:
        try:
            agreed = self._agreed_actors(conn, as_json) if self.asks and not dry_run else None
            result = self._run(conn, dry_run, agreed)
        except Conflict as conflict:
            raise self._refused(conflict, as_json) from None
        if as_json:
            emit(result)
            return
        described = self.target if dry_run else result.handle
        changes = schema_changes(conn, described) if described else []
        calls = rows(conn, "SELECT * FROM undodb.effects WHERE undone_by = %s", [result.handle])
        if agreed is None:
            _list_dependants(result)
        render.undone(result, changes, calls, dry_run=dry_run)

    def _agreed_actors(self, conn: Connection, as_json: bool) -> set[str]:
        rehearsed = self._run(conn, True, None)
        if rehearsed.taken_from:
            if not as_json:
                _list_dependants(rehearsed)
            confirm(f"This takes back {_whose(rehearsed)}.", "Go ahead?", "nothing was changed")
        return set(rehearsed.taken_from)

    def _run(self, conn: Connection, dry_run: bool, agreed: set[str] | None) -> UndoResult:
        with progress("Undoing") as report, conn.transaction():
            conn.add_notice_handler(lambda notice: report(notice.message_primary or ""))
            conn.execute("SET LOCAL undodb.progress = on")
            if self.actor is not None:
                conn.execute("SELECT undodb.begin_action(%s)", [self.actor])
            result = UndoResult(**value(conn, self.call, [*self.params, dry_run]))
            if agreed is not None and not result.taken_from.keys() <= agreed:
                raise Failure(
                    f"By now it would take back {_whose(result)}. Nothing was changed. Run it again.",
                    Status.CONFLICT,
                )
            return result

    def _refused(self, conflict: Conflict, as_json: bool) -> Failure:
        """The server's message gives the next step in SQL, and this one on the command line."""
        found = conflict.conflicts
        if as_json:
            emit({"conflicts": found})
        elif len(found) > 1:
            render.conflicts(found)
        if not found or found[0].table_name is None or self.again is None:
            return Failure(str(conflict), Status.CONFLICT)
        first, others = found[0], " Other rows conflict too." if len(found) > 1 else ""
        if first.next in _WAYS_ON:
            way_on = _WAYS_ON[first.next].format(again=self.again)
        else:
            way_on = (
                "Undo the later change first. To copy the old rows out, an operator can run: "
                f"undodb salvage {self.target or 'HANDLE'} --into rescued"
            )
        return Failure(
            f"Conflict in {render.located(first.table_name, first.key)}: {sentence(first.reason)}{others} "
            f"Nothing was changed. {way_on}",
            Status.CONFLICT,
        )


def _whose(result: UndoResult) -> str:
    return ", ".join(
        f"{counted(count, 'action')} of {visible(actor)}" for actor, count in result.taken_from.items()
    )


def _list_dependants(result: UndoResult) -> None:
    if not result.taken_from:
        return
    say(("Whose work goes with it: ", "bold"), _whose(result))
    for action in result.dependants[:_MOST_DEPENDANTS]:
        did = shortened(" ".join((action.statement or "").split()), 60)
        when = times.shown(action.created_at)
        say("  ", (action.handle, "cyan"), f"  {when}  {who(action.actor, action.db_user)}  ", (did, "dim"))
    if (more := sum(result.taken_from.values()) - _MOST_DEPENDANTS) > 0:
        say((f"  and {more:,} more", "dim"))
