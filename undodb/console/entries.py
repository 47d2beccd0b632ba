"""Rows of the history, with what lists of actions say about them."""

from collections.abc import Sequence

from undodb._shared.database import Connection, Row, rows
from undodb._shared.text import counted, gravest
from undodb._shared.timeline import single_changes
from undodb.console import diffs

# All but "rows", which the outline counts anyway.
HISTORY = """
    SELECT handle, transaction, task, actor, db_user, tier, statement, created_at, undo_until, undoes,
           undone_by, approved_by, reasons, state, role, end_user, application
    FROM undodb._history_of(%(handles)s::text[])
"""
EFFECTS = """
    SELECT e.*,
           EXISTS (SELECT FROM undodb.tasks t WHERE t.handle = e.task AND ended_at IS NULL) AS is_task_open,
           EXISTS (SELECT FROM undodb.tasks t
                   WHERE t.handle = e.task AND ended_at IS NULL AND review_until IS NOT NULL
           ) AS is_task_in_review
    FROM undodb.effects e
"""
_OUTLINES = """
    SELECT o.*, e.tool, e.state AS effect_state, f.reason AS why_final
    FROM undodb._outlines(%(handles)s::text[]) o
    LEFT JOIN (SELECT * FROM undodb.effects WHERE handle = ANY (%(handles)s::text[])) e
      ON e.handle = o.handle COLLATE "C"
    LEFT JOIN undodb._final_calls(%(handles)s::text[]) f ON f.handle = o.handle COLLATE "C"
"""
_PAST = {"drops": "Dropped", "creates": "Created", "renames": "Renamed", "changes": "Changed"}
_OPERATIONS = ("inserted", "updated", "deleted")


def described(conn: Connection, history: Sequence[Row]) -> list[Row]:
    """Adds each action's outline, headline and badge, and its row if it has just one.

    One that was purged meanwhile is left out.
    """
    found = rows(conn, _OUTLINES, {"handles": [entry["handle"] for entry in history]})
    outlines = {outline["handle"]: outline for outline in found}
    entries = [entry | outlines[entry["handle"]] for entry in history if entry["handle"] in outlines]
    for entry in entries:
        entry["rows"] = sum(table[verb] for table in entry["tables"] for verb in _OPERATIONS)
        entry["is_redo"] = entry["is_undo"] and entry["put_back"] > 0 and not entry["took_back"]
        entry |= {"headline": _headline(entry), "badge": _badge(entry)}
    changes = single_changes(conn, [entry for entry in entries if not entry["schema_changes"]])
    for entry in entries:
        change = changes.get(entry["handle"])
        entry["change"] = change and change | {"summary": diffs.summary(change)}
    return entries


def named(conn: Connection, handles: Sequence[str]) -> list[Row]:
    query = f"{HISTORY} WHERE handle = ANY (%(handles)s::text[]) ORDER BY created_at"
    return described(conn, rows(conn, query, {"handles": list(handles)}))


def _headline(entry: Row) -> str:
    if entry["is_undo"]:
        verb, count = ("redid", entry["put_back"]) if entry["is_redo"] else ("undid", entry["took_back"])
        return f"{'partly ' if entry['in_part'] else ''}{verb} {counted(count, 'action')}".capitalize()
    if entry["tool"]:
        return f"Called {entry['tool']}"
    if entry["schema_changes"]:
        verb, _, rest = gravest(entry["schema_changes"]).partition(" ")
        return f"{_PAST.get(verb, verb)} {rest}"
    if not entry["rows"]:
        return "Made a change that was not recorded" if entry["tier"] == "irreversible" else "Changed rows"
    done = [verb for verb in _OPERATIONS if any(table[verb] for table in entry["tables"])]
    return f"{done[0].capitalize() if len(done) == 1 else 'Changed'} {counted(entry['rows'], 'row')}"


def _badge(entry: Row) -> str | None:
    """What sets it apart from an action that is in effect and can be undone."""
    if entry["effect_state"] not in (None, "done"):
        return str(entry["effect_state"])
    if entry["state"] != "in_effect":
        return str(entry["state"])
    if entry["why_final"]:
        return "irreversible"
    if entry["tier"] != "reversible":
        return None if entry["is_undo"] else str(entry["tier"])
    return None if entry["undo_until"] else "erased"
