"""How diffs, previews, requests and history look to a person."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import unified_diff
from itertools import islice
from typing import Any

from undodb._shared import exact_json, times
from undodb._shared.database import Row
from undodb._shared.text import counted, extent, gravest, percentage, shortened, where_they_differ, who
from undodb.cli.terminal import Part, aligned, flow, quote, say, table, width
from undodb.models import (
    Action,
    Preview,
    Request,
    RowChange,
    RowConflict,
    TableEffect,
    UndoResult,
    UndoStatus,
)

_STATE_STYLES = {
    "needs_attention": "bold red",
    "unknown": "bold red",
    "failed": "red",
    "kept": "green",
    "done": "green",
}
_TIER_STYLES = {"safe": "green", "reversible": "green", "compensable": "yellow", "irreversible": "bold red"}
_LONGEST_VALUE = 200
_LONGEST_IN_LISTING = 40
_MOST_CONFLICTS = 20
_MOST_SCHEMA_CHANGES = 20
_CHANGE_STYLES = {"drops": "red", "creates": "green"}
_DIFF_STYLES = {"-": "red", "+": "green"}
_MASKED = "***"


def _value(value: object) -> str:
    return "NULL" if value is None else exact_json.dumps(value, only_ascii=False)


def _pairs(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={shortened(_value(item), _LONGEST_VALUE)}" for name, item in values.items()]


def located(table_name: str | None, key: Mapping[str, Any] | None) -> str:
    return " ".join(filter(None, [table_name, *_pairs(key or {})]))


def diff(changes: Iterable[RowChange]) -> None:
    for change in changes:
        place = located(change.table_name, change.key)
        if change.before is not None and change.after is not None:
            say((f"  ~ {place}", "yellow"))
            _changed_columns(change.before, change.after)
            continue
        values = change.before or change.after or {}
        rest = _pairs({name: item for name, item in values.items() if name not in (change.key or {})})
        if change.op == "update":  # A column was dropped or retyped, and only the earlier row is kept.
            flow((f"  ~ {place}  was", "yellow"), rest, "yellow")
        else:
            sign, style = ("+", "green") if change.before is None else ("-", "red")
            flow((f"  {sign} {place} ", f"bold {style}"), rest, style)


def _changed_columns(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for name, item in after.items():
        old, new = _value(before.get(name)), _value(item)
        if old != new:
            old, new = where_they_differ(old, new, _LONGEST_VALUE)
            say(f"      {name}: ", (old, "red"), " -> ", (new, "green"))
        elif item == _MASKED:
            say((f"      {name}: {_MASKED} (masked; may have changed)", "dim"))


def _effects(tables: Sequence[TableEffect]) -> None:
    rows: list[list[Part]] = []
    for effect in tables:
        counts = {"inserted": effect.inserted, "updated": effect.updated, "deleted": effect.deleted}
        notes = {"cascade": effect.cascade, "NOT RECORDED": not effect.recorded}
        rows.append(
            [
                effect.table,
                ", ".join(f"{count:,} {verb}" for verb, count in counts.items() if count),
                percentage(effect.share),
                (", ".join(note for note, holds in notes.items() if holds), "yellow"),
            ]
        )
    if rows:
        has_shares = any(effect.share for effect in tables)
        table(["table", "rows", "share" if has_shares else "", ""], rows, right=[2], indent="  ")


def schema_changes(changes: Sequence[str]) -> None:
    for change in changes:
        say("  ", (change, _CHANGE_STYLES.get(change.partition(" ")[0], "yellow")))


def schema_diff(differences: Iterable[Row]) -> None:
    """Each object's definition before and after, as a unified diff."""
    for difference in differences:
        before, after = ((difference[side] or "").splitlines() for side in ("before", "after"))
        say((f"  @@ {difference['op']} {difference['object']}", "cyan"))
        # The object's name stands in for the two file names and the first hunk's line numbers.
        for line in islice(unified_diff(before, after, lineterm=""), 3, None):
            say((f"  {line}", _DIFF_STYLES.get(line[0], "dim")))


