"""What `undodb.status()` says, for Prometheus. It is read at each scrape."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psycopg
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from undodb._shared import any_bytes
from undodb._shared.database import Row, connect, value
from undodb._shared.problems import Problem

if TYPE_CHECKING:  # Metrics are an extra of their own, and work without Apprise.
    from undodb.notify.sender import Sender

_log = logging.getLogger("undodb.metrics")


def _gauges(status: Row) -> Iterator[tuple[str, str, float]]:
    requests, work, history = status["requests"], status["work"], status["history"]
    yield "needs_person", "1 if undodb status --check would fail.", bool(status["needs_person"])
    yield "requests_waiting", "Requests that wait for an answer.", requests["waiting"]
    yield "oldest_request_age_seconds", "How long the oldest has waited.", requests["oldest_seconds"] or 0
    yield "tasks_in_review", "Tasks that wait to be kept or rolled back.", work["in_review"]
    yield "effects_held", "Tool calls that are held.", work["held"]
    yield "effects_overdue", "Tool calls that have been due for over a minute.", work["overdue"]
    yield "needs_attention", "Tasks and effects that a person must see to.", work["needs_attention"]
    yield "history_actions", "Actions in the history.", history["actions"]
    yield "history_bytes", "The history's size on disk.", history["bytes"]
    yield "history_limit_bytes", "The policy max_history_size, or 0.", history["max_bytes"] or 0
    yield "tables_protected", "Tables whose writes are recorded.", len(status["tracked"])
    yield "tables_unprotected", "Tables whose writes are not recorded.", len(status["unprotected"])
    yield "actors_paused", "Actors and roles that are paused.", len(status["paused"])
    yield "workers", "Workers that are running.", sum(worker["is_alive"] for worker in status["workers"])
    yield "warnings", "Warnings in undodb status.", len(status["warnings"])


class _Status(Collector):
    def __init__(self, dsn: str | None, senders: Sequence["Sender"]) -> None:
        self._dsn = dsn
        self._senders = senders

    def collect(self) -> Iterator[Metric]:
        status = self._read()
        yield GaugeMetricFamily("undodb_up", "1 if the database answered.", float(status is not None))
        for name, meaning, number in _gauges(status) if status else ():
            yield GaugeMetricFamily(f"undodb_{name}", meaning, float(number))
        sent = CounterMetricFamily(
            "undodb_notifications_sent", "Events that this worker sent.", labels=["channel"]
        )
        failed = CounterMetricFamily(
            "undodb_notification_failures", "Its failed attempts.", labels=["channel"]
        )
        for sender in self._senders:
            sent.add_metric([sender.channel.name], sender.sent)
            failed.add_metric([sender.channel.name], sender.failures)
        yield from (sent, failed)

    def _read(self) -> Row | None:
        try:
            with connect(self._dsn) as conn:
                any_bytes.accept(conn)
                return dict(value(conn, "SELECT undodb.status()"))
        except (Problem, psycopg.Error) as error:
            _log.warning("The metrics could not be read: %s", error)
            return None


@contextmanager
def serving(dsn: str | None, host: str, port: int, senders: Sequence["Sender"]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Status(dsn, senders))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        why = (
            "is in use" if getattr(error, "errno", None) == errno.EADDRINUSE else f"cannot be used ({error})"
        )
        raise Problem(f"Port {port} of {host} {why}. Change --metrics-port or --metrics-host.") from None
    with server:
        _log.info("Metrics are at http://%s:%s/metrics", host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
