"""Tells the database that this process is still at work."""

import logging
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg

from undodb.drivers.psycopg.driver import Driver, Guarded
from undodb.gate import scopes
from undodb.gate.flows import FAILURES, AnyConnection, Aside, Flow, T, single

_HOLD = b"SELECT pg_catalog.to_jsonb(undodb._hold_lease($1, $2, $3))"
_RELEASE = b"SELECT NULL FROM undodb._release_lease($1)"
_RENEWALS_PER_LEASE = 4
_SECONDS_BETWEEN_RENEWALS_IN_A_CALL = 1

_log = logging.getLogger("undodb")


class Lease:
    """A thread renews it, so it holds while the application blocks. Short work never opens its connection."""

    def __init__(self, conn: Guarded[Any], worker: str | None = None) -> None:
        self.id = str(uuid.uuid4())
        self._values = (self.id, conn.pgconn.backend_pid, worker)
        self._conninfo = conn._side_conninfo
        self._owner = weakref.ref(conn)
        self._stopped = threading.Event()

    def take(self, conn: AnyConnection) -> Flow[None]:
        seconds = yield scopes.ask(conn, _HOLD, *self._values)
        threading.Thread(target=self._renew, args=[seconds], name="undodb-lease", daemon=True).start()

    def stop(self) -> None:
        """Let it lapse."""
        self._stopped.set()

    def release(self, conn: AnyConnection) -> Flow[None]:
        self.stop()
        yield scopes.ask(conn, _RELEASE, self.id)

    def held_for(self, work: Callable[[], Flow[T]]) -> Flow[T]:
        yield Aside(self.take)
        try:
            result = yield from work()
        except FAILURES:
            yield from self._let_go()
            raise
        finally:
            self.stop()
        yield from self._let_go()
        return result

    @contextmanager
    def in_a_call(self) -> Iterator[None]:
        """Renew it often, and even if its connection is lost: see `undodb._give_notice`."""
        returned = threading.Event()

        def renew() -> None:
            while not returned.wait(_SECONDS_BETWEEN_RENEWALS_IN_A_CALL):
                self._renew_once()

        threading.Thread(target=renew, name="undodb-lease", daemon=True).start()
        try:
            yield
        finally:
            returned.set()

    def _let_go(self) -> Flow[None]:
        with suppress(psycopg.Error):  # it then lapses by itself
            yield Aside(self.release)

    def _renew(self, seconds: float) -> None:
        while not self._stopped.wait(seconds / _RENEWALS_PER_LEASE) and self._has_owner():
            seconds = self._renew_once() or seconds

    def _renew_once(self) -> float | None:
        try:
            with closing(Driver.connect(self._conninfo, autocommit=True, connect_timeout=10)) as side:
                if not self._stopped.is_set():
                    return float(side._run(single(scopes.ask(side, _HOLD, *self._values))))
        except psycopg.Error as error:
            _log.warning("A lease could not be renewed: %s", error)
        return None

    def _has_owner(self) -> bool:
        owner = self._owner()
        return owner is not None and not owner.closed
