"""All that the verifier knows of a task: its report, and what undodb's own rules need beyond that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from undodb.gate import scopes, wire
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.journal import Journal
from undodb.models import Effect, EffectState, FileChange, TaskReport
from undodb.tasks import catalog, net, running, tools
from undodb.tasks.net import NetRow
from undodb.tasks.reading import Reading

_REPORT = b"SELECT undodb._task_report($1, $2)"
_TABLES = b"SELECT pg_catalog.to_jsonb(undodb._tables_meant($1, $2))"
_OWN_EFFECT = b"SELECT undodb._own_effect($1)"
_EFFECTS = b"""SELECT coalesce(pg_catalog.json_agg(e), '[]') FROM undodb.effects e
    WHERE handle OPERATOR(pg_catalog.=) ANY ($2::pg_catalog.text[]) OR task OPERATOR(pg_catalog.=) $1
      AND state OPERATOR(pg_catalog.=) ANY ('{held,running,done,unknown,compensating}')"""


class BeyondRows(NamedTuple):
    """What a task did that no count of rows shows: see `undodb._beyond_rows`."""

    reshaped: list[str]
    uncounted: list[str]
    unplaced: list[str]


@dataclass
class Evidence:
    conn: AnyConnection
    journal: Journal
    report: TaskReport
    beyond: BeyondRows
    rows: list[NetRow]
    reading: Reading
    shared: dict[str, Any] = field(default_factory=dict)
    """What one rule has looked up, for the next."""

    @property
    def changed_tables(self) -> list[str]:
        named = [each.table for each in self.report.tables] + [each.table for each in self.report.net]
        return sorted({*named, *self.beyond.reshaped, *self.beyond.uncounted})

    @property
    def calls(self) -> list[Effect]:
        """The task's own, which have happened or may yet."""
        return [
            each for each in self.report.effects if each.task == self.report.handle and not each.undone_by
        ]

    def tables_meant(self, names: Sequence[str]) -> Flow[set[str]]:
        """In any schema, with partitions, and with those that the task has dropped."""
        return set((yield scopes.ask(self.conn, _TABLES, wire.array(names), wire.array(self.changed_tables))))

    def file_changes(self) -> Flow[list[FileChange]]:
        if "files" not in self.shared:
            changes: list[FileChange] = []
            for call in (each for each in self.calls if each.state is not EffectState.HELD):
                made = self.journal.made.get(call.handle)
                tool = made.tool if made else tools.defined().get(call.tool)
                if tool and tool.file_changes:
                    effect = yield scopes.aside(_OWN_EFFECT, call.handle)
                    changes += tool.file_changes(running.as_tool_call(tool, effect))
            self.shared["files"] = changes
        return list(self.shared["files"])


def gather(conn: AnyConnection, task: Journal, reading: Reading) -> Flow[Evidence]:
    facts = yield scopes.ask(conn, _REPORT, task.handle, task.lease)
    beyond, images = BeyondRows(**facts.pop("beyond_rows")), facts.pop("images")
    effects = yield from _effects(conn, task, facts.pop("undone"))
    report = TaskReport(**facts, rows=sum(table["rows"] for table in facts["tables"]), effects=effects)
    rows = net.net_rows(images)
    tables = (yield from catalog.tables(conn, sorted({each["table"] for each in images}))) if images else {}
    report = report.model_copy(update={"net": list(net.net_effects(rows, images, report.tables, tables))})
    return Evidence(conn, task, report, beyond, rows, reading)


def _effects(conn: AnyConnection, task: Journal, undone: list[str]) -> Flow[list[Effect]]:
    query = (_EFFECTS, task.handle, wire.array(undone))
    # A staged task's snapshot may be older than the calls that it journaled on the side.
    rows = (yield scopes.aside(*query)) if task.is_staged else []
    effects = {row["handle"]: Effect(**row) for row in [*rows, *(yield scopes.ask(conn, *query))]}
    return sorted(effects.values(), key=lambda effect: effect.created_at)
