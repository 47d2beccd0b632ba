"""The demo's story. Every line that it prints as a call is made, and every result is the real one."""

import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import undodb
from undodb._shared import database
from undodb._shared.text import counted
from undodb.admin.install import install
from undodb.cli import render
from undodb.cli.failures import Failure
from undodb.cli.results import result_sets
from undodb.cli.terminal import say
from undodb.errors import ApprovalRequired, Conflict, Denied, TaskRejected
from undodb.models import RowChange, UndoResult

_SHOP = """
CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(8, 2) NOT NULL);
CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE orders (id int PRIMARY KEY, customer int NOT NULL REFERENCES customers ON DELETE CASCADE);
CREATE TABLE order_lines (
  order_id int REFERENCES orders ON DELETE CASCADE, product int REFERENCES products, quantity int NOT NULL,
  PRIMARY KEY (order_id, product));
CREATE TABLE page_views (id int PRIMARY KEY, path text NOT NULL);

INSERT INTO products VALUES (7, 'Coffee mug', 9.50), (8, 'Teapot', 24.00), (9, 'Kettle', 39.00);
INSERT INTO customers VALUES (1, 'Grace'), (2, 'Edsger'), (3, 'Barbara'), (4, 'Tony');
INSERT INTO orders VALUES (101, 1), (102, 1), (103, 2), (104, 3), (105, 4);
INSERT INTO order_lines VALUES (101, 7, 2), (101, 8, 1), (102, 9, 1), (103, 7, 4), (104, 8, 1), (105, 9, 2);
INSERT INTO page_views SELECT n, '/products/' || 7 + n % 3 FROM generate_series(1, 1200) n;
"""
_AGENT = "support-bot"
PERSON = "alice"


@dataclass(frozen=True)
class _Cast:
    """An agent on undodb's connection, and a person on a plain one."""

    agent: undodb.Connection[Any]
    person: database.Connection

    def agent_runs(self, statement: str, *, brief: bool = False) -> str:
        _prompt(_AGENT, f'execute("{statement}")')
        action = self.agent.execute(statement).action
        if action is None:
            raise Failure(f"The demo's statement changed nothing: {statement}. Report this as a bug.")
        if not brief:
            self.show(action.handle)
        say(f"  {counted(action.rows, 'row')}, {action.tier}, handle ", (action.handle, "cyan"))
        return action.handle

    def agent_undoes(self, handle: str, on_conflict: str = "fail", *, brief: bool = False) -> None:
        option = "" if on_conflict == "fail" else f', on_conflict="{on_conflict}"'
        _prompt(_AGENT, f'undo("{handle}"{option})')
        self.show_undo(self.agent.undo(handle, on_conflict=on_conflict), brief=brief)

    def person_runs(self, statement: str) -> Any:
        _prompt(PERSON, statement)
        with self.person.transaction():
            self.person.execute("SELECT undodb.begin_action(%s)", [PERSON])
            return self.person.execute(statement)

    def person_reads(self, query: str) -> None:
        for result in result_sets(self.person_runs(query)):
            result.print()

    def show(self, handle: str) -> None:
        render.schema_changes(database.schema_changes(self.person, handle))
        changes = database.rows(self.person, "SELECT * FROM undodb.diff(%s::text)", [handle])
        render.diff(RowChange(**change) for change in changes)

    def show_undo(self, result: UndoResult, *, brief: bool = False) -> None:
        if result.handle and not brief:
            self.show(result.handle)
        say(f"  {counted(result.rows, 'row')}, ", (result.status, "green"))


def tell(dsn: str) -> None:
    with database.connect(dsn, installed=False) as person:
        person.execute(_SHOP)
        install(person, exclude=["page_views"])
        say("It holds a small shop, with undodb installed on every table but page_views.")
        say(f"{_AGENT} is an agent on undodb.connect(); {PERSON} is a person with plain SQL.")
        with closing(undodb.connect(dsn, actor=_AGENT, autocommit=True)) as agent:
            scenes = (_rename, _cascade, _drop, _conflict, _merge, _approval, _history)
            for number, scene in enumerate(scenes, 1):
                say()
                say((f"{number}. {scene.__doc__}", "bold underline"))
                scene(_Cast(agent, person))
                sys.stdout.flush()


@undodb.tool(tier="compensable", hold=timedelta(minutes=30), name="send_email")
def _send_email(to: str, subject: str) -> None:
    say(f"An email would now go to {to}: {subject}")


