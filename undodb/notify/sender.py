"""Tells one channel what has happened. Any number of workers may do so; see sql/api/notifications.sql."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from undodb._shared import any_bytes
from undodb._shared.database import Connection, connect, rows
from undodb._shared.problems import Problem
from undodb._shared.text import counted, shortened
from undodb.notify.channels import Channel, NotSent
from undodb.notify.messages import compose

_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_BEFORE_RECONNECTING = 3
# However long the search for troubles takes, it gets no more than this share of the time.
_SHARE_FOR_TROUBLES = 0.05

_log = logging.getLogger("undodb.notify")


class Sender:
    def __init__(self, dsn: str | None, channel: Channel, console: str) -> None:
        self.channel = channel
        self.sent = 0
        """Events, of which a digest holds several."""
        self.failures = 0
        self._dsn = dsn
        self._console = console
        self._next_troubles = 0.0

    @contextmanager
    def after_work(self) -> Iterator[None]:
        """Send once, when the block has ended, so that the troubles which it met are told too."""
        yield
        with self._connect() as conn:
            self._look(conn)
            self._send(conn, at_once=True)

    @contextmanager
    def beside_work(self) -> Iterator[None]:
        """Keep sending from a thread, so that a slow channel holds up neither another nor the worker."""
        stopping = threading.Event()
        thread = threading.Thread(target=self._run, args=[stopping], name="undodb-notify", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
        thread.join()  # A message on its way would otherwise be sent again.

    def _run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                with self._connect() as conn:
                    while not stopping.is_set():
                        self._look(conn)
                        self._send(conn, at_once=False)
                        stopping.wait(_SECONDS_BETWEEN_LOOKS)
            except Exception as error:  # Whatever it was, a thread that ended would leave people untold.
                self.failures += 1
                cause = error if isinstance(error, Problem | psycopg.Error) else repr(error)
                _log.warning(
                    "Notifications to %s are held up, and will be tried again: %s", self.channel.name, cause
                )
                stopping.wait(_SECONDS_BEFORE_RECONNECTING)

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with connect(self._dsn) as conn:
            any_bytes.accept(conn)
            # Whoever takes the channel must see what its last holder committed.
            conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            yield conn

    def _look(self, conn: Connection) -> None:
        started = time.monotonic()
        with_troubles = started >= self._next_troubles
        with conn.transaction():
            conn.execute("SELECT undodb._queue_notifications(%s, %s)", [self.channel.id, with_troubles])
        if with_troubles:
            self._next_troubles = started + (time.monotonic() - started) / _SHARE_FOR_TROUBLES

    def _send(self, conn: Connection, *, at_once: bool) -> None:
        with conn.transaction():
            events = rows(
                conn, "SELECT * FROM undodb._claim_notifications(%s, %s)", [self.channel.id, at_once]
            )
            if not events:
                return
            try:
                self.channel.send(compose(events, conn.info.dbname, self._console))
            except NotSent as error:
                was_sent = False
                self.failures += 1
                cause = shortened(str(error), 300)
                _log.warning("Could not notify %s, which will be tried again. %s", self.channel.name, cause)
            else:
                was_sent = True
                self.sent += len(events)
                _log.info("Told %s of %s", self.channel.name, counted(len(events), "event"))
            conn.execute("SELECT undodb._finish_notifications(%s, %s)", [self.channel.id, was_sent])
