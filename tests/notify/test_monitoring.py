"""The metrics, and `undodb status --check`."""

import re
import signal
import socket
from contextlib import suppress

import httpx2
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

import undodb
from benchmarks import receivers
from tests.support.cli_harness import cli, finish, spawn, wait_until
from tests.support.console_harness import dsn, hold, ring_warehouse  # noqa: F401
from tests.support.harness import as_role, run, value
from tests.test_docs import read

# ruff: noqa: F811


def test_status_counts_requests_and_check_fails_while_a_person_is_needed(dsn, new_role):
    def check():
        return cli("status", "--check", "--dsn", dsn)

    assert "Waiting" not in check().text
    requests = [hold(dsn), hold(dsn, "DELETE FROM events WHERE id = 1")]
    run(
        dsn, "UPDATE undodb.approvals SET created_at = now() - interval '3 hours' WHERE id = %s", requests[:1]
    )
    assert "Waiting: 2 requests, the oldest for 3 hours" in cli("status", "--dsn", dsn).text
    assert cli("status", "--json", "--dsn", dsn).json["requests"]["oldest_seconds"] >= 3 * 3600
    assert "2 requests wait for an answer" in check().failure()
    run(dsn, "SELECT undodb.deny(%s::text)", requests[:1])
    assert "1 request waits" in check().failure()
    run(dsn, "UPDATE undodb.approvals SET expires_at = now()")
    assert check().status == 0

    with undodb.connect(dsn, actor="bot", autocommit=True) as bot, suppress(TimeoutError):
        bot.call(ring_warehouse, about="a parcel")
    assert "1 task or effect needs attention" in check().failure()
    run(dsn, "SELECT undodb.resolve_effect(handle, 'done') FROM undodb.effects")
    assert check().status == 0
    assert "Only an operator" in cli("status", "--check", "--dsn", as_role(dsn, new_role())).failure()


@pytest.mark.any_postgres
def test_the_metrics_follow_the_database(server, dsn):
    def scrape():
        families = text_string_to_metric_families(httpx2.get(address, trust_env=False, timeout=60).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    name = psycopg.conninfo.conninfo_to_dict(dsn)["dbname"]
    with (
        receivers.webhook() as hook,
        spawn("worker", "--metrics-port", "0", "--notify", hook.url, "--dsn", dsn) as process,
    ):
        try:
            [address] = re.findall(r"http://127\.0\.0\.1:\d+/metrics", process.stderr.readline().decode())
            assert (
                scrape().items()
                >= {"undodb_up": 1, "undodb_needs_person": 0, "undodb_tables_protected": 3}.items()
            )
            hold(dsn)
            wait_until(lambda: value(dsn, "SELECT bool_or(is_sent) FROM undodb.notifications"))
            found = scrape()
            for metric in ("needs_person", "requests_waiting", "notifications_sent_total"):
                assert found[f"undodb_{metric}"] == 1
            documented = set(re.findall(r"`(undodb_\w+)", read("docs/notifications.md")))
            assert {metric for metric in found if metric.startswith("undodb_")} == documented
            run(server.dsn(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            away = scrape()
            assert (away["undodb_up"], "undodb_requests_waiting" in away) == (0, False)
            run(server.dsn(), f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        finally:
            process.send_signal(signal.SIGTERM)
        assert finish(process).status == 0


@pytest.mark.any_postgres
def test_a_port_in_use_is_named(dsn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in cli("worker", "--metrics-port", taken.getsockname()[1], "--dsn", dsn).failure()