def _consequences(preview: Preview) -> None:
    for reason in preview.reasons:
        say("  * ", reason)
    schema_changes(preview.schema_changes)
    _effects(preview.tables)


def preview(found: Preview) -> None:
    if found.tier == "safe":
        size = "changes no data"
    elif found.rows is None:
        size = "not rehearsed, so its rows are unknown"
    else:
        size = f"would change {extent(found.rows, found.schema_changes)}"
    held: Part = (" A person must approve it." if found.needs_approval else "", "yellow")
    say((found.tier.capitalize(), _TIER_STYLES[found.tier]), f": {size}.", held)
    _consequences(found)
    if found.rows and 0 < len(found.sample) < found.rows:
        say((f"  A sample, {len(found.sample)} of {counted(found.rows, 'row')}:", "dim"))
    diff(found.sample)


def action(done: Action) -> None:
    size = extent(done.rows, done.preview.schema_changes)
    say((done.tier.capitalize(), _TIER_STYLES[done.tier]), f": changed {size}.")
    _consequences(done.preview)
    ending = f"undo until {times.shown(done.undo_until)}" if done.undo_until else "cannot be undone"
    say("Handle ", (done.handle, "cyan"), (f"  {ending}", "dim"))


def request(held: Request) -> None:
    """All that an approval covers. The statement and its parameters are never shortened."""
    say(("Request ", "bold"), (held.id, "cyan"), f"  {held.status}, until {times.shown(held.expires_at)}")
    say(f"  from {who(held.actor, held.db_user)} at {times.shown(held.created_at)}")
    quote(held.statement, "bold")
    for values in held.parameters or []:
        if values:
            say("  with")
            quote(", ".join(f"${number} = {_value(item)}" for number, item in enumerate(values, 1)))
    preview(held.preview.model_copy(update={"reasons": held.reasons, "needs_approval": False}))


def conflicts(found: Sequence[RowConflict]) -> None:
    for conflict in found[:_MOST_CONFLICTS]:
        place = conflict.handle or located(conflict.table_name, conflict.key)
        say((f"  ! {place}", "yellow"), f": {conflict.reason}")
    if len(found) > _MOST_CONFLICTS:
        say((f"  and {len(found) - _MOST_CONFLICTS:,} more; --json lists them", "dim"))


def undone(
    result: UndoResult, changes: Sequence[str] = (), calls: Sequence[Row] = (), *, dry_run: bool = False
) -> None:
    """`changes` are the undo's own schema changes, or in a dry run those that it would take back.

    `calls` are the tool calls that it took back.
    """
    rows = extent(result.rows, changes)
    if result.status is UndoStatus.ALREADY_UNDONE:
        say("Already undone. Nothing changed.")
    elif dry_run:
        size = f"{counted(len(changes), 'schema change')} and " if changes else ""
        say(f"Would undo {size}{counted(result.rows, 'row')}. Nothing changed.")
    elif result.status is UndoStatus.COMPENSATING:
        say(("Compensating", "yellow"), f": {rows} undone, and a worker will do the rest.")
    elif result.status is UndoStatus.PARTIAL:
        say(("Partly undone", "yellow"), f": {rows}. The rest is still in effect, and can be undone later.")
    else:
        say(("Undone", "green"), f": {rows}.")
    if result.handle:
        schema_changes(changes[:_MOST_SCHEMA_CHANGES])
        if (more := len(changes) - _MOST_SCHEMA_CHANGES) > 0:
            say((f"  and {more:,} more; undodb show {result.handle} lists them", "dim"))
    tool_calls(calls)
    if result.skipped:
        say(f"{'Would skip' if dry_run else 'Skipped'} {len(result.skipped):,}:")
        conflicts(result.skipped)
    if result.handle and not calls:
        say("To redo: undodb undo ", (result.handle, "cyan"))


def _state(entry: Row) -> Part:
    if entry["state"] != "in_effect":
        return (entry["state"].replace("_", " "), "yellow")
    if entry["tier"] != "reversible":
        return (entry["tier"], _TIER_STYLES[entry["tier"]])
    return ("" if entry["undo_until"] else "erased", "red")


