"""Tasks: keeping, rolling back and verifying."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import undodb
from tests.support.cli_harness import wait_until
from tests.support.harness import as_role, connect, rows, run, snapshot, undo, value
from tests.support.outside_world import approve_all, new_world, shop, states, task_state  # noqa: F401
from tests.support.wrapper import held
from undodb import rules

REFUND = "UPDATE orders SET status = 'refunded' WHERE id = %s"


def status(dsn, order):
    return value(dsn, "SELECT status FROM orders WHERE id = %s", [order])


def rejection(task, *steps):
    def work():
        with task:
            for step in steps:
                step()

    with pytest.raises(undodb.TaskRejected) as caught:
        work()
    return caught.value


@pytest.mark.parametrize("autocommit", [True, False])
def test_steps_commit_one_by_one_and_held_effects_wait_for_the_verdict(world, dsn, either, autocommit):
    conn = either(dsn, autocommit=autocommit)
    conn.execute("SELECT 1")
    with conn.task("Refund order 1") as task:
        conn.execute(REFUND, [1])
        conn.call(world.send_email, "a@example.com")
        assert (status(dsn, 1), task_state(dsn, task.handle), world.work(dsn)) == ("refunded", "open", {})
    assert (task.state, task_state(dsn, task.handle), world.work(dsn)) == ("kept", "kept", {"done": 1})
    assert rows(dsn, "SELECT DISTINCT task FROM undodb.history") == [(task.handle,)]
    assert conn.autocommit is autocommit
    assert conn.execute(REFUND, [2]).action.handle not in value(dsn, "SELECT actions FROM undodb.tasks")


def test_an_exception_rolls_back_newest_first_with_compensations_at_once(dsn, either):
    seen, before = [], snapshot(dsn)

    @undodb.tool(
        tier="compensable", compensate=lambda call: seen.append((call.result, status(dsn, 1), status(dsn, 2)))
    )
    def note(n):
        return n

    conn = either(dsn)
    task = conn.task("Refund two")

    def work():
        with task:
            for n in (1, 2):
                conn.execute(REFUND, [n])
                conn.call(note, n)
            conn.execute("DROP TABLE notes")
            raise KeyError("oops")

    with pytest.raises(KeyError):
        work()
    assert seen == [(2, "refunded", "refunded"), (1, "refunded", "paid")]
    assert (task.state, task.reasons, task.remaining) == ("rolled_back", ["KeyError: 'oops'"], [])
    assert snapshot(dsn) == before


def test_a_conflict_leaves_that_step_and_says_so(world, dsn, agent):
    conn = agent(dsn)
    with conn.task("Refund two") as task:
        conn.execute(REFUND, [1])
        stuck = conn.execute(REFUND, [2]).action.handle
        world.send_email("a@example.com")
        run(dsn, "UPDATE orders SET total = 0 WHERE id = 2")
        task.roll_back()
    [remains] = task.remaining
    assert (task.state, stuck in remains, "public.orders" in remains) == ("needs_attention", True, True)
    assert (status(dsn, 1), status(dsn, 2), states(dsn)) == ("paid", "refunded", ["cancelled"])

    undo(dsn, task.handle, "merge")
    assert (task_state(dsn, task.handle), status(dsn, 2)) == ("rolled_back", "paid")


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_task_whose_undo_skipped_rows_needs_attention(dsn, agent, is_kept):
    conn = agent(dsn)
    with conn.task("Refund two") as task:
        conn.execute("UPDATE orders SET status = 'refunded' WHERE id <= 2")
        run(dsn, "UPDATE orders SET total = 0 WHERE id = 2")
        if not is_kept:
            task.roll_back()
    skipping = undo(dsn, task.handle, "skip")["handle"]
    [(state, [remains])] = rows(dsn, "SELECT state, remaining FROM undodb.tasks")
    assert (state, skipping in remains, status(dsn, 2)) == ("needs_attention", True, "refunded")
    assert value(dsn, "SELECT undodb.status() -> 'work' -> 'needs_attention'") == 1

    undo(dsn, skipping)
    assert task_state(dsn, task.handle) == ("kept" if is_kept else "needs_attention")
    undo(dsn, task.handle, "skip")
    run(dsn, "SELECT undodb.resolve_task(%s)", [task.handle])
    assert task_state(dsn, task.handle) == "rolled_back"


@pytest.mark.parametrize("changed", ["id = 2", "id <= 2"])
def test_what_a_tasks_undo_skipped_needs_attention_until_it_is_undone(world, dsn, agent, changed):
    conn = agent(dsn)
    with conn.task("Refund two") as task:
        conn.execute("UPDATE orders SET status = 'refunded' WHERE id <= 2")
        world.send_email("a@example.com")
    run(dsn, f"UPDATE orders SET total = 0 WHERE {changed}")
    undo(dsn, task.handle, "skip")
    assert (task_state(dsn, task.handle), world.work(dsn)) == ("needs_attention", {})
    undo(dsn, task.handle, "merge")
    assert (task_state(dsn, task.handle), status(dsn, 2)) == ("rolled_back", "paid")


def test_a_kept_task_stays_kept_if_the_undo_of_a_period_skipped_rows(dsn, agent):
    conn = agent(dsn)
    with conn.task("Refund two") as task:
        conn.execute("UPDATE orders SET status = 'refunded' WHERE id <= 2")
    run(dsn, "UPDATE orders SET total = 0 WHERE id = 2")
    run(dsn, "SELECT undodb.undo_since('bot', '-infinity', NULL, 'skip')")
    assert (task_state(dsn, task.handle), status(dsn, 1)) == ("kept", "paid")


def test_a_failed_compensation_needs_attention_until_a_worker_gets_through(world, dsn, agent):
    conn = agent(dsn)
    world.failures["close"] = [OSError("desk is down")]
    steps = (lambda: conn.execute(REFUND, [1]), lambda: world.open_ticket("a"))
    rejected = rejection(conn.task("Refund", rules=[lambda _: False]), *steps)
    assert (rejected.state, status(dsn, 1)) == ("needs_attention", "paid")
    assert "desk is down" in rejected.remaining[0]
    assert "desk is down" in str(rejected)
    world.work(dsn)
    assert task_state(dsn, rejected.task) == "rolled_back"
    assert world.keys[1] == world.keys[2]


def test_what_was_irreversible_remains_until_an_operator_resolves_it(world, dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)
    with conn.task("Pay") as task:
        conn.execute(REFUND, [1])
        conn.execute("DELETE FROM visits")
        world.wire_money(5)
        task.roll_back()
    assert (task.state, len(task.remaining), status(dsn, 1)) == ("needs_attention", 2, "paid")
    run(dsn, "SELECT undodb.set_policy('retention', '0')")
    world.work(dsn)
    assert value(dsn, "SELECT cardinality(actions) FROM undodb.tasks") == 3

    run(dsn, "SELECT undodb.resolve_task(%s)", [task.handle])
    assert task_state(dsn, task.handle) == "rolled_back"
    world.work(dsn)
    for table in ("task_runs", "task_calls", "tool_calls", "actions"):
        assert value(dsn, f"SELECT count(*) FROM undodb.{table}") == 0


def test_a_call_that_failed_or_was_undone_in_the_task_needs_no_rollback(world, dsn, agent):
    conn, before, reports = agent(dsn), snapshot(dsn), []
    world.failures["open"] = [ValueError()]
    with conn.task("Dither") as task:
        with pytest.raises(ValueError, match=r"^$"):
            world.open_ticket("a")
        conn.undo(conn.execute(REFUND, [1]).action.handle)
        conn.undo(conn.undo(conn.execute(REFUND, [2]).action.handle).handle)
        conn.undo(conn.call(world.send_email, "a@example.com").action.handle)
        task._rules = [lambda report: reports.append(report) or False]
        with pytest.raises(undodb.TaskRejected):
            task.finish()
    assert (reports[0].rows, reports[0].effects) == (1, [])
    assert (task.state, snapshot(dsn), world.log) == ("rolled_back", before, [])


def test_a_kept_task_is_undone_by_its_handle(world, dsn, agent):
    conn, before = agent(dsn), snapshot(dsn)
    with conn.task("Refund") as task:
        conn.execute(REFUND, [1])
        world.open_ticket("a")
        conn.execute("INSERT INTO notes (body) VALUES ('x')")
        world.send_email("a@example.com")
    assert len(rows(dsn, "SELECT * FROM undodb.diff(%s)", [task.handle])) == 2
    with pytest.raises(undodb.UnknownHandle):
        agent(dsn, actor="other").undo(task.handle)
    world.work(dsn)
    with pytest.raises(undodb.NotUndoable, match="'skip' undoes the rest"):
        conn.undo(task.handle)
    assert status(dsn, 1) == "refunded"

    result = conn.undo(task.handle, "skip")
    assert (result.status, result.rows, len(result.skipped), snapshot(dsn)) == ("partial", 2, 1, before)
    world.work(dsn)
    assert world.log[-1] == ("close", "a")


def test_undoing_a_task_of_rows_alone_can_be_redone(dsn, agent):
    conn = agent(dsn)
    with conn.task("Nothing") as empty, pytest.raises(psycopg.ProgrammingError, match="one task at a time"):
        conn.task("Nested").begin()
    assert undo(dsn, empty.handle)["status"] == "already_undone"
    with conn.task("Refund") as task:
        conn.execute(REFUND, [1])
    undone = undo(dsn, task.handle)
    assert task_state(dsn, task.handle) == "rolled_back"
    undo(dsn, undone["handle"])
    assert (task_state(dsn, task.handle), status(dsn, 1)) == ("kept", "refunded")


@pytest.mark.parametrize("staged", [False, True])
def test_a_person_may_undo_an_open_task_which_then_takes_no_more(world, dsn, agent, staged):
    conn, before = agent(dsn), snapshot(dsn)
    task = conn.task("Refund", staged=staged)

    def interrupted():
        undo(dsn, task.handle)
        for late in (lambda: conn.execute(REFUND, [2]), lambda: world.open_ticket("b")):
            with pytest.raises(undodb.Refused, match="rolled back"):
                late()

    rejected = rejection(
        task, lambda: conn.execute(REFUND, [1]), lambda: world.send_email("a@example.com"), interrupted
    )
    assert (rejected.state, rejected.reasons) == ("rolled_back", ["postgres undid it"])
    assert (snapshot(dsn), world.work(dsn)) == (before, {})


def test_an_undo_of_a_task_waits_for_the_step_at_hand(dsn, agent):
    conn, before = agent(dsn), snapshot(dsn)
    task = conn.task("Refund")
    task.begin()
    with ThreadPoolExecutor() as pool:
        with conn.transaction():
            conn.execute(REFUND, [1])
            undoing = pool.submit(undo, dsn, task.handle)
            wait_until(
                lambda: value(
                    dsn, "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'"
                )
            )
        assert undoing.result()["rows"] == 1
    assert snapshot(dsn) == before


def test_a_staged_task_is_invisible_until_it_is_kept(world, dsn, either):
    conn = either(dsn)
    refunded = rules.invariant("SELECT status = 'refunded' FROM orders WHERE id = 1")
    with conn.task("Refund", staged=True, rules=[refunded]) as task:
        conn.execute(REFUND, [1])
        conn.call(world.open_ticket, "a")
        conn.call(world.send_email, "a@example.com")
        for ending in (
            conn.commit,
            conn.rollback,
            lambda: conn.execute("COMMIT"),
            lambda: conn.execute("SELECT 1; END"),
        ):
            with pytest.raises(undodb.Refused, match="staged"):
                ending()
        assert status(dsn, 1) == "paid"
    assert (task.state, status(dsn, 1), world.work(dsn)) == ("kept", "refunded", {"done": 1})
    assert value(dsn, "SELECT cardinality(actions) FROM undodb.tasks") == 3


def test_a_rejected_staged_task_leaves_only_its_compensations(world, dsn, agent):
    conn, before = agent(dsn), snapshot(dsn)
    conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    steps = (
        lambda: conn.execute(REFUND, [1]),
        lambda: world.open_ticket("a"),
        lambda: world.send_email("a@example.com"),
    )
    rejected = rejection(conn.task("Refund", staged=True, rules=[rules.only_tools(world.send_email)]), *steps)
    assert (rejected.state, rejected.reasons) == ("rolled_back", ["it calls open_ticket, which it may not"])
    assert (snapshot(dsn), world.work(dsn), world.log) == (before, {}, [("open", "a"), ("close", "a")])


def test_a_staged_task_under_one_snapshot_uses_a_new_approval_on_its_next_run(dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)
    conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with pytest.raises(psycopg.errors.SerializationFailure), conn.task("Tidy", staged=True) as first:
        conn.execute("DELETE FROM visits")
    with conn.task("Tidy", staged=True) as second:
        conn.execute("DELETE FROM visits")
    assert (first.state, second.state) == ("rolled_back", "kept")
    assert rows(dsn, "SELECT status FROM undodb.requests") == [("used",)]


def test_a_staged_task_that_cannot_commit_is_rolled_back(world, dsn, agent):
    conn = agent(dsn)

    def failing():
        with pytest.raises(psycopg.errors.DivisionByZero):
            conn.execute("UPDATE orders SET total = 1 / (id - id)")

    assert (
        "aborted"
        in rejection(conn.task("Refund", staged=True), lambda: world.open_ticket("a"), failing).reasons[0]
    )

    run(dsn, "ALTER TABLE orders ADD UNIQUE (total) DEFERRABLE INITIALLY DEFERRED")
    task = conn.task("Refund", staged=True)
    task.begin()
    conn.call(world.open_ticket, "b")
    conn.execute("UPDATE orders SET total = 10 WHERE id = 2")
    with pytest.raises(psycopg.errors.UniqueViolation):
        task.finish()
    assert (task.state, states(dsn)) == ("rolled_back", ["compensated"] * 2)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_task_that_loses_its_connection_is_still_rolled_back(world, dsn, either, staged, is_noticed):
    conn, before = either(dsn), snapshot(dsn)
    task = conn.task("Refund", staged=staged)
    task.begin()
    conn.execute(REFUND, [1])
    conn.call(world.open_ticket, "a")
    run(dsn, "SELECT pg_terminate_backend(%s, 10000)", [conn.info.backend_pid])
    if is_noticed:
        with pytest.raises(psycopg.OperationalError):
            conn.execute("SELECT 1")
    task.roll_back()
    assert (task.state, snapshot(dsn), states(dsn)) == ("rolled_back", before, ["compensated"])


def test_a_task_does_not_begin_amid_the_callers_writes(dsn, agent):
    conn = agent(dsn, autocommit=False)
    conn.execute(REFUND, [1])
    with pytest.raises(psycopg.ProgrammingError, match="Commit or roll back first"):
        conn.task("Refund").begin()
    conn.commit()
    assert status(dsn, 1) == "refunded"


def test_max_rows_counts_across_a_tasks_steps(dsn, agent):
    run(dsn, "SELECT undodb.set_policy('max_rows', '2')")
    conn = agent(dsn)
    with conn.task("Refund"):
        conn.execute(REFUND, [1])
        conn.execute("INSERT INTO notes (body) VALUES ('x')")
        conn.execute(REFUND, [2])
        assert conn.preview(REFUND, [3]).needs_approval
        assert "3 rows" in held(conn.execute, REFUND, [3]).reasons[0]
    assert conn.execute(REFUND, [3]).rowcount == 1


def test_a_safe_tools_cache_lasts_until_the_task_changes_something(dsn, agent):
    conn, reads = agent(dsn), []

    @undodb.tool(tier="safe", cache=True, volatile="nonce")
    def look_up(order, nonce=0):
        reads.append(order)
        return status(dsn, order)

    with conn.task("Refund"):
        assert [look_up(1), look_up(1, nonce=1), look_up(2)] == ["paid"] * 3
        conn.execute(REFUND, [1])
        assert look_up(1) == "refunded"
    with conn.task("Again"):
        look_up(1)
    assert reads == [1, 2, 1, 1]


def test_the_verifier_sees_the_goal_and_the_real_effects_masked(world, dsn, either):
    run(dsn, "SELECT undodb.mask('orders', 'total')")
    conn, reports = either(dsn, on_approval=lambda _: True), []

    async def judge(report):
        reports.append(report)
        return undodb.Verdict(keep=True)

    with conn.task("Refund order 1", judge=judge):
        conn.execute("UPDATE orders SET status = 'refunded', total = 1234 WHERE id = 1")
        conn.execute("DELETE FROM visits")
        conn.execute("CREATE TABLE extra (id int)")
        conn.call(world.open_ticket, "a", request_id="r")
    [report] = reports
    assert (report.goal, report.actor, report.rows) == ("Refund order 1", "bot", 2)
    assert [(each.table, each.recorded) for each in report.tables] == [
        ("public.orders", True),
        ("public.visits", False),
    ]
    assert report.schema_changes == ["creates table public.extra"]
    assert [change.after for change in report.changes] == [{"id": 1, "status": "refunded", "total": "***"}]
    assert [effect.args for effect in report.effects] == [{"title": "a", "request_id": "r"}]
    assert "1234" not in " ".join(report.statements)


def test_the_report_has_each_tables_share_and_whether_it_was_named(dsn, agent):
    run(
        dsn,
        "CREATE TABLE lines (id int REFERENCES orders ON DELETE CASCADE); INSERT INTO lines VALUES (1), (3)",
    )
    conn, reports = agent(dsn), []
    with conn.task("Tidy", rules=[reports.append]):
        conn.execute("DELETE FROM orders WHERE id = 1")
        conn.execute(REFUND, [2])
        conn.execute("INSERT INTO notes (body) VALUES ('x')")
    found = {each.table: (each.share, each.cascade) for each in reports[0].tables}
    assert found == {"public.lines": (0.5, True), "public.notes": (0, False), "public.orders": (0.4, False)}


def broken(_report):
    raise RuntimeError("no model")


@pytest.mark.parametrize(
    ("checks", "reason"),
    [
        ({"rules": [rules.max_rows(1)]}, "changes 2 rows, and may change 1"),
        ({"rules": [rules.max_rows(0, "notes")]}, "1 row of notes"),
        ({"rules": [rules.only_tables("orders")]}, "changes public.notes"),
        ({"rules": [rules.recipients("b@example.com", "@ample.com")]}, "a@example.com"),
        (
            {"rules": [rules.invariant("SELECT count(*) = %s FROM notes", [0], name="no notes")]},
            "hold: no notes",
        ),
        ({"rules": [rules.invariant("SELECT NULL::boolean")]}, "does not hold"),
        ({"rules": [rules.invariant("SELECT 1")]}, "one boolean"),
        ({"rules": [rules.invariant("SELECT nonsense")]}, "could not be checked"),
        ({"rules": [rules.invariant("DELETE FROM orders WHERE id = 5 RETURNING true")]}, "being verified"),
        ({"rules": [lambda _: "too late"]}, "too late"),
        ({"rules": [lambda _: 0]}, "gave 0"),
        ({"rules": [broken], "judge": lambda _: True}, "broken raised RuntimeError"),
        ({"judge": broken}, "the judge failed"),
        ({"judge": lambda _: None}, "no Verdict"),
        ({"judge": lambda _: "keep"}, "no Verdict"),
        ({"judge": lambda _: undodb.Verdict(keep=False, reason="off \0topic")}, "off topic"),
    ],
)
def test_a_failed_verdict_rolls_everything_back(world, dsn, agent, checks, reason):
    conn, before = agent(dsn), snapshot(dsn)
    rejected = rejection(
        conn.task("Refund", **checks),
        lambda: conn.execute(REFUND, [1]),
        lambda: conn.execute("INSERT INTO notes (body) VALUES ('x')"),
        lambda: world.send_email("a@example.com"),
    )
    assert (rejected.state, reason in rejected.reasons[0]) == ("rolled_back", True)
    assert (snapshot(dsn), states(dsn)) == (before, ["cancelled"])


def test_a_rule_on_a_table_covers_its_partitions_and_objects_to_an_unknown_name(dsn, agent):
    run(dsn, "CREATE TABLE parts (n int) PARTITION BY LIST (n); CREATE TABLE rest PARTITION OF parts DEFAULT")
    conn = agent(dsn)
    checks = [rules.only_tables("parts"), rules.max_rows(0, "public.Parts"), rules.max_rows(9, "prats")]
    rejected = rejection(conn.task("Add", rules=checks), lambda: conn.execute("INSERT INTO rest VALUES (1)"))
    assert rejected.reasons == [
        "it changes 1 row of public.Parts, and may change 0",
        "max_rows names the table prats, and there is none",
    ]


def objections(conn, checks, *statements):
    task = conn.task("Tidy", rules=checks)
    try:
        with task:
            for statement in statements:
                conn.execute(statement)
    except undodb.TaskRejected:
        return " ".join(task.reasons)
    return ""


def test_only_tables_objects_to_any_change_that_it_cannot_place_in_its_tables(dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)
    checks = [rules.only_tables("orders", schema_changes=True)]
    for statement, reason in {
        "GRANT SELECT ON notes TO PUBLIC": "it changes public.notes",
        "SELECT setval('notes_id_seq', 9)": "setval() sets a sequence",
        "TRUNCATE visits": "it changes public.visits",
        "ALTER TABLE notes ADD seen boolean": "it changes public.notes",
        "CREATE INDEX ON notes (body)": "it changes public.notes",
        "DROP TABLE notes": "it changes public.notes",
    }.items():
        assert reason in objections(conn, checks, statement)
    own = ["ALTER TABLE orders ADD seen boolean", "CREATE VIEW paid AS SELECT id FROM orders"]
    assert objections(conn, checks, *own) == ""
    assert objections(conn, [rules.only_tables("visits")], "INSERT INTO visits VALUES (2)") == ""


def test_only_tables_objects_to_a_call_that_failed_where_no_rollback_reaches(dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)

    def failing():
        with pytest.raises(psycopg.errors.DivisionByZero):
            conn.execute("SELECT 1 / (setval('notes_id_seq', 9) - 9)")

    assert "setval()" in rejection(conn.task("Tidy", rules=[rules.only_tables("orders")]), failing).reasons[0]


def test_max_rows_objects_to_rows_that_could_not_be_counted(dsn, agent):
    checks = [rules.max_rows(9), rules.max_rows(0, "orders")]
    found = objections(agent(dsn, on_approval=lambda _: True), checks, "TRUNCATE visits")
    assert found == "it changes rows of public.visits that could not be counted"


@pytest.mark.parametrize("staged", [False, True])
def test_rules_see_the_undo_of_an_earlier_tool_call(world, dsn, agent, staged):
    conn = agent(dsn, on_approval=lambda _: True)
    ticket = conn.call(world.open_ticket, "a").action.handle
    mail = conn.call(world.send_email, "a@elsewhere.test").action.handle
    checks = [rules.only_tools(world.send_email), rules.only_tables(), rules.recipients()]
    task = conn.task("Tidy", rules=checks, staged=staged)
    rejected = rejection(task, lambda: conn.undo(ticket), lambda: conn.undo(mail))
    assert rejected.reasons == ["it undoes a call of open_ticket, which it may not"]
    assert rejected.state == ("rolled_back" if staged else "needs_attention")


def test_an_undo_of_both_earlier_work_and_the_tasks_own_is_seen_and_remains(dsn, agent):
    conn = agent(dsn)
    conn.execute("INSERT INTO notes (body) VALUES ('x')")
    rejected = rejection(
        conn.task("Refund", rules=[rules.only_tables("orders")]),
        lambda: conn.execute(REFUND, [1]),
        lambda: conn.execute("SELECT undodb.undo_since('bot', '-infinity')"),
    )
    assert (rejected.state, "public.notes" in rejected.reasons[0]) == ("needs_attention", True)


def test_an_approved_call_that_no_rollback_reaches_remains_of_a_staged_task(dsn, agent):
    conn = agent(dsn, on_approval=lambda _: True)
    task = conn.task("Renumber", staged=True, rules=[lambda _: False])
    assert (
        rejection(task, lambda: conn.execute("SELECT setval('notes_id_seq', 99)")).state == "needs_attention"
    )


def test_each_call_is_compensated_by_its_own_tool_with_its_own_result(dsn, agent):
    seen, results = [], [object(), object()]
    with agent(dsn).task("Namesakes") as task:
        for n in (0, 1):
            undodb.tool(tier="compensable", compensate=lambda call, n=n: seen.append((n, call.result)))(
                lambda n=n: results[n]
            )()
        task.roll_back()
    assert seen == [(1, results[1]), (0, results[0])]


def namesakes(name, seen, **options):
    """Two tools of one name, from two places."""

    @undodb.tool(name=name, compensate=lambda _: seen.append("right taken back"), **options)
    def right():
        seen.append("right")

    @undodb.tool(name=name, compensate=lambda _: seen.append("wrong taken back"), **options)
    def wrong():
        seen.append("wrong")

    return right, wrong


def test_neither_a_rollback_nor_a_worker_guesses_between_namesakes(dsn, agent, caplog):
    seen = []
    right, wrong = namesakes("twin", seen, tier="compensable")
    crashed = agent(dsn)
    crashed.task("Twins", key="k").begin()
    crashed.call(right)
    crashed.close()
    with agent(dsn).task("Twins", key="k") as resumed:
        resumed.roll_back()
    assert (undodb.Worker(dsn).run_once(), seen, resumed.state) == ({}, ["right"], "open")
    assert "Several tools are named twin" in caplog.text

    with pytest.raises(ValueError, match="Several tools are named twin"):
        undodb.Worker(dsn, [right, wrong])
    undodb.Worker(dsn, [right, right]).run_once()
    assert (seen, task_state(dsn, resumed.handle)) == (["right", "right taken back"], "rolled_back")


def test_an_approval_runs_the_namesake_that_asked_for_it_or_none(dsn, agent):
    conn, seen = agent(dsn), []
    right, _ = namesakes("approved_twin", seen)
    request = held(conn.call, right)
    approve_all(dsn)
    conn.run_approved(request.id)

    elsewhere = value(
        dsn, "SELECT undodb._request_tool_approval('bot', 'approved_twin', '{}', '{}', 'why', NULL)"
    )
    approve_all(dsn)
    with pytest.raises(undodb.Refused, match="Several tools are named approved_twin"):
        conn.run_approved(elsewhere)
    assert seen == ["right"]


def test_rules_that_hold_keep_the_task(world, dsn, agent):
    conn = agent(dsn)
    checks = [
        rules.max_rows(1),
        rules.only_tables("public.orders"),
        rules.recipients("@EXAMPLE.com"),
        lambda _: None,
    ]
    with conn.task("Refund", rules=checks, judge=lambda _: True) as task:
        conn.execute(REFUND, [1])
        world.send_email("a@example.com")
    assert task.state == "kept"


@pytest.mark.parametrize(
    ("to", "is_allowed"),
    [
        ("Ann <ann@example.com>, bo@example.com", True),
        (["ann@example.com", "boss@partner.test"], True),
        ("ann@example.com, eve@evil.test", False),
        ("eve@evil.test <ann@example.com>", False),
        ("ann@example.com\nBcc: eve", False),
        ("eve@evil.test@example.com", False),
        ("ann@example.com.evil.test", False),
        ("ann@notexample.com", False),
        ({"email": "eve@evil.test"}, False),
    ],
)
def test_recipients(to, is_allowed):
    effect = undodb.Effect.model_construct(tool="mail", state="held", args={"mails": [{"cc": to}]})
    report = undodb.TaskReport.model_construct(effects=[effect])
    assert (rules.recipients("@example.com", "boss@partner.test")(report) is None) == is_allowed


def test_an_agent_role_runs_tasks_and_cannot_touch_anothers(world, dsn, new_role, agent):
    role = new_role()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    confined, before = as_role(dsn, role), snapshot(dsn)
    conn = agent(confined)
    steps = (lambda: conn.execute(REFUND, [1]), lambda: world.open_ticket("a"))
    assert rejection(conn.task("Refund", key="k", rules=[rules.max_rows(0)]), *steps).state == "rolled_back"
    assert snapshot(dsn) == before

    with agent(dsn).task("Another's", key="k") as other, connect(confined) as raw:
        stolen = [other.handle, value(dsn, "SELECT lease FROM undodb.task_runs WHERE ended_at IS NULL")]
        raw.execute("SELECT undodb._reject_task(%s, %s, '{x}')", stolen)
        for function in ("_keep_task", "_task_report"):
            with pytest.raises(undodb.Refused):
                raw.execute(f"SELECT undodb.{function}(%s, %s)", stolen)
        with pytest.raises(undodb.UnknownHandle):
            undo(confined, other.handle)
        assert raw.execute("SELECT goal FROM undodb.tasks").fetchall() == [("Refund",)]
    assert other.state == "kept"
