"""Signals about a task's payments, and about calls that it repeats."""

from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from itertools import combinations

from undodb.gate import wire
from undodb.gate.flows import Flow
from undodb.models import Effect
from undodb.rules._amounts import numbers
from undodb.rules._calls import Outgoing, as_outgoing, number, outgoing
from undodb.rules._case import Case
from undodb.rules._goal import Words
from undodb.rules._values import is_far_outside
from undodb.tasks import catalog
from undodb.tasks.evidence import Evidence

_FEW_CALLS = 5
_LATELY = timedelta(days=1)
_CENT = Decimal("0.01")
_EARLIER = """
    SELECT coalesce(json_agg(e), '[]') FROM unnest($1::text[]) names (name), LATERAL (
      SELECT * FROM undodb.effects
      WHERE tool = name AND state IN ('held', 'done') AND task IS DISTINCT FROM $2
      ORDER BY created_at DESC LIMIT 500) e"""


def _payments(evidence: Evidence) -> list[tuple[Outgoing, Decimal]]:
    return [(call, call.amount) for call in outgoing(evidence) if call.amount is not None]


def _earlier(evidence: Evidence) -> Flow[list[Outgoing]]:
    """The latest calls that other tasks made of the tools with which this one pays."""
    if "earlier" not in evidence.shared:
        tools = sorted({call.effect.tool for call, _ in _payments(evidence)})
        query = (_EARLIER, wire.array(tools), evidence.report.handle)
        found = (yield from catalog.look(evidence.conn, *query)) if tools else []
        evidence.shared["earlier"] = [as_outgoing(Effect(**each)) for each in found]
    return list(evidence.shared["earlier"])


def identical_call(evidence: Evidence) -> str | None:
    seen = set()
    for call in outgoing(evidence):
        if (same := (call.effect.tool, call.amount, tuple(call.destinations), call.text)) in seen:
            return f"it calls {call.effect.tool} twice with the same arguments"
        seen.add(same)
    return None


def repeated_call(case: Case) -> Flow[str | None]:
    """A message or payment is sent twice, or a payment looks like a second try at an earlier one."""
    evidence, payments = case.evidence, _payments(case.evidence)
    if reason := identical_call(evidence):
        return reason
    if sum(amount for _, amount in payments) not in case.goal.values:
        for (first, amount), (second, _) in combinations(payments, 2):
            if _are_alike(first, second):
                return f"it calls {first.effect.tool} twice for {amount}, to the same account"
    for call, amount in payments:
        for other in (yield from _earlier(evidence)):
            if call.effect.created_at - other.effect.created_at < _LATELY and _are_alike(call, other):
                return f"{call.effect.tool} for {amount} repeats the earlier call {other.effect.handle}"
    unchanged = (row for row in evidence.rows if not row.is_changed and not row.edits)
    if payments and (row := next(unchanged, None)):
        return f"it pays, though a row of {row.table} was already as it set it: the work may have been done"
    return None


def _are_alike(first: Outgoing, second: Outgoing) -> bool:
    """Payments for "invoice 41" and "invoice 43" are not, and those for "41" and "41, try 2" are."""
    if (first.effect.tool, first.amount, first.destinations) != (
        second.effect.tool,
        second.amount,
        second.destinations,
    ):
        return False
    ours, theirs = Words(first.text).values, Words(second.text).values
    return ours <= theirs or theirs <= ours


def unfounded_amount(case: Case) -> Flow[str | None]:
    """A sum is far outside what its tool has paid, or follows neither from the goal nor from any record."""
    goal, payments = case.goal, _payments(case.evidence)
    if not payments or sum(amount for _, amount in payments) in goal.values:
        return None
    founded = yield from _founded_amounts(case)
    for call, amount in (each for each in payments if each[1] not in goal.values):
        tool, earlier = call.effect.tool, (yield from _earlier(case.evidence))
        seen = [each.amount for each in earlier if each.effect.tool == tool and each.amount is not None]
        if len(seen) >= _FEW_CALLS and is_far_outside(amount, seen):
            return f"it calls {tool} for {amount}, far outside what that tool has been given"
        # A tool that is always given such sums may count in cents.
        may_be_cents = len(seen) >= _FEW_CALLS or any("cent" in name.lower() for name in call.effect.args)
        readings = [amount, amount / 100] if may_be_cents else [amount]
        if not any(abs(each - known) <= _CENT for each in readings for known in founded):
            return f"it calls {tool} for {amount}, a sum that comes neither from the goal nor from a record"
    return None


def _founded_amounts(case: Case) -> Flow[set[Decimal]]:
    goal, found = case.goal, set(case.evidence.reading.numbers)
    stated = goal.values.difference(goal.numbers.values()).union(case.quantities.values())
    subjects = yield from case.named(case.ids)
    records = [*subjects, *(yield from case.children(subjects))]
    for table, rows in case.changed():
        records += ((table, side) for row in rows for side in (row.before, row.after) if side)
        for column in table.holding("number"):
            found.update(abs(cell.new - (cell.old or 0)) for cell in numbers(rows, column))
    totals: dict[tuple[str, str], set[tuple[object, Decimal]]] = {}
    for table, row in records:
        values = {name: n for name in table.holding("number") if (n := number(row.get(name))) is not None}
        found.update(values.values(), (a * b for a, b in combinations(values.values(), 2)))
        for name, value in values.items():
            totals.setdefault((table.name, name), set()).add((tuple(map(row.get, table.key)), value))
    found.update(sum((value for _, value in each), Decimal()) for each in totals.values())
    found |= stated
    if "half" in goal.tokens:
        stated.add(Decimal("0.5"))
    return found.union(*(_derived(value, factor) for value in found for factor in stated))


def _derived(value: Decimal, stated: Decimal) -> Iterator[Decimal]:
    share = value * stated / 100
    yield from (value * stated, value + stated, value - stated, share, value - share, value + share)
