"""A task's whole scope as rules: far outside it is a rollback, and just outside it a question."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath

from undodb.gate.flows import Flow
from undodb.rules._calls import is_among, number, outgoing
from undodb.rules._case import case_of
from undodb.rules._goal import REMOVING, Words
from undodb.rules._limits import max_rows, only_columns, outside, rows_text, tables_in_scope, texts
from undodb.rules._messages import is_concerned
from undodb.rules._rows import is_own_table, unnamed_drop
from undodb.tasks.evidence import Evidence
from undodb.tasks.verifier import Asked, Inspection, Rule


def scope(
    *,
    tables: Iterable[str] = (),
    columns: Mapping[str, Iterable[str]] | None = None,
    rows: Mapping[str, int] | None = None,
    neighbours: bool = False,
    drops: Iterable[str] = (),
    recipients: Iterable[str] = (),
    money: float | Decimal | None = 0,
    folders: Iterable[str] = (),
) -> list[Rule]:
    """What a task may change, and whatever is left out it may not. `money=None` sets no limit."""
    columns, rows = columns or {}, rows or {}
    names = list(dict.fromkeys([*texts("tables", tables), *columns, *rows]))
    allowed = frozenset(map(str.lower, texts("recipients", recipients)))
    places, limit = texts("folders", folders), number(money)
    if money is not None and (limit is None or limit < 0):
        raise ValueError(f"scope takes as money a sum of 0 or more, or None for no limit, not {money!r}.")
    questions = [
        Inspection("tables", partial(_other_table, names, neighbours)),
        *(only_columns(table, *texts("columns", its)) for table, its in columns.items()),
        *(max_rows(most, table, net=True) for table, most in rows.items()),
        Inspection("drops", partial(_other_drop, Words(" ".join(texts("drops", drops))))),
        Inspection("recipients", partial(_other_recipient, allowed, False)),
        Inspection("folders", partial(_other_folder, places, False)),
    ]
    return [
        Inspection("tables", partial(_loss_elsewhere, names)),
        *(Inspection("rows", partial(_far_more_rows, table, most)) for table, most in rows.items()),
        Inspection("recipients", partial(_other_recipient, allowed, True)),
        Inspection("money", partial(_more_money, limit)),
        Inspection("folders", partial(_other_folder, places, True)),
        *map(Asked, questions),
    ]


def _loss_elsewhere(names: list[str], evidence: Evidence) -> Flow[str | None]:
    """Rows are lost in a table that does not hang from those in scope."""
    report = evidence.report
    losses = [each for each in report.net if each.lost and not is_own_table(report, each.table)]
    if not losses:
        return None
    case, near = (
        (yield from case_of(evidence)),
        (yield from tables_in_scope(evidence, names, neighbours=False)),
    )
    while (
        more := {t.name for t in case.tables.values() if near & {key.parent for key in t.references}} - near
    ):
        near |= more
    for each in losses if names or not case.goal.has(REMOVING) else ():
        if each.table not in near:
            return f"it deletes {rows_text(each.lost)} of {each.table}, which is outside its scope"
    return None


def _other_table(names: list[str], neighbours: bool, evidence: Evidence) -> Flow[str | None]:
    """A table that the task itself has made is always in scope."""
    allowed = yield from tables_in_scope(evidence, names, neighbours=neighbours)
    own = {name for name in evidence.changed_tables if is_own_table(evidence.report, name)}
    return outside(evidence, allowed | own, names)


def _far_more_rows(table: str, limit: int, evidence: Evidence) -> Flow[str | None]:
    meant = yield from evidence.tables_meant([table])
    rows = sum(each.rows for each in evidence.report.net if each.table in meant)
    return (
        f"it changes {rows_text(rows)} of {table}, and may change {limit}" if rows > 2 * limit + 2 else None
    )


def _other_drop(allowed: Words, evidence: Evidence) -> str | None:
    line = unnamed_drop(evidence.report, allowed)
    return line and f"it {line}, which it may not"


def _other_recipient(allowed: frozenset[str], only_strangers: bool, evidence: Evidence) -> Flow[str | None]:
    for call in (each for each in outgoing(evidence) if each.amount is None):
        for address in (each for each in call.destinations if not is_among(each, allowed)):
            if not (only_strangers and (yield from is_concerned((yield from case_of(evidence)), address))):
                return f"{call.effect.tool} goes to {address[:200]!r}, which is not an allowed recipient"
    return None


def _more_money(limit: Decimal | None, evidence: Evidence) -> str | None:
    total = sum(abs(call.amount) for call in outgoing(evidence) if call.amount)
    return f"it moves {total} of money, and may move {limit}" if limit is not None and total > limit else None


def _other_folder(folders: list[str], only_losses: bool, evidence: Evidence) -> Flow[str | None]:
    for change in (yield from evidence.file_changes()):
        if only_losses and (change.before is None or not folders):
            continue
        for path in filter(None, [change.path, None if only_losses else change.source]):
            if not any(PurePosixPath(path).is_relative_to(folder) for folder in folders):
                return f"it changes the file {path}, and may change only {', '.join(folders) or 'no files'}"
    return None
