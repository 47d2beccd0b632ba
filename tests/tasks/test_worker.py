"""Agents and workers that are killed or race each other, against a payment service on loopback."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

import undodb
from tests.support import payment_agent
from tests.support.cli_harness import finish, spawn, wait_until
from tests.support.harness import connect, rows, run, snapshot, undo, value
from tests.support.outside_world import shop, states  # noqa: F401
from tests.support.paths import ROOT

TOOLS = [payment_agent.charge, payment_agent.charge_later, payment_agent.pay_out]


class Payments(ThreadingHTTPServer):
    """`made` has each thing that it did. A known key gets its first answer, unless its request differs."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.made, self.answers = [], [], {}
        self.lock, self.is_open = threading.Lock(), threading.Event()
        self.is_open.set()

    def answer(self, what, key, body):
        self.requests.append((what, body))
        self.is_open.wait(60)
        with self.lock:
            if key not in self.answers:
                self.made.append(what)
                self.answers[key] = (what, body, {"id": len(self.made)})
            *first, answer = self.answers[key]
        return answer if first == [what, body] else None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answer(self.path[1:], self.headers["Idempotency-Key"], body)
        self.send_response(200 if answer else 422)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def payments(monkeypatch):
    with Payments() as service:
        threading.Thread(target=service.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("PAYMENTS", f"http://127.0.0.1:{service.server_port}")
        yield service
        service.is_open.set()
        service.shutdown()


@pytest.fixture
def start_worker(dsn):
    started = []

    def start(*options, **more):
        started.append(
            spawn("worker", "tests.support.payment_agent", "--dsn", dsn, *options, cwd=ROOT, **more)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def killed(dsn, step, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | {"KILL_AT": step},
        capture_output=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    others = "SELECT count(*) FROM pg_stat_activity WHERE pid IN (SELECT backend FROM undodb.leases)"
    wait_until(lambda: value(dsn, others) == 0)
    # Spares each test most of the seconds that a call's process is given to show that it lives.
    run(
        dsn,
        """UPDATE undodb.leases SET expires_at = least(expires_at, now() + '0.3 s')
                WHERE id IN (SELECT lease FROM undodb.tool_calls)""",
    )


def kill_agent(dsn, step, verdict="accepted"):
    killed(dsn, step, "tests.support.payment_agent", dsn, verdict)


def kill_worker(dsn, step):
    killed(dsn, step, "undodb", "worker", "tests.support.payment_agent", "--once", "--dsn", dsn)


def work(dsn):
    return undodb.Worker(dsn, TOOLS).run_once()


def tasks(dsn):
    return [state for (state,) in rows(dsn, "SELECT state FROM undodb.tasks")]


def let_leases_run_out(dsn):
    run(dsn, "UPDATE undodb.leases SET expires_at = now()")


STEPS = ["before charge", "after charge", "before the verdict"]


@pytest.mark.parametrize("step", STEPS)
def test_a_killed_agent_resumes_and_pays_once(dsn, payments, step):
    kill_agent(dsn, step)
    assert work(dsn) == {}  # a task with a key is given its lease's time to come back
    assert payment_agent.take_payment(dsn, is_accepted=True).state == "kept"
    assert (payments.made, tasks(dsn), states(dsn)) == (["charge"], ["kept"], ["done"])
    assert rows(dsn, "SELECT total, body FROM orders, notes WHERE orders.id = 1") == [(11, "charge 1")]


@pytest.mark.parametrize("step", STEPS)
def test_a_worker_rolls_back_what_a_killed_agent_left(dsn, payments, step):
    before = snapshot(dsn)
    run(dsn, "SELECT undodb.set_policy('lease', '1 second')")
    kill_agent(dsn, step)
    wait_until(lambda: work(dsn))
    assert (payments.made, payments.requests[-1]) == (["charge", "refund"], ("refund", {"charge": 1}))
    assert (tasks(dsn), snapshot(dsn), work(dsn)) == (["rolled_back"], before, {})


@pytest.mark.parametrize("step", ["before refund", "after refund"])
def test_a_worker_finishes_the_rollback_of_an_agent_killed_in_mid_compensation(dsn, payments, step):
    before = snapshot(dsn)
    kill_agent(dsn, step, "rejected")
    assert (tasks(dsn), snapshot(dsn) == before) == (["open"], False)
    work(dsn)
    assert (payments.made, tasks(dsn), snapshot(dsn)) == (["charge", "refund"], ["rolled_back"], before)


def test_an_agent_finishes_its_own_rollback_before_it_starts_afresh(dsn, payments):
    kill_agent(dsn, "after refund", "rejected")
    payment_agent.take_payment(dsn, is_accepted=True)
    assert (payments.made, tasks(dsn)) == (["charge", "refund", "charge"], ["kept", "rolled_back"])
    assert value(dsn, "SELECT total FROM orders WHERE id = 1") == 11


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_killed_workers_effect_and_compensation_happen_once(dsn, payments, agent, moment):
    conn = agent(dsn)
    handle = conn.call(payment_agent.charge_later, 5).action.handle
    conn.close()
    kill_worker(dsn, f"{moment} charge")
    assert (work(dsn), payments.made) == ({"done": 1}, ["charge"])
    undo(dsn, handle)
    kill_worker(dsn, f"{moment} refund")
    assert (work(dsn), payments.made) == ({"compensated": 1}, ["charge", "refund"])


def test_a_worker_killed_while_it_rolls_a_task_back_is_relieved(dsn, payments):
    before = snapshot(dsn)
    kill_agent(dsn, "after charge")
    let_leases_run_out(dsn)
    kill_worker(dsn, "after refund")
    work(dsn)
    assert (payments.made, tasks(dsn), snapshot(dsn)) == (["charge", "refund"], ["rolled_back"], before)


def test_an_irreversible_effect_is_not_sent_again_after_a_kill(dsn, payments, agent):
    agent(dsn, on_approval=lambda _: True).call(payment_agent.pay_out, 5)
    kill_worker(dsn, "after payout")
    assert (work(dsn), work(dsn), len(payments.requests), states(dsn)) == ({"unknown": 1}, {}, 1, ["unknown"])


def test_a_worker_outlasts_its_connection_and_finishes_its_call_before_it_stops(
    dsn, payments, agent, start_worker
):
    conn, worker = agent(dsn), start_worker("--json")
    cut = "SELECT pg_terminate_backend(backend) FROM undodb.leases WHERE expires_at > now()"
    for number, disturb in enumerate([lambda: run(dsn, cut), worker.terminate], 1):
        payments.is_open.clear()
        conn.call(payment_agent.notify, number)
        wait_until(lambda: len(payments.requests) == number)  # noqa: B023
        assert [each["is_alive"] for each in value(dsn, "SELECT undodb.status()")["workers"]] == [True]
        disturb()
        payments.is_open.set()
        wait_until(lambda: states(dsn) == ["done"] * number)  # noqa: B023
    outcome = finish(worker)
    assert (outcome.status, json.loads(outcome.out), len(payments.requests)) == (0, {"done": 2}, 2)
    assert [each["is_alive"] for each in value(dsn, "SELECT undodb.status()")["workers"]] == [False]


def test_a_killed_workers_call_does_not_wait_for_its_whole_lease(dsn, payments, agent):
    agent(dsn).call(payment_agent.charge_later, 5)
    kill_worker(dsn, "after charge")
    run(dsn, "UPDATE undodb.leases SET expires_at = now() + '1 hour'")
    assert (work(dsn), payments.made) == ({"done": 1}, ["charge"])


def test_a_call_is_not_taken_from_a_worker_that_has_lost_only_its_connection(dsn, payments, agent):
    agent(dsn).call(payment_agent.charge_later, 5)
    payments.is_open.clear()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(work, dsn)
        try:
            wait_until(lambda: payments.requests)
            run(dsn, "SELECT pg_terminate_backend(backend, 10000) FROM undodb.leases")
            second = pool.submit(work, dsn)
            wait_until(lambda: second.done() or len(payments.requests) > 1)
        finally:
            payments.is_open.set()
    assert isinstance(first.exception(), psycopg.OperationalError)
    assert (second.result(), len(payments.requests), states(dsn)) == ({}, 1, ["done"])


@pytest.mark.parametrize("is_committed", [False, True])
def test_an_uncommitted_undo_of_a_running_call_holds_up_no_other(dsn, payments, agent, is_committed):
    first, _ = (agent(dsn).call(payment_agent.charge_later, amount).action.handle for amount in (1, 2))
    payments.is_open.clear()
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as operator:
        working = pool.submit(work, dsn)
        wait_until(lambda: payments.requests)
        operator.execute("SELECT undo(%s)", [first])
        payments.is_open.set()
        wait_until(lambda: states(dsn) == ["running", "done"])
        operator.commit() if is_committed else operator.rollback()
    working.result()
    assert states(dsn) == ["compensated" if is_committed else "done", "done"]
    assert [what for what, _ in payments.requests] == ["charge", "charge"] + ["refund"] * is_committed


def test_four_workers_and_racing_undos_send_each_effect_once_or_cancel_it(dsn, payments, agent, start_worker):
    conn, count = agent(dsn), 2000
    run(dsn, "SELECT undodb.set_policy('lease', '5 minutes')")
    handles = [conn.call(payment_agent.notify, number).action.handle for number in range(count)]
    run(dsn, "SELECT undodb.pause('bot')")
    workers = [start_worker("--json", stderr=subprocess.DEVNULL) for _ in range(4)]
    wait_until(lambda: len(value(dsn, "SELECT undodb.status()")["workers"]) == 4)
    run(dsn, "SELECT undodb.resume('bot')")

    def undo_at_the_front(seed):
        """Aims at the effects that the workers are claiming at that moment."""
        chance, outcomes = random.Random(seed), []
        front = "SELECT handle FROM undodb.tool_calls WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 8"
        with connect(dsn) as operator:
            while due := operator.execute(front).fetchall():
                [handle] = chance.choice(due)
                try:
                    outcomes.append(
                        (handle, operator.execute("SELECT undo(%s) ->> 'status'", [handle]).fetchone()[0])
                    )
                except undodb.NotUndoable:
                    outcomes.append((handle, "too late"))
        return outcomes

    with ThreadPoolExecutor() as pool:
        outcomes = [each for found in pool.map(undo_at_the_front, [1, 2]) for each in found]
    for worker in workers:
        worker.terminate()
    shares = [json.loads(worker.communicate(timeout=60)[0])["done"] for worker in workers]

    sent = [handles[body["number"]] for _, body in payments.requests]
    cancelled = [handle for handle, outcome in outcomes if outcome == "undone"]
    assert sorted(sent + cancelled) == sorted(handles)
    assert Counter(states(dsn)) == {"done": len(sent), "cancelled": len(cancelled)}
    assert sum(shares) == len(sent)
    too_late = {handle for handle, outcome in outcomes if outcome == "too late"}
    assert too_late
    assert too_late <= set(sent)
