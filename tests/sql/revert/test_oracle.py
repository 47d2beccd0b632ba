"""Several actors write a few values to a few rows, so that values recur, and every undo is held to an oracle.

UNDODB_TEST_SEEDS=100-600 runs other seeds than the usual few.
"""

import os
import random
from collections import Counter
from copy import deepcopy

import pytest

import undodb
from tests.support.harness import connect
from tests.support.oracle import COLUMNS, Action, InTheWay, Tables, World

SCHEMA = """
    CREATE TABLE item (id int PRIMARY KEY, a int, b int, total int, revision int);
    CREATE TABLE tag (name int);
    INSERT INTO item VALUES (1, 0, 0, 0, 0), (2, 0, 0, 0, 0), (3, 0, 0, 0, 0);
    INSERT INTO tag VALUES (0);
"""
KINDS = """SELECT undodb.set_column('item', 'total', 'counter'),
                  undodb.set_column('item', 'revision', 'bookkeeping')"""
MODES = ("fail", "skip", "merge", "merge_or_skip", "merge_by_column")
FIRST, LAST = map(int, os.environ.get("UNDODB_TEST_SEEDS", "0-5").split("-"))


def statement(rng):
    key, small = rng.randint(1, 3), rng.randint(0, 1)
    rows = rng.choice([f"id = {key}", f"id = {key}", f"id <> {key}"])
    return rng.choice(
        [
            *[f"UPDATE item SET a = {rng.randint(0, 2)} WHERE {rows}"] * 3,
            f"UPDATE item SET b = {small}, revision = revision + 1 WHERE {rows}",
            f"UPDATE item SET a = {small}, b = 1 - b WHERE {rows}",
            f"UPDATE item SET total = total + {rng.choice([-1, 1, 2])}, revision = {small} WHERE {rows}",
            f"DELETE FROM item WHERE id = {key}",
            *[f"INSERT INTO item VALUES ({key}, {small}, 0, 0, 0) ON CONFLICT DO NOTHING"] * 2,
            f"INSERT INTO tag VALUES ({small})",
            f"DELETE FROM tag WHERE name = {small}",
        ]
    )


