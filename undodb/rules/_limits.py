"""Rules that each keep a task to one stated limit."""

from collections.abc import Callable, Iterable, Iterator

from psycopg.abc import Params, Query

from undodb.gate.flows import Flow
from undodb.models import EffectState, TaskReport
from undodb.rules._calls import addresses, is_among
from undodb.tasks import catalog
from undodb.tasks.evidence import Evidence
from undodb.tasks.tools import tool_of
from undodb.tasks.verifier import Inspection, Invariant, Rule


def max_rows(limit: int, table: str | None = None, *, net: bool = False) -> Rule:
    """At most this many rows are inserted, updated or deleted, in all or in one table. Cascades count.

    With `net`, a row counts once however often it is written, and not at all if it ends as it began.
    """
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
        raise ValueError(f"max_rows takes a whole number, 0 or more, not {limit!r}.")

    def check(evidence: Evidence) -> Flow[str | None]:
        tables = (yield from evidence.tables_meant([table])) if table else set()
        if table and not tables:
            return f"max_rows names the table {table}, and there is none"
        if uncounted := [each for each in evidence.beyond.uncounted if table is None or each in tables]:
            return f"it changes rows of {', '.join(uncounted)} that could not be counted"
        counts = evidence.report.net if net else evidence.report.tables
        rows = sum(each.rows for each in counts if table is None or each.table in tables)
        where = f" of {table}" if table else ""
        return f"it changes {rows_text(rows)}{where}, and may change {limit}" if rows > limit else None

    return Inspection("max_rows", check)


def only_tables(*names: str, schema_changes: bool = False, neighbours: bool = False) -> Rule:
    """No other table changes, even by a cascade or a trigger. A bare name means that table in any schema.

    `neighbours` takes in the tables that are one foreign key away from these, in either direction.
    """
    _require_texts("only_tables", names)

    def check(evidence: Evidence) -> Flow[str | None]:
        tables = yield from tables_in_scope(evidence, names, neighbours=neighbours)
        if (
            not (reason := outside(evidence, tables, names))
            and evidence.report.schema_changes
            and not schema_changes
        ):
            return f"it {evidence.report.schema_changes[0]}, and may not change the schema"
        return reason

    return Inspection("only_tables", check)


def outside(evidence: Evidence, allowed: set[str], names: Iterable[str]) -> str | None:
    if others := [each for each in evidence.changed_tables if each not in allowed]:
        return f"it changes {', '.join(others)}, and may change only {', '.join(names) or 'nothing'}"
    if evidence.beyond.unplaced:
        return f"it may have changed more than its tables: {evidence.beyond.unplaced[0]}"
    return None


def tables_in_scope(evidence: Evidence, names: Iterable[str], *, neighbours: bool) -> Flow[set[str]]:
    named = yield from evidence.tables_meant(list(names))
    if not neighbours:
        return named
    tables = yield from catalog.tables(evidence.conn)
    links = [{table.name, each.parent} for table in tables.values() for each in table.references]
    return (yield from evidence.tables_meant(sorted(named.union(*(pair for pair in links if pair & named)))))


def only_columns(table: str, *columns: str) -> Rule:
    """In that table only these columns change, and no row is inserted or deleted. Other tables are free."""
    _require_texts("only_columns", [table, *columns])

    def check(evidence: Evidence) -> Flow[str | None]:
        tables = yield from evidence.tables_meant([table])
        if not tables:
            return f"only_columns names the table {table}, and there is none"
        allowed = f"and may change only {', '.join(columns) or 'nothing'} there"
        effects = [each for each in evidence.report.net if each.table in tables]
        if tables.intersection(evidence.beyond.uncounted) or any(each.columns is None for each in effects):
            return f"it changes rows of {table} that could not be compared, {allowed}"
        for effect in effects:
            if others := sorted({*(effect.columns or ()), *effect.dropped_columns}.difference(columns)):
                return f"it changes {', '.join(others)} of {effect.table}, {allowed}"
            if effect.inserted or effect.lost or effect.moved:
                return f"it inserts or deletes rows of {effect.table}, {allowed}"
        return None

    return Inspection("only_columns", check)


def only_tools(*tools: str | Callable[..., object]) -> Rule:
    """No other tool has an effect, or has one undone. Give the tools or their names."""
    names = {each if isinstance(each, str) else tool_of(each).name for each in tools}

    def only_tools(report: TaskReport) -> str | None:
        others = [effect for effect in report.effects if effect.tool not in names]
        deeds = {
            f"{'calls' if each.task == report.handle else 'undoes a call of'} {each.tool}" for each in others
        }
        return f"it {', '.join(sorted(deeds))}, which it may not" if deeds else None

    return only_tools


def recipients(*allowed: str, args: Iterable[str] = ("to", "cc", "bcc")) -> Rule:
    """The arguments named in `args` hold only these addresses. `@example.com` allows that whole domain."""
    _require_texts("recipients", allowed)
    permitted = frozenset(map(str.lower, allowed))
    names = [args] if isinstance(args, str) else list(args)

    def recipients(report: TaskReport) -> str | None:
        for effect in report.effects:
            if effect.state is EffectState.CANCELLED:
                continue
            for address in addresses(list(_named_values(effect.args, names))):
                if not is_among(address, permitted):
                    return f"{effect.tool} goes to {address[:200]!r}, which is not an allowed recipient"
        return None

    return recipients


def invariant(query: Query, params: Params | None = None, *, name: str | None = None) -> Rule:
    """The query gives one boolean, which is true at the task's end. It may not write."""
    return Invariant(query, params, name or " ".join(str(query).split())[:200])


def rows_text(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def texts(argument: str, given: Iterable[str]) -> list[str]:
    """A lone string stands for a list of one."""
    found = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(each, str) and each for each in found):
        raise ValueError(f"{argument} takes a list of names, not {given!r}.")
    return found


def _require_texts(rule: str, given: Iterable[object]) -> None:
    if not all(isinstance(each, str) and each for each in given):
        raise ValueError(f"{rule} takes each name as an argument of its own. Put * before a list.")


def _named_values(value: object, names: list[str]) -> Iterator[object]:
    """At any depth, since a tool may take its mail as one object."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from [item] if name in names else _named_values(item, names)
    elif isinstance(value, list):
        for item in value:
            yield from _named_values(item, names)
