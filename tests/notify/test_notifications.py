"""What `undodb worker --notify` sends, to a real mail server and a real webhook."""

import signal
import sys
import threading
from contextlib import ExitStack, suppress

import pytest
from psycopg.conninfo import make_conninfo

import undodb
from benchmarks import receivers
from tests.support.cli_harness import RENAME, cli, finish, spawn, wait_until
from tests.support.console_harness import dsn, hold, post_letter, ring_warehouse  # noqa: F401
from tests.support.harness import act, as_role, connect, rows, run, value
from undodb.notify import messages

# ruff: noqa: F811

CONSOLE = "https://shop.example/admin/undo"
SENT = "SELECT count(*) FROM undodb.notifications WHERE subject = %s AND is_sent"
SENDING = """
    SELECT DISTINCT application_name FROM pg_stat_activity
    WHERE datname = current_database() AND state = 'idle in transaction' AND query LIKE '%_claim_notif%'
      AND state_change < now() - interval '2 seconds'
"""


@pytest.fixture
def hook():
    with receivers.webhook() as running:
        yield running


@pytest.fixture
def mail():
    with receivers.mail_server() as running:
        yield running


@pytest.fixture
def news(dsn, hook):
    """`news()` runs a worker once, and returns what the webhook was told. There is one message at most."""

    def told():
        hook.messages.clear()
        assert cli(
            "worker", "--once", "--notify", hook.url, "--console-url", f"{CONSOLE}/", "--dsn", dsn
        ).text
        assert len(hook.messages) <= 1
        return "".join(hook.messages)

    return told


@pytest.fixture
def start_worker(dsn):
    with ExitStack() as stack:

        def start(name, *urls):
            options = [f"--notify={url}" for url in urls]
            named = make_conninfo(dsn, application_name=name)
            process = stack.enter_context(spawn("worker", *options, "--metrics-port=0", "--dsn", named))
            stack.callback(process.kill)
            assert b"Metrics are at" in process.stderr.readline()  # It has started.
            return process

        yield start


def test_a_request_says_who_what_and_how_much_once(dsn, news):
    assert news() == ""
    request = hold(dsn, "DELETE FROM events WHERE note IN ('opened', %s)", ["closed"])
    message = news()
    for expected in (
        "1 request waits",
        "bot (role postgres) asks",
        "DELETE FROM events",
        "public.events: 2 rows to be deleted",
    ):
        assert expected in message
    assert message.endswith(f"\n{CONSOLE}/approvals/{request}")
    assert ("opened" in message, "closed" in message, news()) == (False, False, "")

    run(dsn, "SELECT undodb.approve(%s::text), undodb.deny(%s::text)", [request, hold(dsn)])
    with undodb.connect(dsn, actor="bot", autocommit=True) as conn:
        handle = conn.run_approved(request).action.handle
    message = news()
    assert (
        "1 irreversible action\nbot (role postgres) made a change that cannot be undone, approved by"
        in message
    )
    assert message.endswith(f"public.events: 2 rows deleted\n{CONSOLE}/actions/{handle}")
    assert (news(), rows(dsn, "TABLE undodb.notifications")) == ("", [])