class Trial:
    def __init__(self, dsn, conn, seed):
        self.dsn, self.conn, self.rng = dsn, conn, random.Random(seed)
        self.world = World(self.read())
        self.groups, self.log = {}, []
        self.moments = []
        """Each with the tables then, and the actions that had been made."""

    def read(self, moment=None):
        source = "undodb.as_of(NULL::{}, %s)" if moment else "{}"
        item, tag = (
            self.conn.execute(f"SELECT * FROM {source.format(name)}", moment and [moment]).fetchall()
            for name in ("item", "tag")
        )
        return Tables({key: tuple(rest) for key, *rest in item}, Counter(name for (name,) in tag))

    def write(self, execute, statements):
        """Returns the keys whose row went."""
        deleted, keys = set(), self.read().item.keys()
        for each in statements:
            execute(each)
            keys, earlier = self.read().item.keys(), keys
            deleted |= earlier - keys
        return frozenset(deleted)

    def note(self, actor, handle, deleted):
        conn, after = self.conn, self.read()
        if conn.execute("SELECT FROM undodb.history WHERE handle = %s", [handle]).fetchall():
            self.world.actions[handle] = Action.between(actor, self.world.tables, after, deleted)
        self.world.tables = after

    def mark_time(self):
        [(now,)] = self.conn.execute("SELECT clock_timestamp()")
        self.moments.append((now, deepcopy(self.world)))

    def transaction(self, actor):
        made = []
        with self.conn.transaction():
            for _ in range(self.rng.choice([1, 1, 2])):
                [(handle,)] = self.conn.execute("SELECT undodb.begin_action(%s)", [actor])
                script = [statement(self.rng) for _ in range(self.rng.choice([1, 1, 3]))]
                self.log.append(f"{actor} {handle[:8]}: {script}")
                self.note(actor, handle, self.write(self.conn.execute, script))
                made.append(handle)
        named = "SELECT transaction FROM undodb.history WHERE handle = ANY (%s)"
        for (transaction,) in self.conn.execute(named, [made]).fetchall():
            self.groups[transaction] = made

    def task(self):
        """The application writes between its steps."""
        made = []
        with undodb.connect(self.dsn, actor="bot", autocommit=True) as agent, agent.task("tidy up") as task:
            for _ in range(3):
                script = statement(self.rng)
                self.log.append(f"task: {script}")
                cursor = agent.cursor()
                deleted = self.write(cursor.execute, [script])
                if action := cursor.action:
                    self.note("bot", action.handle, deleted)
                    made.append(action.handle)
                self.transaction("app")
        if made:
            self.groups[task.handle] = made

    def check(self):
        assert self.read() == self.world.tables, "\n".join(self.log)
        states = dict(self.conn.execute("SELECT handle, state FROM undodb.history").fetchall())
        expected = {handle: action.state for handle, action in self.world.actions.items()}
        assert {handle: states[handle] for handle in expected} == expected, "\n".join(self.log)

    def call(self, query, params):
        self.log.append(f"{query} {params}")
        try:
            return self.conn.execute(f"SELECT undodb.{query}", params).fetchone()[0]
        except undodb.Conflict as conflict:
            self.log.append(f"  {conflict}")
            return None

    def undo(self, query, params, handles, mode, **selection):
        """It must equal the oracle's, and be a conflict just when that is. Undoing it puts all back."""
        earlier = self.world
        try:
            self.world = earlier.undone(handles, mode, **selection)
        except InTheWay:
            assert self.call(query, params) is None, "\n".join(self.log)
        else:
            if selection and self.world == earlier:  # There is nothing of that kind in it.
                return
            result = self.call(query, params)
            assert result is not None, "\n".join(self.log)
            is_whole = all(
                self.world.actions[each].state == "undone" for each in handles if each in earlier.actions
            )
            assert (result["status"] != "partial") == is_whole, "\n".join(self.log)
            self.perhaps_redo(result, earlier)
        self.check()

    def perhaps_redo(self, result, earlier, chance=0.3):
        self.check()
        if result["handle"] and self.rng.random() < chance:
            assert self.call("undo(%s)", [result["handle"]])["status"] == "undone"
            self.world = earlier

    def undo_handle(self):
        handle, mode = self.rng.choice([*self.world.actions, *self.groups]), self.rng.choice(MODES)
        self.undo("undo(%s, %s)", [handle, mode], self.groups.get(handle, [handle]), mode)

    def undo_period(self):
        (since, then), mode = self.rng.choice(self.moments), self.rng.choice(MODES)
        actions = self.world.actions.items()
        if handles := [
            each for each, action in actions if action.actor == "bot" and each not in then.actions
        ]:
            self.undo("undo_since('bot', %s, NULL, %s)", [since, mode], handles, mode)

    def undo_part(self):
        handle, mode = self.rng.choice([*self.world.actions]), self.rng.choice(MODES)
        action = self.world.actions[handle]
        if not (action.rows or action.tags):
            return
        table = self.rng.choice(["item"] * bool(action.rows) + ["tag"] * bool(action.tags))
        key = self.rng.choice([None, 1, 2]) if table == "item" else None
        column = self.rng.choice([None, *COLUMNS]) if table == "item" else None
        params = [handle, table, column and [column], key and f'{{"id": {key}}}', mode]
        self.undo(
            "undo_only(%s, %s, %s, %s, %s)", params, [handle], mode, table=table, key=key, column=column
        )

    def cascade(self):
        """Whatever it lists must account for the result, and be newer. It is then put back."""
        handle, earlier = self.rng.choice([*self.world.actions]), self.world
        result = self.call("undo(%s, 'cascade')", [handle])
        if result is None:
            return
        listed = [each["handle"] for each in result["dependants"]]
        if set(listed) <= earlier.actions.keys():  # The oracle does not follow an undo that is taken back.
            order = list(earlier.actions)
            assert all(order.index(each) > order.index(handle) for each in listed)
            self.world = earlier.undone([handle, *listed], "merge")
            self.check()
        if result["handle"]:
            self.call("undo(%s)", [result["handle"]])
        self.world = earlier
        self.check()

    def rewind(self):
        moment, then = self.rng.choice(self.moments)
        assert self.read(moment=moment) == then.tables, "\n".join(self.log)
        table, key = self.rng.choice([(None, None), ("item", None), ("item", 1)])
        now = self.world.tables
        if key and now.item.get(key) == then.tables.item.get(key):  # It may not have been written at all.
            return
        result = self.call("rewind(%s, %s, %s)", [moment, table, key and '{"id": 1}'])
        assert result is not None, "\n".join(self.log)
        item = {each: row for each, row in now.item.items() if key and each != key}
        item |= {each: row for each, row in then.tables.item.items() if key in (None, each)}
        assert self.read() == Tables(item, now.tag if table else then.tables.tag), "\n".join(self.log)
        if result["handle"]:
            assert self.call("undo(%s)", [result["handle"]]), "\n".join(self.log)
        self.check()

    def play(self, *, rewinds=True):
        weights = {self.undo_handle: 3, self.undo_period: 4, self.undo_part: 2, self.cascade: 1}
        if rewinds:
            weights[self.rewind] = 2
        for turn in range(3):
            self.mark_time()
            for _ in range(5):
                self.transaction(self.rng.choice(["bot", "bot", "app"]))
                self.mark_time()
            if turn == 1:
                self.task()
            for move in self.rng.choices([*weights], [*weights.values()], k=4) if self.world.actions else []:
                move()


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_every_undo_equals_taking_the_changes_back_one_by_one(installed, seed):
    dsn = installed(SCHEMA)
    with connect(dsn) as conn:
        conn.execute(KINDS)
        Trial(dsn, conn, seed).play()