def _author(entry: Row) -> str:
    """The role and the end user are named only where they say more than the login does."""
    role = "" if entry["role"] == entry["db_user"] else f" as {entry['role']}"
    end_user = f" for {entry['end_user']}" if entry["end_user"] else ""
    return who(entry["actor"], entry["db_user"]) + role + end_user


def _one_row(change: Row, length: int) -> Part:
    """A row's change on one line: its key, then the columns that changed, or its other values."""
    before, after = change["before"], change["after"]
    if before is not None and after is not None:
        sign, style = "~", "yellow"
        pairs = {name: (_value(before.get(name)), _value(item)) for name, item in after.items()}
        values = ", ".join(
            f"{name}: {' -> '.join(where_they_differ(old, new, _LONGEST_IN_LISTING))}"
            for name, (old, new) in pairs.items()
            if old != new
        )
    else:
        sign, style = {"insert": ("+", "green"), "delete": ("-", "red"), "update": ("~", "yellow")}[
            change["op"]
        ]
        row = before or after or {}
        values = " ".join(
            _pairs({name: item for name, item in row.items() if name not in (change["key"] or {})})
        )
    return (
        shortened(f"  {sign} {located(change['table_name'], change['key'])}  {values}".rstrip(), length),
        style,
    )


def history(entries: Sequence[Row], changes: Mapping[str, Sequence[str]]) -> None:
    """Two lines to an action, which leaves room for its whole handle in 80 columns.

    One that changed a single row, or has schema `changes` under its handle, gets a line more.
    """
    cells: list[list[Part]] = [
        [(entry["handle"], "cyan"), times.shown(entry["created_at"]), f"{entry['rows']:,}", _state(entry)]
        for entry in entries
    ]
    heading, *lines = aligned([[(name, "bold") for name in ("handle", "when", "rows", "state")], *cells], [2])
    say(*heading)
    for line, entry in zip(lines, entries, strict=True):
        author = f"  {_author(entry)}  "
        did = f"undo {entry['undoes']}" if entry["undoes"] else " ".join((entry["statement"] or "").split())
        say(*line)
        say(author, (shortened(did, max((width() or 240) - len(author), 41)), "dim"))
        if found := changes.get(entry["handle"]):
            schema_changes([gravest(found)])
        elif entry.get("change"):
            say(_one_row(entry["change"], width() or 240))


def details(entry: Row) -> None:
    facts = {
        "by": _author(entry),
        "application": entry["application"],
        "at": times.shown(entry["created_at"]),
        "rows": f"{entry['rows']:,}",
        "tier": entry["tier"],
        "state": "partly undone" if entry["state"] == "partly_undone" else None,
        "because": "; ".join(entry["reasons"] or []),
        "approved by": entry["approved_by"],
        "undo until": entry["undo_until"] and times.shown(entry["undo_until"]),
        "undoes": entry["undoes"],
        "undone by": entry["undone_by"],
        "transaction": entry["transaction"],
        "task": entry["task"],
    }
    say(("Action ", "bold"), (entry["handle"], "cyan"))
    table([], [[(name, "dim"), fact] for name, fact in facts.items() if fact], indent="  ")
    if entry["statement"]:
        quote(entry["statement"])


def state_of(row: Row) -> Part:
    """A task's or an effect's."""
    return (row["state"], _STATE_STYLES.get(row["state"], "yellow"))


def tool_calls(effects: Sequence[Row]) -> None:
    for effect in effects:
        is_waiting = effect["due_at"] and (effect["state"] == "held" or effect["error"])
        due = f", due {times.shown(effect['due_at'])}" if is_waiting else ""
        say((effect["handle"], "cyan"), "  ", state_of(effect), due)
        call = f"{effect['tool']}({exact_json.dumps(effect['args'], only_ascii=False)})"
        say("  ", who(effect["actor"], effect["db_user"]), "  ", (shortened(call, 200), "dim"))
        if effect["error"]:
            say("  ", (effect["error"], "red"))