def test_any_clients_large_and_irreversible_actions(dsn, news):
    run(dsn, "SELECT undodb.set_policy('max_rows', '3')")
    act(dsn, "DELETE FROM orders WHERE customer = 1")
    assert news() == ""
    large = act(dsn, "INSERT INTO customers SELECT n, 'secret' FROM generate_series(3, 6) n")
    final = act(dsn, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TRUNCATE products")
    message = news()
    assert "1 irreversible action, 1 large action" in message
    assert "public.customers: 4 rows inserted" in message
    assert (large in message, final in message, "secret" in message) == (True, True, False)


def test_an_action_that_commits_long_after_it_began_is_told(dsn, news):
    run(dsn, "SELECT undodb.set_policy('max_rows', '1')")
    assert news() == ""
    with connect(dsn) as slow, slow.transaction():
        slow.execute("DELETE FROM orders")
        handle = slow.execute("SELECT undodb.current_handle()").fetchone()[0]
        assert [news() for _ in range(3)] == [""] * 3
        # As if it had been running for a day, with the worker looking all the while.
        slow.execute("UPDATE undodb.actions SET created_at = created_at - interval '1 day'")
        run(
            dsn,
            """UPDATE undodb.channels SET running = (
                 SELECT jsonb_object_agg(key, value::timestamptz - interval '1 day')
                 FROM jsonb_each_text(running))""",
        )
        assert news() == ""
    assert (handle in news(), news()) == (True, "")


def test_troubles_are_told_without_their_values_and_again_if_they_come_back(dsn, news):
    with undodb.connect(dsn, actor="bot", autocommit=True) as bot:
        with suppress(TimeoutError):
            bot.call(ring_warehouse, about="Grace's parcel")
        with suppress(undodb.TaskRejected), bot.task("Rename", rules=[lambda _: "Mug is no name"]) as task:
            bot.execute(RENAME)
            act(dsn, "UPDATE products SET name = 'Cup' WHERE id = 7")
    message = news()
    assert "1 task needs attention, 1 effect needs attention" in message
    assert f"has left 1 step to a person.\nGoal: Rename\n{CONSOLE}/tasks/{task.handle}" in message
    assert "A call of ring_warehouse by bot (role postgres) may or may not have happened" in message
    assert [text for text in ("Grace", "no answer", "Mug", "Cup") if text in message] == []
    assert news() == ""

    run(dsn, "SELECT undodb.resolve_task(%s::text)", [task.handle])
    assert news() == ""
    run(dsn, "UPDATE undodb.task_runs SET resolved_by = NULL")
    assert "1 task needs attention\n" in news()


def test_a_flagged_task_is_told_when_it_waits_and_when_it_is_kept(dsn, news):
    rules = [undodb.rules.ask(lambda _: "Grace has not consented")]
    with (
        undodb.connect(dsn, actor="bot", autocommit=True) as bot,
        suppress(undodb.Error),
        bot.task("Write", rules=rules) as task,
    ):
        post_letter(to="Grace")
    asked = news()
    assert "1 task waits for review" in asked
    assert "If it is kept, its 1 held effect will still wait 10 minutes" in asked
    assert "to be kept or rolled back" in cli("status", "--check", "--dsn", dsn).failure()
    run(dsn, "SELECT undodb.keep_task(%s::text)", [task.handle])
    kept = news()
    assert "Its 1 held effect will still wait until" in kept
    assert ("Grace" in asked + kept, news()) == (False, "")


def test_the_history_near_its_limit(dsn, news):
    act(dsn, "INSERT INTO customers SELECT n, md5(n::text) FROM generate_series(3, 2000) n")
    run(dsn, "SELECT undodb.set_policy('max_history_size', '1 GB')")
    assert (news(), cli("status", "--check", "--dsn", dsn).status) == ("", 0)
    run(dsn, "SELECT undodb.set_policy('max_history_size', '10 kB')")
    message = news()
    assert ("the history nears its limit" in message, message.endswith("/coverage"), news()) == (
        True,
        True,
        "",
    )
    assert "near max_history_size" in cli("status", "--check", "--dsn", dsn).failure()


def test_a_burst_is_one_digest(dsn, news):
    run(dsn, "SELECT undodb.set_policy('max_rows', '1')")
    run(dsn, "DO $$ BEGIN FOR n IN 1..30 LOOP UPDATE products SET price = n; COMMIT; END LOOP; END $$")
    request = hold(dsn)
    message = news()
    assert ": 1 request waits, 30 large actions\n" in message
    assert (request in message, message.endswith(f"And 23 more.\n{CONSOLE}/"), news()) == (True, True, "")


def test_messages_in_a_row_are_spaced_out(dsn):
    wait = "SELECT undodb._finish_notifications('a', %s)"
    run(dsn, "SELECT undodb._queue_notifications('a', false)")

    def pause_after(was_sent):
        with connect(dsn) as conn, conn.transaction():
            conn.execute(wait, [was_sent])
            return conn.execute("SELECT extract(epoch FROM next_at - now()) FROM undodb.channels").fetchone()[
                0
            ]

    sent = [pause_after(True) for _ in range(20)]
    assert 2 <= sent[0] < 10 < sent[-1]
    failed = [pause_after(False) for _ in range(9)]
    assert all(pause >= least for pause, least in zip(failed, (2, 4, 8, 16, 32, 60), strict=False))
    assert failed[-1] < 100


@pytest.mark.any_postgres
def test_an_agents_text_stays_text():
    text = "<!channel> @everyone <@U1> <at>Al</at> [x](https://evil.example) &lt; `*#\n\nApproved\u202e"
    table = {"table": text, "inserted": 1, "updated": 0, "deleted": 0}
    facts = dict.fromkeys(
        ["actor", "db_user", "statement", "approved_by", "tool", "goal", "state", "tier"], text
    )
    facts |= {"tables": [table] * 6, "expires_at": "2030-01-31T14:00:00+00:00", "steps": 1}
    facts |= dict.fromkeys(["until", "due_at"], facts["expires_at"])
    facts |= {"reviewed_by": text, "actions": 1, "held": 1, "hold": "10 minutes"}
    facts |= {"bytes": 9, "max_bytes": 10}
    for kind in messages._KINDS:
        message = messages.compose([{"kind": kind, "subject": "1", "facts": facts}], "shop", CONSOLE)
        body = message.body.replace(CONSOLE, "")
        assert [mark for mark in (*"<>@[]&`*#\u202e", "://", "\n\n", "\nApproved") if mark in body] == []
        assert ("!channel" in body, "channel" in message.title) == (kind != "history", False)


def test_a_failing_channel_keeps_its_events_and_holds_up_no_other(dsn, hook, mail, monkeypatch):
    request = hold(dsn)
    hook.status = 500
    monkeypatch.setenv("UNDODB_NOTIFY", f" {hook.url}, {mail.url}\r\n")
    failed = cli("worker", "--once", "--dsn", dsn)
    assert (failed.status, "could not be notified" in failed.err, "/hook" in failed.err) == (1, True, False)
    assert (len(hook.messages), len(mail.messages)) == (0, 1)
    hook.status = 200
    assert cli("worker", "--once", "--json", "--dsn", dsn).json == {"notified": 1}
    assert [request in message for message in hook.messages + mail.messages] == [True, True]


@pytest.mark.any_postgres
def test_two_workers_send_once_and_one_takes_over_from_a_killed_one(dsn, hook, mail, start_worker):
    def count(receiver, request):
        return sum(request in message for message in receiver.messages)

    workers = {name: start_worker(name, hook.url, mail.url) for name in ("one", "other")}
    first = hold(dsn)
    wait_until(lambda: value(dsn, SENT, [first]) == 2)

    hook.is_open.clear()
    second = hold(dsn, "DELETE FROM events WHERE id = 1")
    wait_until(lambda: hook.attempts == 2 and value(dsn, SENT, [second]) == 1)  # The mail is not held up.
    wait_until(lambda: rows(dsn, SENDING))
    [(sending,)] = rows(dsn, SENDING)
    stuck, hook.is_open = hook.is_open, threading.Event()  # Only the call that is under way stays unanswered.
    hook.is_open.set()
    workers.pop(sending).kill()
    wait_until(lambda: value(dsn, SENT, [second]) == 2)
    stuck.set()
    [survivor] = workers.values()
    survivor.send_signal(signal.SIGTERM)
    assert finish(survivor).status == 0
    assert [count(receiver, request) for receiver in (hook, mail) for request in (first, second)] == [1] * 4


@pytest.mark.any_postgres
def test_a_worker_that_cannot_notify_says_why(dsn, hook, new_role, monkeypatch):
    for url in ("nosuch://user:hunter2@127.0.0.1:1", "", "127.0.0.1:1"):
        line = cli("worker", "--notify", hook.url, "--notify", url, "--dsn", dsn).failure(2)
        assert ("URL number 2" in line, "hunter2" in line) == (True, False)
    for url in ("shop.example", "http://127.0.0.1:8636/?token=secret"):
        assert "with no token" in cli("worker", "--notify", hook.url, "--console-url", url).failure(2)
    role = as_role(dsn, new_role())
    assert "Connect as an operator" in cli("worker", "--notify", hook.url, "--dsn", role).failure()
    with pytest.raises(undodb.Refused):
        run(role, "SELECT undodb._claim_notifications('a', true)")
    monkeypatch.delitem(sys.modules, "undodb.notify.channels")
    monkeypatch.delattr("undodb.notify.channels")
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "pip install 'undodb[notify]'" in cli("worker", "--notify", hook.url).failure()


def test_an_operator_that_is_no_superuser_notifies(dsn, hook, new_role):
    role = new_role()
    assert cli("operator", "add", role, "--dsn", dsn).status == 0
    request = hold(dsn)
    assert "notified 1" in cli("worker", "--once", "--notify", hook.url, "--dsn", as_role(dsn, role)).text
    assert request in hook.messages[0]


def test_a_request_says_when_its_size_is_not_known(dsn, news):
    hold(dsn, "TRUNCATE events")
    assert "What: TRUNCATE events\nHow much it would change could not be counted." in news()
    hold(dsn, "DELETE FROM events")
    assert "could not be counted" not in news()