def leave_work(dsn: str) -> None:
    """Give the console's visitor something to undo, to merge, to cancel and to approve."""
    with closing(undodb.connect(dsn, actor=_AGENT, autocommit=True)) as agent:
        rules = [undodb.rules.only_tables("products")]
        with suppress(TaskRejected), agent.task("Take the kettle off sale", rules=rules):
            agent.execute("DELETE FROM order_lines WHERE product = 9")
            agent.execute("DELETE FROM products WHERE id = 9")
        with agent.task("Add a teapot to order 105, and tell Tony"):
            agent.execute("INSERT INTO order_lines VALUES (105, 8, 1)")
            _send_email(to="tony@example.com", subject="A teapot has been added to your order")
        agent.execute("UPDATE products SET name = upper(name) WHERE id IN (7, 9)")
        with database.connect(dsn) as person, person.transaction():
            person.execute("SELECT undodb.begin_action(%s)", [PERSON])
            person.execute("UPDATE products SET price = 35.00 WHERE id = 9")
        agent.execute("DELETE FROM customers WHERE name = 'Edsger'")
        with suppress(ApprovalRequired):
            agent.execute("DELETE FROM page_views WHERE path = %s", ["/products/9"])
    say()
    say(f"{_AGENT} has gone on working, and left some of it for you to undo, cancel or approve.")


def _prompt(speaker: str, call: str) -> None:
    say((f"{speaker}> ", "bold magenta" if speaker == _AGENT else "bold blue"), (call, "bold"))


def _rename(cast: _Cast) -> None:
    """Every write returns a handle, and the handle undoes it"""
    cast.agent_undoes(cast.agent_runs("UPDATE products SET name = 'Mug' WHERE id = 7"))


def _cascade(cast: _Cast) -> None:
    """A preview shows a cascade, and the undo brings all of it back"""
    statement = "DELETE FROM customers WHERE name = 'Grace'"
    _prompt(_AGENT, f'preview("{statement}")')
    render.preview(cast.agent.preview(statement))
    handle = cast.agent_runs(statement, brief=True)
    [(result,)] = cast.person_runs(f"SELECT undo('{handle}')")
    cast.show_undo(UndoResult(**result))


def _drop(cast: _Cast) -> None:
    """A dropped table comes back, with its rows and the keys that pointed at it"""
    handle = cast.agent_runs("DROP TABLE products CASCADE")
    cast.agent_undoes(handle)
    cast.person_reads("SELECT * FROM products ORDER BY id")


def _conflict(cast: _Cast) -> None:
    """An undo never overwrites a person's later edit"""
    handle = cast.agent_runs("UPDATE products SET price = 2.40 WHERE id = 8")
    cast.person_runs("UPDATE products SET price = 19.00 WHERE id = 8")
    try:
        cast.agent_undoes(handle)
    except Conflict as conflict:
        say(("  Conflict", "bold red"), ". Nothing was changed.")
        render.conflicts(conflict.conflicts)
    cast.person_reads("SELECT name, price FROM products WHERE id = 8")


def _merge(cast: _Cast) -> None:
    """A merge takes the mistake out, and keeps what was written since"""
    handle = cast.agent_runs("UPDATE products SET price = 0 WHERE id <> 8")
    cast.person_runs("UPDATE products SET name = 'Steel kettle' WHERE id = 9")
    cast.agent_undoes(handle, "merge")
    cast.person_reads("SELECT * FROM products ORDER BY id")


def _approval(cast: _Cast) -> None:
    """What cannot be undone waits for a person"""
    statement = "DELETE FROM page_views"
    try:
        cast.agent_runs(statement)
    except ApprovalRequired as held:
        say(("  ApprovalRequired", "bold yellow"), ". Nothing has changed. undodb pending shows:")
        render.request(held.request)
        cast.person_runs(f"SELECT undodb.deny('{held.request.id}', 'Keep them')")
    try:
        cast.agent_runs(statement)
    except Denied as denied:
        say(("  Denied", "bold red"), f": {denied.reason}")
    cast.person_reads("SELECT count(*) FROM page_views")


def _history(cast: _Cast) -> None:
    """The history says who did what"""
    entries = database.rows(cast.person, "SELECT * FROM undodb.history ORDER BY created_at")
    render.history(entries, database.schema_changes_of(cast.person, entries))
