"""Rules for `conn.task(rules=...)`. Any function of a `TaskReport` is one too: None or True passes."""

from collections.abc import Callable, Iterable, Iterator
from email.utils import getaddresses

from psycopg.abc import Params, Query

from undodb.models import EffectState, TaskReport
from undodb.tasks.tools import tool_of
from undodb.tasks.verifier import BeyondRows, Invariant, Rule, TableRule

__all__ = ["invariant", "max_rows", "only_tables", "only_tools", "recipients"]


def max_rows(limit: int, table: str | None = None) -> Rule:
    """At most this many rows are inserted, updated or deleted, in all or in one table. Cascades count."""
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
        raise ValueError(f"max_rows takes a whole number, 0 or more, not {limit!r}.")

    def check(report: TaskReport, beyond: BeyondRows, tables: set[str]) -> str | None:
        if table and not tables:
            return f"max_rows names the table {table}, and there is none"
        if uncounted := [each for each in beyond.uncounted if table is None or each in tables]:
            return f"it changes rows of {', '.join(uncounted)} that could not be counted"
        rows = sum(each.rows for each in report.tables if table is None or each.table in tables)
        where = f" of {table}" if table else ""
        return f"it changes {rows} rows{where}, and may change {limit}" if rows > limit else None

    return TableRule([table] if table else [], check)


def only_tables(*names: str, schema_changes: bool = False) -> Rule:
    """No other table changes, even by a cascade or a trigger. A bare name means that table in any schema."""
    _require_texts("only_tables", names)

    def check(report: TaskReport, beyond: BeyondRows, tables: set[str]) -> str | None:
        others = [each for each in beyond.changed_tables(report) if each not in tables]
        if others:
            return f"it changes {', '.join(others)}, and may change only {', '.join(names) or 'nothing'}"
        if report.schema_changes and not schema_changes:
            return f"it {report.schema_changes[0]}, and may not change the schema"
        if beyond.unplaced:
            return f"it may have changed more than its tables: {beyond.unplaced[0]}"
        return None

    return TableRule(names, check)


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
    permitted = {each.lower() for each in allowed}
    names = [args] if isinstance(args, str) else list(args)

    def is_allowed(address: str) -> bool:
        local, at, domain = address.lower().partition("@")
        return address.lower() in permitted or bool(local and at + domain in permitted)

    def recipients(report: TaskReport) -> str | None:
        for effect in report.effects:
            if effect.state is EffectState.CANCELLED:
                continue
            for address in _addresses(list(_named_values(effect.args, names))):
                if not is_allowed(address):
                    return f"{effect.tool} goes to {address[:200]!r}, which is not an allowed recipient"
        return None

    return recipients


def invariant(query: Query, params: Params | None = None, *, name: str | None = None) -> Rule:
    """The query gives one boolean, which is true at the task's end. It may not write."""
    return Invariant(query, params, name or " ".join(str(query).split())[:200])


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


def _addresses(value: object) -> Iterator[str]:
    """What does not read plainly as addresses is given whole, and so matches nothing by accident."""
    if isinstance(value, list):
        for item in value:
            yield from _addresses(item)
    elif value is not None and value != "":
        text = str(value)
        found = [address for _, address in getaddresses([text])]
        is_plain = text.isprintable() and all(found) and text.count("@") == len(found)
        yield from found if is_plain and found else [text]
