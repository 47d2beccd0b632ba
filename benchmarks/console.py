"""The console's pages on a long history and on a large action, beside the same pages on small ones."""

from collections.abc import Iterator, Mapping
from functools import partial

from starlette.testclient import TestClient

import undodb
from benchmarks.lab import Lab, ask
from benchmarks.long_history import MULTIPLY
from benchmarks.recorders import UNDODB, databases
from benchmarks.report import Row
from undodb.console import create_app

_SMALL = 100
_LOADS = 4  # Each has a backend of its own, whose time is known only to a clock tick once it has ended.
_WRITE = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= %s"
_WRITE_ONE = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = %s"
# A filter that most actions pass fills its page at once. One that few pass reads as far back as it may.
_TIMELINES = {
    "no filter": "/",
    "a busy actor": "/?actor=postgres",
    "a rare actor": "/?actor=support-bot",
    "a busy table": "/?table=pgbench_accounts",
    "a rare table": "/?table=pgbench_branches",
    "a task": "/?task=tidy",
    "a period": "/?since=1d&until=1s",
}


def _console(dsn: str) -> TestClient:
    return TestClient(create_app(dsn, user=lambda _: "alice"))


def _load(console: TestClient, path: str, sign: str) -> None:
    for _ in range(_LOADS):
        page = console.get(path)
        if page.status_code != 200 or sign not in page.text:
            raise RuntimeError(f"{path} did not show what it should (status {page.status_code}).")


def _compare(lab: Lab, name: str, sign: str, pages: Mapping[str, tuple[TestClient, str]]) -> Iterator[Row]:
    """The first of `pages` is the small one. Each must hold `sign`."""

    def typical(console: TestClient, path: str) -> float:
        return lab.cpu_milliseconds(partial(_load, console, path, sign)) / _LOADS

    times = lab.interleave({size: partial(typical, *page) for size, page in pages.items()}, 5, "ms")
    small, *others = pages
    yield Row(f"{name}: {small}", times[small])
    for size in others:
        yield Row(f"{name}: {size} / {small}", times[size] / times[small], at_most=3)


def _history(lab: Lab, actions: int) -> TestClient:
    dsn = databases(lab, 1, UNDODB)[UNDODB]
    conn = lab.connect(dsn)
    conn.execute(_WRITE, [1])
    conn.execute(MULTIPLY, [actions])
    with undodb.connect(dsn, actor="support-bot", autocommit=True) as agent, agent.task("Tidy", key="tidy"):
        agent.execute("UPDATE pgbench_branches SET bbalance = 1 WHERE bid = 1")
    conn.execute("VACUUM ANALYZE")
    return _console(dsn)


def _action(lab: Lab, rows: int, *, one_by_one: bool = False) -> tuple[TestClient, str]:
    """In a database of its own, so that a large action cannot slow the small one's page too."""
    dsn = databases(lab, 1, UNDODB)[UNDODB]
    conn = lab.connect(dsn)
    with conn.transaction():
        if one_by_one:
            conn.cursor().executemany(_WRITE_ONE, [[aid] for aid in range(1, rows + 1)])
        else:
            conn.execute(_WRITE, [rows])
        return _console(dsn), f"/actions/{ask(conn, 'SELECT undodb.current_handle()')}"


def _timelines(lab: Lab) -> Iterator[Row]:
    consoles = {f"{size:,} actions": _history(lab, size) for size in (_SMALL, lab.size(1_000_000))}
    for name, path in _TIMELINES.items():
        pages = {size: (console, path) for size, console in consoles.items()}
        yield from _compare(lab, f"timeline, {name}", 'aria-label="Activity"', pages)


def _actions(lab: Lab) -> Iterator[Row]:
    rows = lab.size(100_000)
    console, large = _action(lab, rows)
    pages = {
        f"{_SMALL} rows": _action(lab, _SMALL),
        f"{rows:,} rows": (console, large),
        f"the last page of {rows:,} rows": (console, f"{large}?page={rows // 50}"),
        f"{rows:,} rows, a statement each": _action(lab, rows, one_by_one=True),
    }
    yield from _compare(lab, "action", 'class="changed"', pages)


def run(lab: Lab) -> Iterator[Row]:
    yield from _timelines(lab)
    yield from _actions(lab)
