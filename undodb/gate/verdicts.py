"""Turns what SQL reports about a write into the models that callers get."""

import json
from typing import Any, NamedTuple

from undodb.gate.assessments import Assessment
from undodb.gate.shapes import Shape
from undodb.models import Action, Preview, TableEffect, Tier

Verdict = dict[str, Any]

_OPS = ("insert", "update", "delete")
_WHY = ("reasons", "concerns", "limits")


class Outline(NamedTuple):
    """An action in a few words."""

    handle: str
    rows: int
    schema_changes: int = 0
    is_undoable: bool = True


def unrehearsed(shape: Shape, assessment: Assessment) -> Preview:
    """The preview of a call that must not even be tried."""
    tier = Tier.IRREVERSIBLE if assessment.irreversible else Tier.REVERSIBLE
    reasons = _reasons(shape, [*assessment.irreversible, *assessment.footprint.concerns])
    return Preview(tier=tier, reasons=reasons, needs_approval=True)


def targets(shape: Shape, assessment: Assessment) -> list[str] | None:
    """The tables that the call writes to by name. None where no write counts as a cascade."""
    return None if assessment.footprint.undoes or shape.changes_schema else sorted(assessment.targets)


def preview(shape: Shape, assessment: Assessment, verdict: Verdict) -> Preview:
    return _preview(shape, targets(shape, assessment), verdict)


def _preview(shape: Shape, named: list[str] | None, verdict: Verdict) -> Preview:
    sizes = verdict.get("sizes") or {}
    tables = [
        TableEffect(
            table=table,
            rows=inserted + updated + deleted,
            inserted=inserted,
            updated=updated,
            deleted=deleted,
            share=min((updated + deleted) / size, 1) if (size := sizes.get(table)) else None,
            cascade=named is not None and table not in named,
            recorded=table not in verdict.get("unrecorded", ()),
        )
        for table, (inserted, updated, deleted) in (verdict["effects"] or {}).items()
        if inserted or updated or deleted
    ]
    tables.sort(key=lambda effect: (effect.cascade, -effect.rows, effect.table))
    changes_nothing = not (
        tables
        or shape.facts.writes
        or shape.changes_schema
        or verdict.get("schema_changes")
        or verdict.get("is_held")
        or verdict["tier"] == Tier.IRREVERSIBLE
    )
    return Preview(
        tier=Tier.SAFE if changes_nothing else verdict["tier"],
        reasons=_reasons(shape, [each for key in _WHY for each in verdict.get(key, ())]),
        rows=sum(effect.rows for effect in tables) if verdict.get("is_counted", True) else None,
        tables=tables,
        schema_changes=verdict.get("schema_changes", []),
        sample=verdict.get("sample", []),
        needs_approval=verdict.get("is_held", False),
    )


def action(shape: Shape, named: list[str] | None, verdict: Verdict) -> Action:
    shown = _preview(shape, named, verdict)
    return Action(
        handle=verdict["handle"],
        transaction=verdict["transaction"],
        tier=verdict["tier"],
        rows=sum(effect.rows for effect in shown.tables),
        preview=shown,
        undo_until=verdict["undo_until"],
    )


def plain_action(shape: Shape, assessment: Assessment, report: bytes) -> Action:
    """From what `undodb._finish_plain_write` returns."""
    handle, transaction, undo_until, changes = json.loads(report.decode(assessment.encoding))
    row_counts: dict[str, list[int]] = {}
    for table, op, rows in changes:
        row_counts.setdefault(table, [0, 0, 0])[_OPS.index(op)] += int(rows)
    verdict = {"handle": handle, "transaction": transaction, "undo_until": undo_until, "effects": row_counts}
    return action(shape, targets(shape, assessment), verdict | {"tier": Tier.REVERSIBLE})


def outline(of: Action) -> Outline:
    return Outline(of.handle, of.rows, len(of.preview.schema_changes), of.undo_until is not None)


def plain_outline(report: bytes, encoding: str) -> Outline:
    handle, _, _, changes = json.loads(report.decode(encoding))
    return Outline(handle, sum(int(rows) for _, _, rows in changes))


def _reasons(shape: Shape, found: list[str]) -> list[str]:
    return list(dict.fromkeys([*found, *(note for statement in shape.body for note in statement.notes)]))
