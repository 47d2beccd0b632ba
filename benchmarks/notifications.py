"""How soon a held call reaches a mail server and a webhook, and what looking for events costs."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import undodb
from benchmarks import receivers
from benchmarks.lab import Lab, ask
from benchmarks.long_history import MULTIPLY
from benchmarks.recorders import UNDODB, databases
from benchmarks.report import Figure, Row

_Receivers = Sequence[receivers.Mailbox | receivers.Webhook]

_WORKERS = "SELECT count(*) FROM undodb.leases WHERE worker IS NOT NULL"
_LOOK = "SELECT undodb._queue_notifications('benchmark', true)"
_ROUNDS = 4
_PATIENCE = 60


def _seconds_until(condition: Callable[[], bool]) -> float:
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() - start > _PATIENCE:
            raise RuntimeError(f"A worker did nothing for {_PATIENCE} seconds.")
        time.sleep(0.01)
    return time.perf_counter() - start


def _delay(dsn: str, channels: _Receivers, number: int) -> float:
    with undodb.connect(dsn, actor="support-bot", autocommit=True) as agent:
        try:
            agent.execute("DELETE FROM unrecorded WHERE id > %s", [-number])
        except undodb.ApprovalRequired as held:
            request = held.request.id

    def copies() -> list[int]:
        return [sum(request in message for message in channel.messages) for channel in channels]

    delay = _seconds_until(lambda: all(copies()))
    time.sleep(2 + random.Random(number).random())  # For a second copy to show, and to vary the next start.
    if copies() != [1] * len(channels):
        raise RuntimeError("A request was sent twice.")
    return delay


def _delays(lab: Lab) -> Iterator[Row]:
    dsn = databases(lab, 1, UNDODB)[UNDODB]
    conn = lab.connect(dsn)
    conn.execute("CREATE TABLE unrecorded AS SELECT 1 AS id; SELECT undodb.untrack('unrecorded')")
    with receivers.mail_server() as mail, receivers.webhook() as hook, ExitStack() as stack:
        command = [
            sys.executable,
            "-m",
            "undodb",
            "worker",
            "--dsn",
            dsn,
            "--notify",
            mail.url,
            "--notify",
            hook.url,
        ]
        workers = [
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)) for _ in range(2)
        ]
        for worker in workers:
            stack.callback(worker.kill)
        _seconds_until(lambda: bool(ask(conn, _WORKERS) == 2))
        both = [_delay(dsn, (mail, hook), number) for number in range(_ROUNDS)]
        workers[0].kill()
        one = [_delay(dsn, (mail, hook), _ROUNDS + number) for number in range(_ROUNDS)]
    for name, delays in (("two workers", both), ("one of them killed", one)):
        yield Row(f"held call to mail and webhook, {name}, slowest", Figure([max(delays)], "s"), at_most=5)


def _looks(lab: Lab) -> Iterator[Row]:
    looks: dict[str, Callable[[], float]] = {}
    for size in (100, lab.size(1_000_000)):
        conn = lab.connect(databases(lab, 1, UNDODB)[UNDODB])
        conn.execute("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = 1")
        conn.execute(MULTIPLY, [size])
        conn.execute("VACUUM ANALYZE")
        for _ in range(3):  # A new channel first reads the last hour.
            conn.execute(_LOOK)
        looks[f"{size:,} actions"] = partial(lab.cost, conn, _LOOK)
    time.sleep(6)  # As it does the last few seconds.
    (small, short), (large, long) = lab.interleave(looks, 15, "ms").items()
    yield Row(f"one look for events: {small}", short)
    yield Row(f"one look for events: {large} / {small}", long / short, at_most=3)


def run(lab: Lab) -> Iterator[Row]:
    yield from _delays(lab)
    yield from _looks(lab)
